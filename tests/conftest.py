import atexit
import gc
import importlib.util
import os
import tempfile
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

from branchax._kernels import cpu
from tests.support import USES_OLDER_GENERATOR

jax.config.update("jax_num_cpu_devices", 2)
# The tests spend their time compiling. This skips only the machine-code optimiser.
jax.config.update("jax_disable_most_optimizations", True)
if USES_OLDER_GENERATOR:
    flags = os.environ.get("XLA_FLAGS", ""), "--xla_cpu_use_fusion_emitters=false"
    os.environ["XLA_FLAGS"] = " ".join(flags).strip()
# XLA's executables are kept between runs, and shared by the workers. Delete the folder at will.
# Those for a GPU are not: the tests read them, and cannot load them without a card.
if not importlib.util.find_spec("jax_plugins"):
    jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parent.parent / ".jax_cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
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

# `make test-quick` runs the first test of each file but these, whose tests all take long.
SLOW_FILES = """
    agents/test_2048 agents/test_alphazero agents/test_checkpoints agents/test_muzero cli/test_play
    circuits/test_queries mcts/test_devices mcts/test_paths ode/test_derivatives ode/test_kernels
    ode/test_mass ode/test_reported test_gpu_runner
"""


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    """Marks every test as slow but one a file. Mark one yourself to have the next one taken."""
    sampled = {Path(__file__).parent / f"{name}.py" for name in SLOW_FILES.split()}
    for item in items:
        if item.path in sampled or item.get_closest_marker("slow"):
            item.add_marker("slow")
        else:
            sampled.add(item.path)


@pytest.fixture
def quickly_built_kernels(monkeypatch):
    """Skips the C++ optimiser, which takes most of the time of a test that is not about it."""
    monkeypatch.setattr(cpu, "_FLAGS", (*cpu._FLAGS, "-O0"))
