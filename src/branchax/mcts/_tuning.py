"""How the search trades work for kernels and loop turns. None of it changes a result.

A CPU pays for each element, and an accelerator for each kernel and each turn.
"""

from typing import TypeVar

import jax

from branchax._tracing.platform import expected_platform

T = TypeVar("T")

# In a tree this small, most paths have one node to renew, and a larger chunk would be padding.
_FEW_NODES = 20


def is_cpu() -> bool:
    return expected_platform() == "cpu"


def stride() -> int:
    """The levels that a walk or a backup covers in one turn."""
    return 4 if is_cpu() else 8


def renewal_size(num_lanes: int, num_nodes: int, num_kinds: int) -> int:
    """The nodes of one kind whose choices are renewed in one turn."""
    if not is_cpu():
        return num_lanes * min(num_nodes, 32) // num_kinds
    return max((1 if num_nodes <= _FEW_NODES else 2) * num_lanes // num_kinds**2, 8)


def unfused(arrays: T) -> T:
    """Fused into a reduction, a join or a scatter, a CPU does arithmetic a number at a time."""
    return jax.lax.optimization_barrier(arrays) if is_cpu() else arrays
