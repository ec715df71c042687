"""Runs an operator of plain arithmetic in a wider precision than its operands have.

A CPU is as fast in double precision. A loop whose state is so kept is more accurate than a tree,
for half the work of one that restarts. In plain JAX it is a primitive, because transformations
would narrow the state again unless 64-bit types are on. Its derivative is in `sequential.py`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal, Primitive
from jax.interpreters import batching, mlir

from branchax._scan.loop import Fold, Leaves, Loop
from branchax._scan.sweep import Sweep, TracedSweep
from branchax._tracing.compat import AnyJaxpr, split_consts
from branchax._tracing.eager import run_eagerly
from branchax._tracing.jaxprs import all_eqns, inner_jaxprs
from branchax._tracing.traits import Traits, declare

Widening = dict[np.dtype, np.dtype]  # From each type to the one that replaces it.
TO_SINGLE: Widening = {np.dtype(half): np.dtype("float32") for half in (jnp.bfloat16, jnp.float16)}
TO_DOUBLE: Widening = {
    np.dtype("float32"): np.dtype("float64"),
    np.dtype("complex64"): np.dtype("complex128"),
}
_DTYPE_PARAMS = {"new_dtype", "preferred_element_type"}
# These take no longer in double precision, and show nothing of the format but its rounding.
_ARITHMETIC = {"add", "dot_general", "max", "min", "mul", "neg", "reduce_sum", "sub"}
_ARITHMETIC |= {"broadcast_in_dim", "convert_element_type", "jit", "reshape", "select_n"}
_ARITHMETIC |= {
    "add_any",
    "dynamic_slice",
    "slice",
    "small_product",
    "squeeze",
    "transpose",
    "written_out_product",
}


def is_arithmetic(step: AnyJaxpr) -> bool:
    return all(eqn.primitive.name in _ARITHMETIC for eqn in all_eqns(step))


def can_widen(step: AnyJaxpr) -> bool:
    """Whether an operator is plain arithmetic, with results in single precision."""
    return {aval.dtype for aval in step.out_avals} <= TO_DOUBLE.keys() and is_arithmetic(step)


def widened(x: Any, to: Widening = TO_DOUBLE) -> Array:
    """For double precision, to be called under `jax.enable_x64`."""
    dtype = to.get(jax.typeof(x).dtype)
    return x if dtype is None else lax.convert_element_type(x, dtype)


def widened_sweep(traced: TracedSweep, to: Widening) -> Sweep:
    """Returns the sweep with a wider state. Each prefix is rounded once, for its result."""
    sweep, step, _ = traced

    def result(consts: Leaves, is_last: Array, row: Leaves, after: Leaves, wide: Leaves) -> Leaves:
        prefix = [x.astype(like.dtype) for x, like in zip(wide, step.out_avals)]
        return sweep.result(consts, is_last, row, after, prefix)

    return sweep._replace(
        element=lambda *args: [widened(x, to) for x in sweep.element(*args)],
        combine=jax.jit(lambda *args: _eval_widened(step, jax.tree.leaves(args), to)),
        result=result,
    )


def split_operands(step: AnyJaxpr, operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Returns a loop's closed-over values, and its elements."""
    count = len(operands) - len(step.outvars)
    return list(operands[:count]), list(operands[count:])


def _eval_widened(jaxpr: AnyJaxpr, args: Sequence[Array], to: Widening = TO_DOUBLE) -> list[Array]:
    jaxpr, consts = split_consts(jaxpr)
    values = dict(zip(jaxpr.invars, [*consts, *args]))

    def read(atom: Any) -> Array:
        return widened(atom.val if isinstance(atom, Literal) else values[atom], to)

    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        if inner := inner_jaxprs(eqn):
            values.update(zip(eqn.outvars, _eval_widened(inner[0], operands, to)))
        else:
            dtypes = {name: eqn.params[name] for name in _DTYPE_PARAMS & eqn.params.keys()}
            wide = {name: to.get(dtype, dtype) for name, dtype in dtypes.items()}
            values[eqn.outvars[0]] = eqn.primitive.bind(*operands, **eqn.params | wide)
    return list(map(read, jaxpr.outvars))


def _execute(*operands: Array, step: AnyJaxpr, reverse: bool, loop: Loop) -> Leaves:
    consts, xs = split_operands(step, operands)

    def take_in(left: Leaves | None, x: Leaves) -> tuple[Leaves, Leaves]:
        y = list(map(widened, x)) if left is None else _eval_widened(step, [*consts, *left, *x])
        return y, [wide.astype(like.dtype) for wide, like in zip(y, x)]

    return Fold(take_in, reverse).run(loop, None, xs, [])


def _lower(*args: Any, **params: Any) -> Any:
    with jax.enable_x64():
        return mlir.lower_fun(_execute)(*args, **params)


def _in_single_precision(*operands: Array, step: AnyJaxpr, reverse: bool, loop: Loop) -> Leaves:
    consts, xs = split_operands(step, operands)
    return Fold.of_operator(step, consts, reverse).run(Loop(), None, xs, [])


def _batch(
    axis_data: Any, operands: Sequence[Array], dims: Sequence[Any], *, step: AnyJaxpr, **params: Any
) -> tuple[Leaves, list[int | None]]:
    """The new axis goes just after the scanned one, so that a step reads one stretch of memory."""
    (consts, xs), (const_dims, x_dims) = split_operands(step, operands), split_operands(step, dims)
    if all(dim is None for dim in dims):
        return widened_loop_p.bind(*operands, step=step, **params), x_dims
    size, mesh_axis = axis_data.size, axis_data.explicit_mesh_axis
    xs = [batching.bdim_at_front(*pair, size, mesh_axis).swapaxes(0, 1) for pair in zip(xs, x_dims)]
    rows = [jax.typeof(x).update(shape=(1, *x.shape[1:])) for x in xs] * 2
    on_all = jax.vmap(
        functools.partial(jax.core.eval_jaxpr, step, []), [*const_dims, *[1] * len(rows)], 1
    )
    step, _ = split_consts(jax.make_jaxpr(on_all)(*consts, *rows))
    return widened_loop_p.bind(*consts, *xs, step=step, **params), [1] * len(xs)


widened_loop_p = Primitive("widened_loop")
widened_loop_p.multiple_results = True
widened_loop_p.def_impl(functools.partial(run_eagerly, widened_loop_p))
widened_loop_p.def_abstract_eval(lambda *avals, step, **params: split_operands(step, avals)[1])
batching.fancy_primitive_batchers[widened_loop_p] = _batch
mlir.register_lowering(widened_loop_p, _lower)
declare(widened_loop_p, Traits("associative_scan", reference=_in_single_precision))
