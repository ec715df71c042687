import atexit
import gc
import os
import tempfile

import jax
from hypothesis import HealthCheck, settings

from tests.support import USES_OLDER_GENERATOR

jax.config.update("jax_num_cpu_devices", 2)
# The tests spend their time compiling. This skips only the machine-code optimiser.
jax.config.update("jax_disable_most_optimizations", True)
if USES_OLDER_GENERATOR:
    flags = os.environ.get("XLA_FLAGS", ""), "--xla_cpu_use_fusion_emitters=false"
    os.environ["XLA_FLAGS"] = " ".join(flags).strip()
gc.set_threshold(100_000)  # Tracing makes many objects, and JAX's caches keep most of them.
os.environ.setdefault("COLUMNS", "100")
# Kernels are built afresh in each run, and stay out of the user's cache.
_kernel_cache = tempfile.TemporaryDirectory(prefix="branchax-tests-")
atexit.register(_kernel_cache.cleanup)
os.environ["BRANCHAX_CACHE_DIR"] = _kernel_cache.name

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
