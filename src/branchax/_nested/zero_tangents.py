"""Derivatives in which a zero tangent times an infinite slope is zero, and not NaN.

A whole Jacobian is found by pushing the identity forward, so nearly all tangents are zeros that
stand for "this input does not move". Floating point would let one infinite slope spoil them all.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from branchax._lanes.lane_map import lane_map_p
from branchax._lanes.stand_ins import any_lane
from branchax._lanes.switch.branch import Derived
from branchax._lanes.switch.execute import Switch
from branchax._lanes.switch.primitive import switch_p
from branchax._tracing.compat import AnyJaxpr
from branchax._tracing.jacobians import Columns, sparse_jvp
from branchax._tracing.jaxprs import CALLS, CUSTOM_RULES, map_eqns, map_jaxprs
from branchax._tracing.sharding import batch_elementwise, vary, varying_axes
from branchax._tracing.traits import Traits, declare, elementwise

# JAX batches every jaxpr that these hold, so no marked product is left behind in one.
_CONTAINERS = (CALLS - CUSTOM_RULES) | {"cond", "custom_linear_solve", "scan", "while"}


def push(
    fun: Callable[..., list[Array]], primals: Sequence[Array], columns: Columns
) -> tuple[list[Array], Columns]:
    """Returns `fun(*primals)` and its Jacobians, given those of the primals.

    The tangents are the values that `vmap` maps over the columns, so a product's batching rule is
    what tells its tangent from its slope.
    """

    def along(tangents: list[Any]) -> Any:
        return _call_marked(functools.partial(sparse_jvp, fun, primals), tangents)

    return jax.vmap(along, -1, (None, -1))(list(columns))


def times_slope(tangent: Array, slope: Array) -> Array:
    """Returns their product, which is zero wherever the tangent is. So too for a cotangent."""
    return _multiply(tangent, slope, absorbs=(True, False))


def _marked(jaxpr: AnyJaxpr) -> AnyJaxpr:
    def change(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive in (lax.mul_p, lax.div_p, lax.dot_general_p) and _may_be_infinite(eqn):
            return eqn.replace(primitive=_marked_p, params={**eqn.params, "stock": eqn.primitive})
        if eqn.primitive is switch_p:
            return eqn.replace(primitive=_marked_switch_p)
        if eqn.primitive is lane_map_p and eqn.params["batch"].is_vmap:
            return eqn.replace(primitive=_marked_vmap_p)
        params = (
            map_jaxprs(_marked, eqn.params) if eqn.primitive.name in _CONTAINERS else eqn.params
        )
        return eqn if params is eqn.params else eqn.replace(params=params)

    return map_eqns(change, jaxpr)


def _may_be_infinite(eqn: Any) -> bool:
    dtypes = {x.aval.dtype for x in (*eqn.invars, *eqn.outvars)}
    literals = [complex(x.val) for x in eqn.invars if isinstance(x, Literal)]
    is_plain_scaling = any(0 < abs(value) < float("inf") for value in literals)
    return len(dtypes) == 1 and jnp.issubdtype(dtypes.pop(), jnp.inexact) and not is_plain_scaling


def _batch_marked(axis_data: Any, args: Any, dims: Any, *, stock: Primitive, **params: Any) -> Any:
    is_tangent = [dim is not None for dim in dims]
    if not any(is_tangent):
        return stock.bind(*args, **params), None

    def product(x: Array, y: Array) -> Array:
        if stock is lax.dot_general_p:
            return _dot(functools.partial(stock.bind, **params), x, y, is_tangent[0])
        if stock is lax.div_p:
            return _divide(x, y) if is_tangent[0] else x / y
        return times_slope(x, y) if is_tangent[0] else times_slope(y, x)

    return jax.vmap(product, tuple(dims))(*args), 0


def _divide(tangent: Array, divisor: Array) -> Array:
    """Takes a reciprocal only of zero and NaN: that of another number can be out of range."""
    is_plain = abs(divisor) > 0
    quotient = tangent / jnp.where(is_plain, divisor, 1)
    return times_slope(quotient, 1 / jnp.where(is_plain, 1, divisor))


def _dot(dot: Callable[[Array, Array], Array], x: Array, y: Array, is_in_x: bool) -> Array:
    """A matrix product, to which a slope that is not finite adds only where its tangent moves."""
    tangent, slope = (x, y) if is_in_x else (y, x)

    def times(tangent: Array, slope: Array) -> Array:
        return dot(tangent, slope) if is_in_x else dot(slope, tangent)

    def with_care() -> Array:
        is_finite, moves = jnp.isfinite(slope), (tangent != 0).astype(slope.dtype)
        count = times(moves, (~is_finite).astype(slope.dtype))
        signs = times(jnp.sign(tangent), jnp.where(is_finite, 0, jnp.sign(slope)))
        # Infinities of one sign add up to that one, and any others to NaN.
        infinite = jnp.where(abs(signs) == count, signs * jnp.inf, jnp.nan)
        return times(tangent, jnp.where(is_finite, slope, 0)) + jnp.where(count == 0, 0, infinite)

    return lax.cond(any_lane(~jnp.isfinite(slope).all()), with_care, lambda: times(tangent, slope))


_marked_p = Primitive("marked_product")
_marked_p.def_effectful_abstract_eval(
    lambda *avals, stock, **params: stock.abstract_eval(*avals, **params)
)
batching.fancy_primitive_batchers[_marked_p] = _batch_marked


def _call_marked(fun: Callable[..., Any], *args: Any) -> Any:
    jaxpr, shapes = jax.make_jaxpr(lambda *xs: fun(*xs), return_shape=True)(*args)
    results = jaxpr_as_fun(_marked(jaxpr))(*jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


@dataclass(frozen=True)
class _MarkedBranch(Derived):
    def __call__(self, size: int, *args: Array) -> list[Any]:
        return _call_marked(functools.partial(self.inner, size), *args)


def _marked_switch(*args: Array, switch: Switch) -> list[Array]:
    branches = tuple(map(_MarkedBranch, switch.branches))
    return switch_p.bind(*args, switch=replace(switch, branches=branches))


def _hiding_products(primitive: Primitive, marked: Callable[..., list[Array]]) -> Primitive:
    """Returns a replacement for one of our primitives, which runs `marked` if it has tangents."""

    def batch(axis_data: Any, args: Any, dims: Any, **params: Any) -> Any:
        if all(dim is None for dim in dims):
            outputs = primitive.bind(*args, **params)
            return outputs, [None] * len(outputs)
        outputs = jax.vmap(functools.partial(marked, **params), tuple(dims))(*args)
        return outputs, [0] * len(outputs)

    replacement = Primitive(f"marked_{primitive.name}")
    replacement.multiple_results = True
    replacement.def_effectful_abstract_eval(primitive.abstract_eval)
    batching.fancy_primitive_batchers[replacement] = batch
    return replacement


_marked_switch_p = _hiding_products(switch_p, _marked_switch)
_marked_vmap_p = _hiding_products(lane_map_p, lambda *args, batch: _call_marked(batch, *args))


def _multiply(x: Array, y: Array, *, absorbs: tuple[bool, bool]) -> Array:
    """Multiplies. `absorbs` says for each factor whether its zero makes any product zero."""
    factors = (vary(each, varying_axes([x, y])) for each in jnp.broadcast_arrays(x, y))
    return _multiply_p.bind(*factors, absorbs=absorbs)


def _product(x: Array, y: Array, *, absorbs: tuple[bool, bool]) -> Array:
    is_zero = functools.reduce(jnp.logical_or, [z == 0 for z, a in zip((x, y), absorbs) if a])
    return lax.select(is_zero, jnp.zeros_like(x), x * y)


def _transpose(cotangent: Any, x: Any, y: Any, *, absorbs: tuple[bool, bool]) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    if ad.is_undefined_primal(x):
        return [_multiply(cotangent, y, absorbs=absorbs), None]
    return [None, _multiply(x, cotangent, absorbs=absorbs)]


_multiply_p = Primitive("multiply_absorbing")
_multiply_p.def_impl(_product)
_multiply_p.def_abstract_eval(
    lambda x, y, *, absorbs: x.update(weak_type=x.weak_type and y.weak_type)
)
ad.defjvp(
    _multiply_p,
    lambda dx, x, y, *, absorbs: _multiply(dx, y, absorbs=(True, absorbs[1])),
    lambda dy, x, y, *, absorbs: _multiply(x, dy, absorbs=(absorbs[0], True)),
)
ad.primitive_transposes[_multiply_p] = _transpose
batching.fancy_primitive_batchers[_multiply_p] = functools.partial(batch_elementwise, _multiply_p)
mlir.register_lowering(_multiply_p, mlir.lower_fun(_product, multiple_results=False))
declare(_multiply_p, Traits(axis_rule=elementwise))
