"""How much memory a command can count on."""

from pathlib import Path

import jax
import psutil

# Where cgroups v2 and v1 keep a container's limit. psutil sees only the host.
_LIMIT_FILES = [
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
]


def free_bytes() -> int:
    """The least that the host, the container and the default device each have left."""
    used = psutil.Process().memory_info().rss
    free = [psutil.virtual_memory().available, *(limit - used for limit in _container_limits())]
    device = jax.local_devices()[0].memory_stats() or {}
    if "bytes_limit" in device:
        free.append(device["bytes_limit"] - device.get("bytes_in_use", 0))
    return max(min(free), 0)


def _container_limits() -> list[int]:
    limits = []
    for path in _LIMIT_FILES:
        try:
            limits.append(int(path.read_text()))
        except (OSError, ValueError):  # No such cgroup, or a limit of "max".
            continue
    return limits
