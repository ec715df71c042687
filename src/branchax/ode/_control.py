"""Chooses the size of each step (Hairer, Nørsett and Wanner, sections II.4 and IV.2)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from branchax.ode._method import Field, State

_SAFETY = 0.9
_MOST_SHRINKING, _MOST_GROWTH = 0.2, 10.0


class Limits(NamedTuple):
    rtol: Float[Array, ""]
    atol: Float[Array, "..."]
    max_step_size: Float[Array, ""]

    def are_valid(self) -> Array:
        is_finite = jnp.isfinite(self.rtol) & jnp.isfinite(self.atol).all()
        return is_finite & (self.rtol >= 0) & (self.atol > 0).all() & (self.max_step_size > 0)

    def norm(self, error: State, size: State) -> Array:
        """The largest share of its tolerance that any number uses, so that none hides another."""
        rtol = jnp.maximum(self.rtol, jnp.finfo(error.dtype).eps)
        return jnp.max(jnp.abs(error) / (self.atol + rtol * size), initial=0)


class Pace(NamedTuple):
    step: Float[Array, ""]
    log_error: Float[Array, ""]  # Of the last accepted step.


def smallest_step(t: Array) -> Array:
    info = jnp.finfo(t.dtype)
    return 4 * info.eps * jnp.abs(t) + info.tiny / info.eps


def first_pace(
    f: Field, limits: Limits, order: int, t: Array, span: Array, y: State, slope: State
) -> Pace:
    """Takes a small Euler step to see how fast the slope changes.

    It looks at the state alone. Sensitivities start at zero, which would make the step tiny.
    """
    limits = limits._replace(atol=limits.atol.at[f.shapes[0][0] :].set(jnp.inf))
    size, speed = limits.norm(y, abs(y)), limits.norm(slope, abs(y))
    probe = jnp.where((size > 1) & (speed > 0), 0.01 * size / speed, 1e-6 * span)
    probe = jnp.minimum(probe, span).astype(y.dtype)
    bend = limits.norm(f(t + probe, y + probe * slope) - slope, abs(y)) / probe
    step = jnp.fmin(100 * probe, (0.01 / jnp.fmax(speed, bend)) ** (1 / order))
    return Pace(step.astype(t.dtype), jnp.zeros((), y.dtype))


def next_pace(pace: Pace, step: Array, error: Array, order: int) -> Pace:
    """A PI controller, which does not oscillate at the edge of stability. `error` may be NaN."""
    log_error, is_accepted = jnp.log(jnp.maximum(error, 1e-10)), error <= 1
    exponent = jnp.where(is_accepted, 0.85 * log_error - 0.2 * pace.log_error, log_error) / order
    factor = jnp.minimum(jnp.fmax(_SAFETY * jnp.exp(-exponent), _MOST_SHRINKING), _MOST_GROWTH)
    remembered = jnp.where(is_accepted, jnp.maximum(log_error, -9), pace.log_error)
    return Pace(step * factor.astype(step.dtype), remembered)
