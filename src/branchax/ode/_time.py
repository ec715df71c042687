"""The solver's time, which is kept more precisely than the state.

In float32, a fast transient at a late time needs steps that are too small to change the time. So
what rounding would lose is carried in a second number, by Knuth's two-sum.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Time(NamedTuple):
    """`value + remainder`. A float64 needs no remainder."""

    value: Array
    remainder: Array | None

    @classmethod
    def at(cls, value: Array) -> "Time":
        return cls(value, None if value.dtype == jnp.float64 else jnp.zeros_like(value))

    def plus(self, step: Array) -> "Time":
        if self.remainder is None:
            return Time(self.value + step, None)
        step = step + self.remainder
        total = self.value + step
        added = total - self.value
        return Time(total, (self.value - (total - added)) + (step - added))

    def until(self, later: "Time | Array") -> Array:
        """Returns `later` minus this time."""
        later = later if isinstance(later, Time) else Time.at(later)
        if self.remainder is None or later.remainder is None:
            return later.value - self.value
        return (later.value - self.value) + (later.remainder - self.remainder)

    def smallest_step(self) -> Array:
        info = jnp.finfo(self.value.dtype)
        resolution = max(16 * float(info.eps) ** 2, 4 * float(np.finfo(np.float64).eps))
        return resolution * jnp.abs(self.value) + info.tiny / info.eps


def nudge(t: Array) -> Array:
    """How far from `t` a function that jumps there is read, to get one side of it."""
    size = jnp.where(jnp.isfinite(t), jnp.abs(t), 0)
    return lax.stop_gradient(2 * jnp.finfo(t.dtype).eps * size + 1e-30)


def clipped(t: Array, low: Array, high: Array) -> Array:
    """Moves `t` into an interval, and leaves its derivative as it was."""
    return t + lax.stop_gradient(jnp.clip(t, low, high) - t)
