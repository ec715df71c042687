"""What XLA needs on a CPU to run the plain path well. A kernel's compiler ignores it."""

from typing import TypeVar

import jax

from branchax._tracing.platform import expected_platform

T = TypeVar("T")


def is_cpu() -> bool:
    return expected_platform() == "cpu"


def unfused(arrays: T) -> T:
    """Adds an optimization barrier on a CPU.

    XLA does not vectorise elementwise work that it fuses into a reduce, concatenate or scatter.
    """
    return jax.lax.optimization_barrier(arrays) if is_cpu() else arrays
