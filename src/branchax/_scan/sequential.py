"""The sequential schedule: one loop that copies neither its input nor its output.

An operator comes with no identity, so `lax.scan` would have to start from the first element, run
on a copy of the others, and join the results in another copy. For a cheap operator these copies
take longer than the scan. Our loop indexes into the arrays instead. JAX would differentiate that
in quadratic time, so it has a rule of its own.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from branchax._tracing.compat import AnyJaxpr, split_consts
from branchax._tracing.jacobians import sparse_jvp

Leaves = list[Array]  # Each has the scanned axis first.
Combine = Callable[[Leaves, Leaves], Leaves]
_Tangents = list[Any]  # None stands for zero.


def sequential(combine: Combine, xs: Leaves, reverse: bool = False, unroll: int = 1) -> Leaves:
    """n - 1 steps, on one element each."""
    if len(xs[0]) < 2:
        return xs
    step, consts = split_consts(trace_step(combine, xs))
    return _sweep(step, reverse, unroll, consts, xs)


def trace_step(combine: Combine, xs: Leaves) -> AnyJaxpr:
    """Traces the operator on one pair of elements."""
    one = [aval.update(shape=(1, *aval.shape[1:])) for aval in map(jax.typeof, xs)]
    return jax.make_jaxpr(combine)(one, one)


def delayed(x: Array, first: Array, reverse: bool) -> Array:
    """Returns, for each step, the `x` of the step before it."""
    return jnp.concatenate([x[1:], first[None]] if reverse else [first[None], x[:-1]])


def _read(xs: Leaves, index: Any) -> Leaves:
    return [lax.dynamic_index_in_dim(x, index, allow_negative_indices=False) for x in xs]


def _write(xs: Leaves, index: Any, rows: Leaves) -> Leaves:
    return [
        lax.dynamic_update_slice_in_dim(x, row, index, 0, allow_negative_indices=False)
        for x, row in zip(xs, rows)
    ]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _sweep(step: AnyJaxpr, reverse: bool, unroll: int, consts: Leaves, xs: Leaves) -> Leaves:
    last = len(xs[0]) - 1

    def place(count: Any) -> Any:
        return last - count if reverse else count

    def turn(count: Array, state: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
        left, ys = state
        y = jax.core.eval_jaxpr(step, [], *consts, *left, *_read(xs, place(count)))
        return y, _write(ys, place(count), y)

    first = _read(xs, place(0))
    ys = _write([jnp.zeros_like(x) for x in xs], place(0), first)
    return lax.fori_loop(1, last + 1, turn, (first, ys), unroll=unroll)[1]


@functools.partial(_sweep.defjvp, symbolic_zeros=True)
def _sweep_jvp(
    step: AnyJaxpr, reverse: bool, unroll: int, primals: Any, tangents: Any
) -> tuple[Leaves, list[Any]]:
    """Scans all n tangents, so that none is copied, and passes the first one through."""
    consts, xs = primals
    dconsts, dxs = jax.tree.map(lambda t: None if isinstance(t, SymbolicZero) else t, tangents)
    ys = _sweep(step, reverse, 1, consts, xs)  # Unrolling either loop slows a gradient.
    length = len(xs[0])
    first, second = (length - 1, length - 2) if reverse else (0, 1)
    lefts, second_x = [delayed(y, y[first], reverse) for y in ys], _read(xs, second)
    combine = functools.partial(jax.core.eval_jaxpr, step, [])

    # Without the checkpoint, a gradient would store a second copy of the operands.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def turn(dleft: _Tangents, row: Any) -> tuple[_Tangents, _Tangents]:
        is_first, (left, x, dx) = row[0], jax.tree.map(lambda leaf: leaf[None], row[1:])
        # The first turn's result is discarded, yet must be finite: give it the second's operands.
        x = [lax.select(is_first, *pair) for pair in zip(second_x, x)]
        # Its zero cotangent would still come back as NaN from an infinite slope.
        dright = [_select(is_first, None, tangent) for tangent in dx]
        _, dy = sparse_jvp(combine, [*consts, *left, *x], [*dconsts, *dleft, *dright])
        dy = [_select(is_first, *pair) for pair in zip(dx, dy)]
        return dy, jax.tree.map(lambda leaf: leaf[0], dy)

    rows = (jnp.arange(length) == first, lefts, xs, dxs)
    _, dys = lax.scan(turn, _zero_carry(turn, rows), rows, reverse=reverse)
    return ys, [_or_zero(*pair) for pair in zip(dys, ys)]


def _zero_carry(turn: Callable[..., Any], rows: Any) -> _Tangents:
    """Returns zeros for the leaves that a tangent reaches after any number of turns."""
    row = jax.tree.map(lambda leaf: leaf[0], rows)
    _, _, xs, carry = jax.tree.map(lambda leaf: jnp.zeros_like(leaf[:1]), rows)
    while True:
        reached, _ = jax.eval_shape(turn, carry, row)
        if len(jax.tree.leaves(reached)) == len(jax.tree.leaves(carry)):
            return carry
        carry = [None if dy is None else jnp.zeros_like(x) for dy, x in zip(reached, xs)]


def _select(is_first: Array, dx: Array | None, dy: Array | None) -> Array | None:
    if dx is None and dy is None:
        return None
    return jnp.where(is_first, 0 if dx is None else dx, 0 if dy is None else dy)


def _or_zero(tangent: Array | None, primal: Array) -> Any:
    return SymbolicZero(jax.typeof(primal).to_tangent_aval()) if tangent is None else tangent
