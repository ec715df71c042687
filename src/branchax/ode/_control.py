"""Chooses the size of each step (Hairer, Nørsett and Wanner, sections II.4 and IV.2)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from branchax.ode._method import Field, Vector
from branchax.ode._tolerance import norm

_SAFETY = 0.9
_MOST_SHRINKING, _MOST_GROWTH = 0.2, 10.0


class Pace(NamedTuple):
    step: Float[Array, ""]
    log_error: Float[Array, ""]  # Of the last accepted step.


def first_pace(
    f: Field, tolerance: Array, order: int, t: Array, span: Array, y: Vector, slope: Vector
) -> Pace:
    """Takes a small Euler step to see how fast the slope changes.

    It looks at the state alone. Sensitivities start at zero, which would make the step tiny.
    """

    def measure(vector: Vector) -> Array:
        return norm(vector[: len(tolerance)], tolerance)

    size, speed = measure(y), measure(slope)
    probe = jnp.where((size > 1) & (speed > 0), 0.01 * size / speed, 1e-6 * span)
    probe = jnp.minimum(probe, span).astype(y.dtype)
    bend = measure(f(t + probe, y + probe * slope) - slope) / probe
    step = jnp.fmin(100 * probe, (0.01 / jnp.fmax(speed, bend)) ** (1 / order))
    return Pace(step.astype(t.dtype), jnp.zeros((), y.dtype))


def next_pace(pace: Pace, step: Array, error: Array, order: int) -> Pace:
    """A PI controller, which does not oscillate at the edge of stability. `error` may be NaN."""
    log_error, is_accepted = jnp.log(jnp.maximum(error, 1e-10)), error <= 1
    exponent = jnp.where(is_accepted, 0.85 * log_error - 0.2 * pace.log_error, log_error) / order
    factor = jnp.minimum(jnp.fmax(_SAFETY * jnp.exp(-exponent), _MOST_SHRINKING), _MOST_GROWTH)
    remembered = jnp.where(is_accepted, jnp.maximum(log_error, -9), pace.log_error)
    return Pace(step * factor.astype(step.dtype), remembered)
