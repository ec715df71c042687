"""`associative_scan` and its derivative as primitives.

That defers the choice of kernels or of a schedule until the platform and every `vmap` are known.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, partial_eval

from branchax._scan.derivative import TOO_LONG_FOR_A_LOOP, Derivative
from branchax._scan.loop import Leaves
from branchax._scan.lowering import define, note_refusal
from branchax._scan.operator import Scan
from branchax._scan.sequential import LONGEST_TANGENT_LOOP
from branchax._scan.slopes import Slopes, pull_back
from branchax._tracing.jacobians import sparse_jvp
from branchax._tracing.masks import fill, pick

# A constant's cotangent is stored for each step, and then summed. It may be this large, or a row's.
_LARGEST_MOVING_CONSTANT = 256


def bind_scan(scan: Scan, operands: Sequence[Array]) -> Leaves:
    """The estimate of a program's cost reads `length`, as it does in `lax.scan`."""
    return scan_p.bind(*operands, form=scan, length=operands[-1].shape[scan.axis])


def _bind_derivative(form: Derivative, primals: Leaves, saved: Leaves, linear: Leaves) -> Leaves:
    return derivative_p.bind(*primals, *saved, *linear, form=form)


def _scan_jvp(primals: Leaves, tangents: Sequence[Any], *, form: Scan, length: int) -> Any:
    moving = tuple(not isinstance(t, ad.Zero) for t in tangents)
    primals = list(map(jnp.asarray, primals))  # JAX hands a rule Python numbers as they are.
    slopes, everything = Slopes(form, moving, form.kept, primals), (True,) * len(form.kept)
    leaves = tuple(map(min, form.kept, slopes.reached))
    derivative = Derivative(form, moving, leaves, saved=everything)
    if reason := _obstacle(slopes, length):
        note_refusal(derivative.request, reason)
        return _jvp_of(functools.partial(form.plain, None), primals, tangents)
    ys = bind_scan(form._replace(kept=everything), primals)
    moved = _bind_derivative(derivative, primals, ys, pick(moving, tangents)) if any(leaves) else []
    return pick(form.kept, ys), pick(form.kept, fill(leaves, moved, list(map(_zero, ys))))


def _obstacle(slopes: Slopes, length: int) -> str:
    """Returns why a scan must be differentiated as plain JAX, or nothing if it need not be."""
    consts, xs = slopes.scan.split(slopes.types)
    limit = max(_LARGEST_MOVING_CONSTANT, *(x.size // length for x in xs))
    if any(x.size > limit for x in pick(slopes.moving, consts)):
        return "it is taken in a large value that the operator closes over"
    if length > LONGEST_TANGENT_LOOP and not slopes.is_associative:
        return TOO_LONG_FOR_A_LOOP
    return ""


def _derivative_identity(eqn: JaxprEqn) -> Any:
    """Two operators can differ in their custom rules alone, which only a derivative shows."""
    form = eqn.params["form"]
    return form, form.slopes([x.aval for x in eqn.invars]).of_one_step()


def _derivative_jvp(primals: Leaves, tangents: Sequence[Any], *, form: Derivative) -> Any:
    return _jvp_of(form.reference, primals, tangents)


def _jvp_of(fun: Any, primals: Leaves, tangents: Sequence[Any]) -> tuple[Leaves, list[Any]]:
    moving = [None if isinstance(t, ad.Zero) else t for t in tangents]
    ys, moved = sparse_jvp(fun, *jax.tree.map(jnp.asarray, (list(primals), moving)))
    return ys, [_zero(y) if dy is None else dy for y, dy in zip(ys, moved)]


def _transpose_scan(cotangents: Any, *operands: Any, form: Scan, length: int) -> list[Any]:
    """A scan that is linear, such as a sum, is its own derivative."""
    is_linear = tuple(map(ad.is_undefined_primal, operands))
    at_zero = [ad.zeros_like_aval(x.aval) if flag else x for x, flag in zip(operands, is_linear)]
    seeds = list(map(ad.instantiate_zeros, cotangents))
    return fill(is_linear, pull_back(lambda *xs: bind_scan(form, xs), at_zero, is_linear, seeds))


def _transpose_derivative(cotangents: Sequence[Any], *operands: Any, form: Derivative) -> list[Any]:
    primals, saved, linear = form.split(operands)
    is_wanted = list(map(ad.is_undefined_primal, linear))
    is_seeded = [not isinstance(y, ad.Zero) for y in cotangents]
    if not any(is_seeded):
        return [None] * len(operands)
    for_moving, for_leaves = (
        (is_seeded, is_wanted) if form.is_transposed else (is_wanted, is_seeded)
    )
    other = form._replace(
        moving=tuple(fill(form.moving, for_moving, form.moving)),
        leaves=tuple(fill(form.leaves, for_leaves, form.leaves)),
        is_transposed=not form.is_transposed,
    )
    if other.is_transposed:  # The forward pass need not store the prefixes that this leaves out.
        other = other._replace(saved=other.slopes(list(map(jax.typeof, primals))).prefixes_needed())
        saved = pick(other.saved, fill(form.saved, saved))
    results = _bind_derivative(other, primals, saved, pick(is_seeded, cotangents))
    return [None] * (len(operands) - len(linear)) + fill(is_wanted, results)


def _batch_scan(axis_data: Any, operands: Leaves, dims: Any, *, form: Scan, length: int) -> Any:
    if all(dim is None for dim in dims):
        return bind_scan(form, operands), [None] * sum(form.kept)
    const_dims, array_dims = form.split(dims)
    position = _new_axis(form, array_dims)
    axes = [None if dim is None else 0 for dim in const_dims] + [position] * len(array_dims)
    scan = form.mapped(axis_data.size, position, form.split(axes)[0])
    results = bind_scan(scan, _moved(axis_data, operands, dims, axes))
    # As in JAX, a prefix that no member of the batch has an effect on is not batched.
    differs = pick(form.kept, form.depends_on([dim is not None for dim in dims]))
    out_dims = [position if flag or axis_data.size == 0 else None for flag in differs]
    return [
        lax.index_in_dim(y, 0, position, keepdims=False) if dim is None else y
        for y, dim in zip(results, out_dims)
    ], out_dims


def _batch_derivative(axis_data: Any, operands: Leaves, dims: Any, *, form: Derivative) -> Any:
    if all(dim is None for dim in dims):
        results = derivative_p.bind(*operands, form=form)
        return results, [None] * len(results)
    const_dims, array_dims = form.scan.split(form.split(dims)[0])
    position = _new_axis(form.scan, array_dims)
    # Each member of the batch has its own tangent of a constant, even of one that they share.
    const_axes = [
        0 if moves or dim is not None else None for dim, moves in zip(const_dims, form.moving)
    ]
    primal_axes = const_axes + [position] * len(array_dims)
    of_moving, of_leaves = pick(form.moving, primal_axes), [position] * sum(form.leaves)
    in_axes, out_axes = (of_leaves, of_moving) if form.is_transposed else (of_moving, of_leaves)
    axes = [*primal_axes, *[position] * sum(form.saved), *in_axes]
    form = form._replace(scan=form.scan.mapped(axis_data.size, position, const_axes))
    return derivative_p.bind(*_moved(axis_data, operands, dims, axes), form=form), out_axes


def _new_axis(scan: Scan, dims: Sequence[int | None]) -> int:
    """Leaves the batch where it is, to save a copy, unless it would lie inside the elements."""
    return min(next((dim for dim in dims if dim is not None), 0), scan.axis + 1)


def _moved(axis_data: Any, operands: Leaves, dims: Any, axes: Sequence[int | None]) -> Leaves:
    size, mesh_axis = axis_data.size, axis_data.explicit_mesh_axis
    return [
        x
        if axis is None
        else jnp.moveaxis(batching.bdim_at_front(x, dim, size, mesh_axis), 0, axis)
        for x, dim, axis in zip(operands, dims, axes)
    ]


def _prune(used: list[bool], *liveness_and_eqn: Any) -> tuple[list[bool], JaxprEqn | None]:
    """XLA cannot see into a kernel, so unread prefixes are dropped before it is built."""
    eqn = liveness_and_eqn[-1]
    if not any(used):
        return [False] * len(eqn.invars), None
    form = eqn.params["form"]
    params = eqn.params | {"form": form._replace(kept=tuple(fill(form.kept, used, form.kept)))}
    return [True] * len(eqn.invars), eqn.replace(outvars=pick(used, eqn.outvars), params=params)


def _zero(y: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(y).to_tangent_aval())


scan_p = Primitive("associative_scan")
scan_p.def_abstract_eval(lambda *avals, form, length: pick(form.kept, form.split(avals)[1]))
ad.primitive_jvps[scan_p] = _scan_jvp
ad.primitive_transposes[scan_p] = _transpose_scan
batching.fancy_primitive_batchers[scan_p] = _batch_scan
partial_eval.dce_rules[scan_p] = _prune
define(scan_p, label="associative_scan", reference=lambda *xs, form, length: form.plain(None, *xs))

derivative_p = Primitive("associative_scan_derivative")
derivative_p.def_abstract_eval(lambda *avals, form: form.result_types(form.split(avals)[0]))
ad.primitive_jvps[derivative_p] = _derivative_jvp
ad.primitive_transposes[derivative_p] = _transpose_derivative
batching.fancy_primitive_batchers[derivative_p] = _batch_derivative
define(
    derivative_p,
    label="associative_scan",
    reference=lambda *xs, form: form.reference(*xs),
    identity=_derivative_identity,
)
