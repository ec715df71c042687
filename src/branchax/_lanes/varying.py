"""Keeps compaction inside a shard, under the types that `jax.shard_map` checks.

Each shard runs a branch a different number of times, so no collective may run inside one. Yet
the derivative with respect to a replicated weight holds a `psum`. We move it out: operands are
cast to varying before the switch, so JAX sums their cotangents once, after it; and the sums
inside a branch become relabelings that move no data.
"""

from collections.abc import Iterable
from typing import Any

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from branchax._compat import AnyJaxpr
from branchax._lanes.jaxprs import rewrite

Axes = frozenset[Any]


def axes_of(aval: Any) -> Axes:
    return aval.manual_axis_type.varying


def varying_axes(values: Iterable[Any]) -> Axes:
    """Returns the mesh axes along which any of the values differs between shards."""
    return frozenset().union(*(axes_of(jax.typeof(value)) for value in values))


def vary(value: Array, axes: Axes) -> Array:
    """Marks a value as differing between the shards along `axes`."""
    missing = axes - axes_of(jax.typeof(value))
    return lax.pcast(value, tuple(sorted(missing)), to="varying") if missing else value


def with_axes(aval: ShapedArray, axes: Axes) -> ShapedArray:
    if axes == axes_of(aval):
        return aval
    sharding = aval.sharding.update(mesh=jax.sharding.get_abstract_mesh())
    manual_axis_type = aval.manual_axis_type.update(varying=axes)
    return aval.update(sharding=sharding, manual_axis_type=manual_axis_type)


def relabel(value: Array, axes: Axes) -> Array:
    """Changes a value's varying axes, with no communication in either derivative mode."""
    return value if axes == axes_of(jax.typeof(value)) else _relabel_p.bind(value, axes=axes)


def keep_sums_local(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """Replaces each sum over shards by a relabeling."""

    def change(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive.name != "psum_invariant":
            return eqn
        return eqn.replace(primitive=_relabel_p, params={"axes": axes_of(eqn.outvars[0].aval)})

    return rewrite(jaxpr, change)


_relabel_p = Primitive("relabel_varying")
_relabel_p.def_impl(lambda value, *, axes: value)
_relabel_p.def_abstract_eval(lambda aval, *, axes: with_axes(aval, axes))
ad.deflinear2(_relabel_p, lambda cotangent, x, *, axes: [relabel(cotangent, axes_of(x.aval))])
batching.defvectorized(_relabel_p)
mlir.register_lowering(_relabel_p, lambda ctx, value, *, axes: [value])
