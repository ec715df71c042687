"""What a solve takes and returns."""

import enum
from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int


class Doses(NamedTuple):
    """Amounts that are added to the state at given times.

    Attributes:
        times: `[K]`, in any order. Those outside the solve are ignored, so pad with `inf`.
        amounts: A pytree like `y0`, whose leaves have a leading axis of `K`. Or a function
            `amounts(k, y, args)` that returns dose `k` as a pytree like `y0`.
    """

    times: ArrayLike
    amounts: Any


class Status(enum.IntEnum):
    OK = 0
    MAX_STEPS = 1
    STEP_TOO_SMALL = 2
    NON_FINITE = 3
    BAD_INPUT = 4


_MESSAGES = {
    Status.OK: "The solve succeeded.",
    Status.MAX_STEPS: "The solve reached max_steps. Raise it, or try method='stiff'.",
    Status.STEP_TOO_SMALL: (
        "The step became too small to move the time. The solution may blow up, or f may jump at a "
        "time that is not among the discontinuities."
    ),
    Status.NON_FINITE: "The state, its slope or a derivative of them became NaN or infinite.",
    Status.BAD_INPUT: "The times are out of order or not finite, or a tolerance is out of range.",
}


class Stats(NamedTuple):
    accepted_steps: Int[Array, ""]
    rejected_steps: Int[Array, ""]


class Solution(NamedTuple):
    """The states `ys`, whose leaves are `[T, ...]`. They are NaN from where a solve failed."""

    ys: Any
    ok: Bool[Array, ""]
    status: Int[Array, ""]
    stats: Stats

    @property
    def message(self) -> Any:
        """The status in words, outside of `jit`. After a `vmap`, a list with one for each lane."""
        return np.array([_MESSAGES[status] for status in Status])[np.asarray(self.status)].tolist()
