"""`linear_recurrence`, as a primitive whose derivatives are recurrences too.

A step adds its value either after applying its gate, or before. Each order is the transpose of
the other, run in the other direction, so a gradient needs no shifted copy of the gates. Being a
primitive also defers the choice of schedule until the platform and every `vmap` are known.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from branchax._base import checks
from branchax._scan.associative import check_axis, run_plan
from branchax._scan.loop import LONGEST_PLAIN_LOOP, Fold, Leaves, Loop, block_totals
from branchax._scan.plan import SCHEDULES, choose_plan
from branchax._scan.sequential import delayed, trace_step
from branchax._scan.widening import widened
from branchax._tracing.checking import show_results_to_checkify
from branchax._tracing.eager import run_eagerly
from branchax._tracing.sharding import vary, varying_axes
from branchax._tracing.traits import Traits, declare


def linear_recurrence(
    a: ArrayLike,
    b: ArrayLike,
    *,
    initial: ArrayLike | None = None,
    reverse: bool = False,
    axis: int = 0,
    schedule: str = "auto",
) -> Array:
    """Returns `h`, where `h[t] = a[t] * h[t - 1] + b[t]`, element by element.

    >>> import jax.numpy as jnp
    >>> linear_recurrence(0.5, jnp.array([1.0, 0.0, 4.0]), reverse=True)  # Discounted returns.
    Array([2., 2., 4.], dtype=float32)

    Args:
        a: The gates. They may be negative, complex or zero; a zero forgets a finite state.
        b: The values. `a` and `b` broadcast against each other, along time too.
        initial: The state before the first step, broadcast to `h` without `axis`. Zero by default.
        reverse: Run from the end: `h[t] = a[t] * h[t + 1] + b[t]`.
        axis: The time axis of the broadcast shape.
        schedule: As in `associative_scan`.

    Returns:
        An array of the broadcast shape, in the common dtype of `a`, `b` and `initial`.
    """
    checks.check_choice("schedule", schedule, SCHEDULES)
    a, b = jnp.asarray(a), jnp.asarray(b)
    initial = jnp.zeros((), jnp.result_type(a, b)) if initial is None else jnp.asarray(initial)
    _check_shapes(a, b, initial, axis)
    return _recur(a, b, initial, axis, _Form(bool(reverse), gate_first=True, schedule=schedule))


class _Form(NamedTuple):
    reverse: bool
    gate_first: bool  # Otherwise a step adds its value, emits the sum, and then applies its gate.
    schedule: str

    @property
    def start(self) -> int:
        return -1 if self.reverse else 0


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


@functools.partial(jax.jit, static_argnames=("axis", "form"))
def _recur(a: Array, b: Array, initial: Array, axis: int, form: _Form) -> Array:
    dtype, rank = jnp.result_type(a, b, initial), max(a.ndim, b.ndim)
    a, b = (jnp.moveaxis(lax.broadcast_to_rank(x, rank), axis, 0) for x in (a, b))
    like_h = a * b * lax.broadcast_to_rank(initial, rank)  # Only its shape and sharding are used.
    # The gates are broadcast along time alone: the primitive spreads them over the other axes.
    a = jnp.broadcast_to(a, (len(like_h), *a.shape[1:]))
    operands = a, _broadcast_like(b, like_h), _broadcast_like(initial, like_h.sum(0))
    a, b, initial = (vary(x.astype(dtype), varying_axes(operands)) for x in operands)
    h = recurrence_p.bind(a, b, initial, form=form) if len(b) else b
    show_results_to_checkify([h])
    return jnp.moveaxis(h, 0, axis)


def _broadcast_like(x: Array, other: Array) -> Array:
    return jnp.broadcast_to(x, other.shape, out_sharding=jax.typeof(other).sharding)


def _execute(a: Array, b: Array, initial: Array, *, form: _Form, platform: str | None) -> Array:
    if checks.is_narrow_float(b.dtype):
        widened = (x.astype(jnp.float32) for x in (a, b, initial))
        return _execute(*widened, form=form, platform=platform).astype(b.dtype)
    plan = choose_plan(form.schedule, trace_step(_compose, [a, b]), len(b), platform)
    if plan.schedule == "sequential":
        return _loop(a, b, initial, form, plan.loop)
    gates = a if form.gate_first else delayed(a, jnp.ones_like(a[0]), form.reverse)
    values = b.at[form.start].set(gates[form.start] * initial + b[form.start])
    h = run_plan(plan, _compose, form.reverse, [gates, values])[1]
    if form.schedule != "auto" or not jnp.issubdtype(h.dtype, jnp.inexact):
        return h
    # A tree multiplies long runs of gates, which can overflow although every state is finite.
    has_overflowed = jnp.isfinite(gates).all() & jnp.isfinite(values).all() & ~jnp.isfinite(h).all()
    loop = functools.partial(_loop, a, b, initial, form, Loop())
    return lax.cond(has_overflowed, loop, lambda: h)


def _loop(a: Array, b: Array, initial: Array, form: _Form, loop: Loop) -> Array:
    def step(state: Leaves, row: Leaves) -> tuple[Leaves, Leaves]:
        gate, value = map(widened, row) if loop.widen else row
        h = (gate * state[0] if form.gate_first else state[0]) + value
        return [h if form.gate_first else gate * h], [h.astype(b.dtype)]

    fold = Fold(step, form.reverse)
    if loop.widen:
        with jax.enable_x64():
            return fold.run(loop, [widened(initial)[None]], [a, b], [])[0]
    restarts = []
    if loop.restart and len(b) > LONGEST_PLAIN_LOOP:
        # The states between blocks follow a recurrence too.
        gates, values = block_totals(_compose, [a, b if form.gate_first else a * b], form.reverse)
        between = form._replace(gate_first=True)
        restarts = [_loop(gates, values, initial, between, loop._replace(unroll=1))]
    return fold.run(loop, [initial[None]], [a, b], restarts)[0]


def _compose(earlier: Leaves, later: Leaves) -> Leaves:
    """Joins two maps `h -> gate * h + value` into one."""
    return [later[0] * earlier[0], later[0] * earlier[1] + later[1]]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, form: _Form) -> tuple[Array, Array]:
    (a, _, initial), (da, db, dinitial) = primals, tangents
    h = recurrence_p.bind(*primals, form=form)
    if not isinstance(da, ad.Zero):
        if form.gate_first:
            moved = da * delayed(h, initial, form.reverse)
        else:
            moved = delayed(da * h, jnp.zeros_like(initial), form.reverse)
        db = moved if isinstance(db, ad.Zero) else db + moved
    return h, recurrence_p.bind(a, *map(ad.instantiate_zeros, (db, dinitial)), form=form)


def _transpose(cotangent: Any, a: Array, b: Any, initial: Any, *, form: _Form) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None] * 3
    backward = _Form(not form.reverse, not form.gate_first, form.schedule)
    to_b = recurrence_p.bind(a, cotangent, jnp.zeros_like(cotangent[0]), form=backward)
    to_initial = a[form.start] * to_b[form.start] if form.gate_first else to_b[form.start]
    pairs = (to_b, b), (to_initial, initial)
    return [None, *(to_x if ad.is_undefined_primal(x) else None for to_x, x in pairs)]


def _batch(args: Sequence[Array], dims: Sequence[Any], *, form: _Form) -> tuple[Array, int]:
    """The new axis goes just after time, so that a step reads one stretch of memory."""
    a, b, initial = (batching.bdim_at_front(x, dim, 1) for x, dim in zip(args, dims))
    return _recur(a.swapaxes(0, 1), b.swapaxes(0, 1), initial, 0, form), 1


def _axis_rule(eqn: Any, operand: int, axis: int) -> int | None:
    """Every axis but time is a batch. The state has no time axis."""
    return axis + 1 if operand == 2 else axis or None


def _reference(a: Array, b: Array, initial: Array, *, form: _Form) -> Array:
    return _loop(a, b, initial, form, Loop())


# Takes gates of [T, ...] in which any other axis may be 1, values of [T, ...], and a state.
recurrence_p = Primitive("linear_recurrence")
recurrence_p.def_impl(functools.partial(run_eagerly, recurrence_p))
recurrence_p.def_abstract_eval(lambda a, b, initial, *, form: b)
ad.primitive_jvps[recurrence_p] = _jvp
ad.primitive_transposes[recurrence_p] = _transpose
batching.primitive_batchers[recurrence_p] = _batch
declare(recurrence_p, Traits("linear_recurrence", axis_rule=_axis_rule, reference=_reference))
for _platform in ("cpu", None):
    _lowering = mlir.lower_fun(
        functools.partial(_execute, platform=_platform), multiple_results=False
    )
    mlir.register_lowering(recurrence_p, _lowering, platform=_platform)
