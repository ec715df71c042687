"""Chooses the size of each step (Hairer, Nørsett and Wanner, sections II.4 and IV.2)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from branchax.ode._method import Field, Vector
from branchax.ode._tolerance import norm

_SAFETY = 0.9
_MOST_SHRINKING, _MOST_GROWTH = 0.2, 10.0


class ControllerState(NamedTuple):
    step: Float[Array, ""]
    log_error: Float[Array, ""]  # Of the last accepted step.


def init_controller(
    f: Field, tolerance: Array, order: int, t: Array, span: Array, y: Vector, slope: Vector
) -> ControllerState:
    """Chooses the first step, by a small Euler step that shows how fast the slope changes.

    It looks at the state alone. Sensitivities start at zero, which would make the step tiny.
    """

    def measure(vector: Vector) -> Array:
        return norm(vector[: len(tolerance)], tolerance)

    size, speed = measure(y), measure(slope)
    probe = jnp.where((size > 1) & (speed > 0), 0.01 * size / speed, 1e-6 * span)
    probe = jnp.minimum(probe, span).astype(y.dtype)
    curvature = measure(f(t + probe, y + probe * slope) - slope) / probe
    step = jnp.fmin(100 * probe, (0.01 / jnp.fmax(speed, curvature)) ** (1 / order))
    return ControllerState(step.astype(t.dtype), jnp.zeros((), y.dtype))


def update_controller(
    controller: ControllerState, step: Array, error: Array, order: int
) -> ControllerState:
    """Chooses the next step from this one's `error`, which may be NaN.

    It is a PI controller, which does not oscillate at the edge of stability.
    """
    log_error, is_accepted = jnp.log(jnp.maximum(error, 1e-10)), error <= 1
    exponent = (
        jnp.where(is_accepted, 0.85 * log_error - 0.2 * controller.log_error, log_error) / order
    )
    factor = jnp.minimum(jnp.fmax(_SAFETY * jnp.exp(-exponent), _MOST_SHRINKING), _MOST_GROWTH)
    remembered = jnp.where(is_accepted, jnp.maximum(log_error, -9), controller.log_error)
    return ControllerState(step * factor.astype(step.dtype), remembered)
