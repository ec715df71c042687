"""Makes a JAX device of each CPU core, because XLA runs a search on only one thread."""

import contextlib
import math
import os
from pathlib import Path

import jax

_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")


def use_every_core() -> None:
    """Leaves alone a count that the user has set, and a JAX that has already started."""
    is_set = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not is_set and jax.config.values["jax_num_cpu_devices"] < 1:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", num_cores())


def num_cores() -> int:
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with contextlib.suppress(OSError, ValueError):  # No container, or a quota of "max".
        quota, period = map(int, _QUOTA_FILE.read_text().split())
        count = min(count, math.ceil(quota / period))
    return count
