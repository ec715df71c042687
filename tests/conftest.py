import os

import jax
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 2)
os.environ.setdefault("COLUMNS", "100")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
