"""`linear_recurrence`, as a primitive whose derivatives are recurrences too.

A step adds its value either after applying its gate, or before. Each order is the transpose of
the other, run in the other direction, so a gradient needs no shifted copy of the gates. Being a
primitive also defers the choice of schedule until the platform and every `vmap` are known.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching
from jax.typing import ArrayLike

from branchax._base import checks
from branchax._kernels.program import Unsupported
from branchax._lanes.kernel_choice import KernelRequest
from branchax._scan.associative import check_axis
from branchax._scan.kernels import Kernels
from branchax._scan.loop import LONGEST_PLAIN_LOOP, Fold, Leaves, Loop, block_totals, compose
from branchax._scan.lowering import define, request_for
from branchax._scan.plan import TOO_SMALL, WORTH_A_KERNEL, choose_plan
from branchax._scan.recurrence_kernels import recurrence_kernels
from branchax._scan.schedules import SCHEDULES, run_plan
from branchax._scan.sequential import delayed, trace_step
from branchax._scan.sweep import Types
from branchax._scan.widening import widened
from branchax._tracing.checking import show_results_to_checkify
from branchax._tracing.sharding import vary, varying_axes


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
    request = request_for("linear_recurrence", schedule)
    rank = max(a.ndim, b.ndim)
    form = _Form(axis % rank, bool(reverse), gate_first=True, schedule=schedule, request=request)
    return _recur(a, b, initial, form)


class _Form(NamedTuple):
    axis: int
    reverse: bool
    gate_first: bool  # Otherwise a step adds its value, emits the sum, and then applies its gate.
    schedule: str
    request: KernelRequest

    @property
    def start(self) -> int:
        return -1 if self.reverse else 0

    def first_row(self, x: Array) -> Array:
        return lax.index_in_dim(x, self.start, self.axis)

    def kernels(self, types: Types, platform: str) -> Kernels:
        if platform == "cpu" and self.request.mode == "auto":
            values = types[1]
            if math.prod(values.shape[self.axis + 1 :]) > 1:
                raise Unsupported("on a CPU, XLA's loop vectorises over the channels")
            if values.size < WORTH_A_KERNEL:
                raise Unsupported(TOO_SMALL)
        return recurrence_kernels(types, self.axis, self.reverse, self.gate_first, platform)

    def plain(self, platform: str, *operands: Array) -> Leaves:
        return _time_first(functools.partial(_execute, platform=platform), *operands, form=self)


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
def _recur(a: Array, b: Array, initial: Array, form: _Form) -> Array:
    rank = max(a.ndim, b.ndim)
    a, b = (lax.broadcast_to_rank(x, rank) for x in (a, b))
    return _bind(a, b, jnp.expand_dims(lax.broadcast_to_rank(initial, rank - 1), form.axis), form)


def _bind(a: Array, b: Array, initial: Array, form: _Form) -> Array:
    """Takes operands of one rank. Only the values are broadcast: the primitive spreads the rest."""
    dtype = jnp.result_type(a, b, initial)
    operands = a, _broadcast_like(b, a * b * initial), initial
    a, b, initial = (vary(x.astype(dtype), varying_axes(operands)) for x in operands)
    (h,) = recurrence_p.bind(a, b, initial, form=form) if b.shape[form.axis] else (b,)
    show_results_to_checkify([h])
    return h


def _time_first(run: Callable[..., Array], *operands: Array, form: _Form) -> Leaves:
    """Calls `run` on gates for every step, values, and a whole state that has no time axis."""
    a, b, initial = (jnp.moveaxis(x, form.axis, 0) for x in operands)
    a = jnp.broadcast_to(a, (b.shape[0], *a.shape[1:]))
    h = run(a, b, _broadcast_like(initial[0], b[0]), form=form)
    return [jnp.moveaxis(h, 0, form.axis)]


def _broadcast_like(x: Array, other: Array) -> Array:
    return jnp.broadcast_to(x, other.shape, out_sharding=jax.typeof(other).sharding)


def _execute(a: Array, b: Array, initial: Array, *, form: _Form, platform: str | None) -> Array:
    if checks.is_narrow_float(b.dtype):
        widened = (x.astype(jnp.float32) for x in (a, b, initial))
        return _execute(*widened, form=form, platform=platform).astype(b.dtype)
    plan = choose_plan(form.schedule, trace_step(compose, [a, b]), len(b), platform)
    if plan.schedule == "sequential":
        return _loop(a, b, initial, form, plan.loop)
    gates = a if form.gate_first else delayed(a, jnp.ones_like(a[:1]), form.reverse)
    values = b.at[form.start].set(gates[form.start] * initial + b[form.start])
    h = run_plan(plan, compose, form.reverse, [gates, values])[1]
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
        gates, values = block_totals(compose, [a, b if form.gate_first else a * b], form.reverse)
        between = form._replace(gate_first=True)
        restarts = [_loop(gates, values, initial, between, loop)]
    return fold.run(loop, [initial[None]], [a, b], restarts)[0]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, form: _Form) -> tuple[Any, Any]:
    (a, _, initial), (da, db, dinitial) = primals, tangents
    (h,) = recurrence_p.bind(*primals, form=form)
    if not isinstance(da, ad.Zero):
        first = _broadcast_like(initial, form.first_row(h))
        if form.gate_first:
            moved = da * delayed(h, first, form.reverse, form.axis)
        else:
            moved = delayed(da * h, jnp.zeros_like(first), form.reverse, form.axis)
        db = moved if isinstance(db, ad.Zero) else db + moved
    return [h], recurrence_p.bind(a, *map(ad.instantiate_zeros, (db, dinitial)), form=form)


def _transpose(cotangents: Any, a: Array, b: Any, initial: Any, *, form: _Form) -> list[Any]:
    if isinstance(cotangents[0], ad.Zero):
        return [None] * 3
    backward = form._replace(reverse=not form.reverse, gate_first=not form.gate_first)
    zero = vary(jnp.zeros((1,) * a.ndim, a.dtype), varying_axes([a]))
    (to_b,) = recurrence_p.bind(a, cotangents[0], zero, form=backward)
    to_initial = None
    if ad.is_undefined_primal(initial):
        to_state = form.first_row(to_b) * (form.first_row(a) if form.gate_first else 1)
        spread = functools.partial(_broadcast_like, other=to_state)
        (to_initial,) = jax.linear_transpose(spread, initial.aval)(to_state)
    return [None, to_b if ad.is_undefined_primal(b) else None, to_initial]


def _batch(args: Sequence[Array], dims: Sequence[Any], *, form: _Form) -> tuple[Leaves, list[int]]:
    """The new axis stays where the values have it, to save a copy."""
    new = next(dim for dim in (dims[1], *dims) if dim is not None)
    a, b, initial = (jnp.moveaxis(batching.bdim_at_front(*x, 1), 0, new) for x in zip(args, dims))
    return [_bind(a, b, initial, form._replace(axis=form.axis + (new <= form.axis)))], [new]


def _axis_rule(eqn: Any, operand: int, axis: int) -> int | None:
    """Every axis but time is a batch."""
    return None if axis == eqn.params["form"].axis else axis


# Takes gates, values and a state, of one rank. The values have the shape of the result. The others
# broadcast to it, and the state has size 1 along time.
recurrence_p = Primitive("linear_recurrence")
recurrence_p.def_abstract_eval(lambda a, b, initial, *, form: [b])
ad.primitive_jvps[recurrence_p] = _jvp
ad.primitive_transposes[recurrence_p] = _transpose
batching.primitive_batchers[recurrence_p] = _batch
define(
    recurrence_p,
    label="linear_recurrence",
    axis_rule=_axis_rule,
    reference=functools.partial(_time_first, functools.partial(_loop, loop=Loop())),
)
