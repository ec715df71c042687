"""`linear_recurrence`: checks its arguments, and binds its primitive."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from branchax._base import checks
from branchax._scan.associative import check_axis
from branchax._scan.lowering import request_for
from branchax._scan.plan import SCHEDULES, Schedule
from branchax._scan.recurrence_primitive import Recurrence, bind_recurrence


def linear_recurrence(
    a: ArrayLike,
    b: ArrayLike,
    *,
    initial: ArrayLike | None = None,
    reverse: bool = False,
    axis: int = 0,
    schedule: Schedule = "auto",
) -> Array:
    """Returns `h`, where `h[t] = a[t] * h[t - 1] + b[t]`, element by element.

    Args:
        a: The gates. They may be negative, complex or zero; a zero forgets a finite state.
        b: The values. `a` and `b` broadcast against each other, along time too.
        initial: The state before the first step, broadcast to `h` without `axis`. Zero by default.
        reverse: Run from the end: `h[t] = a[t] * h[t + 1] + b[t]`.
        axis: The time axis of the broadcast shape.
        schedule: As in `associative_scan`.

    Returns:
        An array of the broadcast shape, in the common dtype of `a`, `b` and `initial`.

    Raises:
        TypeError: If `axis` is not a Python integer.
        ValueError: If the shapes do not broadcast, `axis` is out of range, or `schedule` is
            unknown.

    Example:
        >>> import jax.numpy as jnp
        >>> linear_recurrence(0.5, jnp.array([1.0, 0.0, 4.0]), reverse=True)  # Discounted returns.
        Array([2., 2., 4.], dtype=float32)
    """
    checks.check_choice("schedule", schedule, SCHEDULES)
    a = jnp.asarray(a)
    b = jnp.asarray(b)
    initial = jnp.zeros((), jnp.result_type(a, b)) if initial is None else jnp.asarray(initial)
    _check_shapes(a, b, initial, axis)
    request = request_for("linear_recurrence", schedule)
    rank = max(a.ndim, b.ndim)
    form = Recurrence(
        axis % rank, bool(reverse), gate_first=True, schedule=schedule, request=request
    )
    return _recur(a, b, initial, form)


def _check_shapes(a: Array, b: Array, initial: Array, axis: int) -> None:
    shape = _broadcast_shape(a.shape, b.shape)
    if shape is None:
        raise ValueError(
            f"a and b must broadcast together, got shapes {list(a.shape)} and {list(b.shape)}. "
            f"Axes align from the right: for one gate per row of b, pass a[:, None]."
        )
    check_axis(axis, "a * b", shape)
    state = tuple(size for i, size in enumerate(shape) if i != axis % len(shape))
    if _broadcast_shape(initial.shape, state) != state:
        raise ValueError(
            f"initial must broadcast to {list(state)}, the shape of a * b without axis {axis}; "
            f"got {list(initial.shape)}."
        )


def _broadcast_shape(*shapes: tuple[int, ...]) -> tuple[int, ...] | None:
    try:
        return jnp.broadcast_shapes(*shapes)
    except ValueError:
        return None


@functools.partial(jax.jit, static_argnames="form")
def _recur(a: Array, b: Array, initial: Array, form: Recurrence) -> Array:
    """Gives the operands one rank, and runs the recurrence."""
    rank = max(a.ndim, b.ndim)
    a, b = (lax.broadcast_to_rank(x, rank) for x in (a, b))
    return bind_recurrence(
        a, b, jnp.expand_dims(lax.broadcast_to_rank(initial, rank - 1), form.axis), form
    )
