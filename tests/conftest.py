import os

import jax
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 2)
# The tests spend their time compiling. This skips only the machine-code optimiser.
jax.config.update("jax_disable_most_optimizations", True)
os.environ.setdefault("COLUMNS", "100")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
