"""A primitive for programs that have a derivative rule of their own, for one lane.

`jax.custom_jvp` would nearly do, but JAX 0.10's `scan` drops its rule at second order, and its body
would be batched by whichever `vmap` came. Here a `vmap` is only recorded. The rule is then applied
to each lane apart, and the program is batched by our `vmap` when it is compiled.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from branchax._lanes.vmap.api import vmap
from branchax._tracing.closures import replicated, sharded_like
from branchax._tracing.compat import AnyJaxpr
from branchax._tracing.eager import call_compiled
from branchax._tracing.sharding import axes_of, relabel, vary, varying_axes, with_axes


class Program(Protocol):
    """A frozen dataclass that holds no tracer."""

    # Whether it can run on lanes that an explicit mesh axis splits. JAX cannot index by those.
    takes_split_lanes: ClassVar[bool]

    @property
    def out_avals(self) -> Sequence[ShapedArray]: ...

    @property
    def jaxprs(self) -> Sequence[AnyJaxpr]:
        """The user's code that it runs."""

    def run(self, *args: Array) -> list[Array]:
        """Computes the outputs. Under `shard_map`, no value here is typed as varying."""

    def jvp(self, primals: list[Array], tangents: list[Any]) -> tuple[list[Array], list[Any]]:
        """Returns the outputs and their tangents. None stands for zero."""


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """For programs that mix counts, flags and precisions, whatever the caller's setting."""
    with jax.numpy_dtype_promotion("standard"):
        yield


def call_per_lane(program: Program, *args: Any) -> list[Array]:
    # Marking shared values as varying here leaves JAX to sum their cotangents over shards, outside.
    axes = varying_axes(args)
    return per_lane_p.bind(*(vary(x, axes) for x in args), batch=_Batch(program))


class _Level(NamedTuple):
    size: int
    in_axes: tuple[int | None, ...]
    mesh_axis: Any


@dataclass(frozen=True, repr=False)
class _Batch:
    program: Program
    levels: tuple[_Level, ...] = ()  # The enclosing vmaps, innermost first.

    def __repr__(self) -> str:
        return f"<{type(self.program).__name__} on {[level.size for level in self.levels]} lanes>"

    @property
    def is_split(self) -> bool:
        """Whether any lanes lie along an explicit mesh axis."""
        return any(level.mesh_axis for level in self.levels)

    def __call__(self, *args: Array) -> list[Array]:
        if self.program.takes_split_lanes or not self.is_split:
            return self._run(*args)
        types, _ = _abstract_eval(*map(jax.typeof, args), batch=self)
        return list(map(sharded_like, self._run(*map(replicated, args)), types))

    @standard_promotion()
    def _run(self, *args: Array) -> list[Array]:
        fun: Callable[..., list[Array]] = self.program.run
        widest = max(self.levels, key=lambda level: level.size, default=None)
        for level in self.levels:
            mapper: Any = vmap if level is widest else jax.vmap
            fun = mapper(fun, level.in_axes, axis_size=level.size)
        outputs = fun(*(relabel(x, frozenset()) for x in args))
        return [relabel(y, varying_axes(args)) for y in outputs]

    def inner_jaxprs(self, eqn: JaxprEqn) -> list[AnyJaxpr]:
        return [jax.make_jaxpr(self)(*(atom.aval for atom in eqn.invars))]


def _abstract_eval(*avals: Any, batch: _Batch) -> tuple[Any, Any]:
    axes = frozenset().union(*map(axes_of, avals))
    outputs: list[Any] = [with_axes(aval, axes) for aval in batch.program.out_avals]
    for mesh in {aval.sharding.mesh for aval in avals if aval.sharding.mesh.explicit_axes}:
        outputs = [aval.update(sharding=aval.sharding.update(mesh=mesh)) for aval in outputs]
    for level in batch.levels:
        outputs = [unmapped_aval(level.size, 0, aval, level.mesh_axis) for aval in outputs]
    return outputs, frozenset().union(*(jaxpr.effects for jaxpr in batch.program.jaxprs))


def _run_eagerly(*args: Array, batch: _Batch) -> list[Array]:
    return call_compiled(functools.partial(per_lane_p.bind, batch=batch), *args)


@standard_promotion()
def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, batch: _Batch) -> tuple[Any, Any]:
    rule = batch.program.jvp
    for level in batch.levels:
        rule = jax.vmap(rule, (list(level.in_axes),) * 2, axis_size=level.size)
    moving = [None if isinstance(t, ad.Zero) else t for t in tangents]
    args = jax.tree.map(_as_array, (list(primals), moving))
    if batch.is_split:
        args = jax.tree.map(_on_the_mesh, args)
    outputs, moved = rule(*args)
    zeros = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in outputs]
    return outputs, [zero if t is None else t for t, zero in zip(moved, zeros)]


def _as_array(x: Any) -> Any:
    """JAX hands a rule Python numbers as they are."""
    return x if isinstance(x, Array) else jnp.asarray(x)


def _on_the_mesh(x: Array) -> Array:
    """JAX cannot join split lanes with a shared value that has no mesh, such as a constant."""
    return jax.sharding.reshard(x, PartitionSpec()) if jax.typeof(x).sharding.mesh.empty else x


def _batch(axis_data: Any, args: Sequence[Array], dims: Sequence[Any], *, batch: _Batch) -> Any:
    if all(dim is None for dim in dims):
        return per_lane_p.bind(*args, batch=batch), [None] * len(batch.program.out_avals)
    in_axes = tuple(None if dim is None else 0 for dim in dims)
    level = _Level(axis_data.size, in_axes, axis_data.explicit_mesh_axis)
    fronted = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(args, dims)]
    outputs = per_lane_p.bind(*fronted, batch=replace(batch, levels=(*batch.levels, level)))
    return outputs, [0] * len(outputs)


per_lane_p = Primitive("per_lane")
per_lane_p.multiple_results = True
per_lane_p.def_impl(_run_eagerly)
per_lane_p.def_effectful_abstract_eval(_abstract_eval)
ad.primitive_jvps[per_lane_p] = _jvp
batching.fancy_primitive_batchers[per_lane_p] = _batch
mlir.register_lowering(per_lane_p, mlir.lower_fun(lambda *args, batch: batch(*args)))
