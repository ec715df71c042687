"""The rules by which a solve gets its `Status`."""

import jax.numpy as jnp
from jax import Array

from branchax.ode._records import Status
from branchax.ode._time import Time

_MOST_STALLS = 16  # And two more for each level, since all may cross at one moment.


def are_in_order(t0: Array, ts: Array, breaks: Array) -> Array:
    times = jnp.append(t0, ts)
    return jnp.isfinite(times).all() & (times[1:] >= times[:-1]).all() & ~jnp.isnan(breaks).any()


def end_if(status: Array, condition: Array, ending: Status) -> Array:
    """Returns `ending` if `condition`, unless the solve has ended already."""
    return jnp.where((status == Status.OK) & condition, jnp.int32(ending), status)


def after_stalls(status: Array, stalls: Array, num_levels: int) -> Array:
    return end_if(status, stalls > _MOST_STALLS + 2 * num_levels, Status.CHATTER)


def final_status(status: Array, t: Time, end: Array, step: Array, is_finite: Array) -> Array:
    """Returns the status of a solve whose loop has stopped at `t`, with that next `step`."""
    # Steps this near to the rounding of the time mean that `f` cannot be read precisely enough.
    is_blurred = step < 100 * jnp.finfo(t.value.dtype).eps * jnp.abs(t.value)
    is_blurred &= t.remainder is not None
    ending = jnp.where(is_blurred, Status.LOW_PRECISION, Status.MAX_STEPS)
    ending = jnp.where(t.until(end) > 0, ending, Status.OK)
    ending = jnp.where(is_finite, ending, Status.NON_FINITE)
    has_ended = (status == Status.OK) | (status == Status.STOPPED) & ~is_finite
    return jnp.where(has_ended, ending, status).astype(jnp.int32)
