"""`lane_map`: the primitive that runs one lane's program on many lanes, and the door to a kernel.

A `vmap` over it is only recorded, and a derivative is taken by the program's own rule, in each lane
apart. (`jax.custom_jvp` would nearly do that, but JAX 0.10's `scan` drops its rule at second
order.) How the lanes run is chosen when lowering, where the platform and the sharding are known: as
a kernel, or on the plain path, which is batched JAX.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.sharding import PartitionSpec

from branchax._kernels.program import Unsupported
from branchax._lanes.blocks import KernelInBlocks, build_in_blocks
from branchax._lanes.kernel_choice import BuiltKernel, KernelRequest, build_kernel
from branchax._lanes.kernel_cost import Verdict, weigh
from branchax._lanes.vmap.compacting import compacting_vmap
from branchax._lanes.vmap.intercept import Options
from branchax._lanes.vmap.obstacles import find_kernel_obstacle
from branchax._tracing.checking import show_results_to_checkify
from branchax._tracing.closures import replicated, sharded_like
from branchax._tracing.compat import AnyJaxpr
from branchax._tracing.eager import run_eagerly
from branchax._tracing.jacobians import sparse_jvp
from branchax._tracing.jaxprs import CUSTOM_RULES, find_eqn, has_symbolic_shape, without_dead_code
from branchax._tracing.masks import pick
from branchax._tracing.sharding import (
    axes_of,
    call_in_shard,
    relabel,
    vary,
    varying_axes,
    with_axes,
)
from branchax._tracing.traits import Traits, declare

SHARDED = "XLA may split the lanes over devices; under shard_map, each device would run the kernel"
_OPTIONS = Options("auto")
_FEW_SHARED_TANGENTS = 64


class Program(Protocol):
    """What one lane computes: a frozen dataclass that holds no tracer."""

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


@runtime_checkable
class KernelProgram(Program, Protocol):
    """A program that asks to be a kernel."""

    @property
    def request(self) -> KernelRequest: ...

    @property
    def plain(self) -> AnyJaxpr | None:
        """Computes the innermost `vmap` of the program better than mapping it would, if given."""

    def transpose(self, cotangents: list[Any], args: list[Any]) -> list[Any]:
        """Returns the cotangents of the arguments that are None, in which it is linear."""

    def pruned(self, used_outputs: Sequence[bool]) -> tuple[Program, list[bool]]:
        """Returns the program for some of the outputs, and which arguments it still takes."""


@runtime_checkable
class PlannedProgram(Program, Protocol):
    """A program that has no jaxpr until it is lowered, and so weighs a kernel for itself."""

    @property
    def request(self) -> KernelRequest: ...

    def verdict(self, grid: tuple[int, ...], platform: str) -> Verdict: ...

    def on(self, platform: str) -> "PlannedProgram":
        """Returns the program for that platform's plain path."""


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """For programs that mix counts, flags and precisions, whatever the caller's setting."""
    with jax.numpy_dtype_promotion("standard"):
        yield


def call_per_lane(
    program: Program, *args: Any, lanes: tuple[int, tuple[int | None, ...], Any] | None = None
) -> list[Array]:
    """Applies a program to one lane, or to `lanes`: their number, in_axes and mesh axis."""
    # Marking shared values as varying here leaves JAX to sum their cotangents over shards, outside.
    axes, levels = varying_axes(args), () if lanes is None else (_Level(*lanes),)
    outputs = lane_map_p.bind(*(vary(x, axes) for x in args), batch=_Batch(program, levels))
    show_results_to_checkify(outputs)
    return outputs


_ASKING = KernelProgram, PlannedProgram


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

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(level.size for level in reversed(self.levels))

    @property
    def request(self) -> KernelRequest | None:
        request = self.program.request if isinstance(self.program, _ASKING) else None
        return None if request is None or request.mode == "never" else request

    @property
    def is_vmap(self) -> bool:
        return self.request is not None and self.request.is_vmap

    @property
    def plain(self) -> AnyJaxpr | None:
        return self.program.plain if isinstance(self.program, KernelProgram) else None

    def __call__(self, *args: Array) -> list[Array]:
        """Runs on the plain path."""
        if self.program.takes_split_lanes or not self.is_split:
            return _in_shard(self._batched(), *args)
        types, _ = _abstract_eval(*map(jax.typeof, args), batch=self)
        return list(map(sharded_like, _in_shard(self._batched(), *map(replicated, args)), types))

    def _batched(self) -> Callable[..., list[Array]]:
        fun: Callable[..., list[Array]] = self.program.run
        if self.plain is None:
            levels, widest = self.levels, max(self.levels, key=lambda x: x.size, default=None)
        else:  # Compares no sizes, which may be symbolic.
            fun = lambda *args: call_in_shard(self.plain, args, frozenset())  # noqa: E731
            levels, widest = self.levels[1:], None
        for number, level in enumerate(levels):
            if level is widest or (number == 0 and self.is_vmap):
                fun = compacting_vmap(fun, _OPTIONS, level.in_axes, axis_size=level.size)
            else:
                fun = jax.vmap(fun, level.in_axes, axis_size=level.size)
        return fun

    def kernel(self, avals: Sequence[Any], platform: str) -> BuiltKernel | KernelInBlocks:
        """Returns the kernel for arguments of these types, or raises `Unsupported`."""
        if any(jaxpr.effects for jaxpr in self.program.jaxprs):
            raise Unsupported("it has a side effect")
        if has_symbolic_shape(avals):
            raise Unsupported("a shape is symbolic")
        verdict = self.verdict(platform)
        mapped = [
            tuple(level.in_axes[number] is not None for level in reversed(self.levels))
            for number in range(len(avals))
        ]
        outputs, _ = _abstract_eval(*avals, batch=self)
        if isinstance(self.program, PlannedProgram):
            shapes = [x.shape[sum(axes) :] for x, axes in zip(avals, mapped)]
        else:
            shapes = [var.aval.shape for var in self.program.jaxprs[0].invars]
        in_types = [jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in zip(shapes, avals)]
        run = standard_promotion()(self.program.run)
        lanes = run, in_types, avals, outputs, mapped, self.grid, platform
        if verdict and verdict.in_blocks:
            return build_in_blocks(*lanes)
        return build_kernel(*lanes, is_wide=verdict.is_wide if verdict else None)

    def verdict(self, platform: str) -> Verdict | None:
        """Weighs a kernel that is wanted only if it is faster, and raises `Unsupported` if not."""
        if isinstance(self.program, PlannedProgram):
            verdict = self.program.verdict(self.grid, platform)
            if self.program.request.only_if_faster and not verdict.is_faster:
                raise Unsupported(verdict.reason)
            return verdict
        if self.request is None or not self.request.only_if_faster:
            return None
        jaxpr, consts = without_dead_code(self.program.jaxprs[0])
        axes = zip(*(level.in_axes for level in self.levels))
        mapped = [False] * len(consts) + [0 in each for each in axes]
        mapped += [False] * (len(jaxpr.invars) - len(mapped))
        verdict = weigh(jaxpr, mapped, self.grid, platform)
        if not verdict.is_faster:
            raise Unsupported(verdict.reason)
        # `vmap` has looked for these when tracing.
        if not self.is_vmap and (obstacle := find_kernel_obstacle(jaxpr)):
            raise Unsupported(obstacle)
        return verdict


@standard_promotion()
def _in_shard(fun: Callable[..., list[Array]], *args: Array) -> list[Array]:
    outputs = fun(*(relabel(x, frozenset()) for x in args))
    return [relabel(y, varying_axes(args)) for y in outputs]


def _lower(ctx: mlir.LoweringRuleContext, *args: Any, batch: _Batch, platform: str) -> Any:
    plain = batch
    if isinstance(batch.program, PlannedProgram):
        plain = replace(batch, program=batch.program.on(platform))
    run: Callable[..., list[Array]] = plain
    if batch.request is not None and 0 not in batch.grid:
        try:
            check_context(ctx.module_context)
            run = functools.partial(_run_kernel, batch.kernel(ctx.avals_in, platform), plain)
        except Unsupported as reason:
            batch.request.refuse(reason)
    return mlir.lower_fun(run)(ctx, *args)


def _run_kernel(kernel: BuiltKernel | KernelInBlocks, batch: _Batch, *args: Array) -> list[Array]:
    outputs = _in_shard(kernel, *args)
    if not kernel.may_give_up:
        return outputs
    # A kernel cannot raise an error. The plain path fails the same check, and can.
    *results, gave_up = outputs
    return jax.lax.cond(gave_up.any(), lambda: batch(*args), lambda: results)


def check_context(context: Any) -> None:
    """Raises `Unsupported` if the module that is being lowered cannot hold a kernel."""
    if context.lowering_parameters.for_export:
        raise Unsupported("an exported program cannot hold one")
    axes = context.axis_context
    if hasattr(axes, "manual_axes"):
        sizes = [size for name, size in axes.mesh.shape.items() if name not in axes.manual_axes]
    else:
        sizes = [axes.num_devices]
    if math.prod(sizes) > 1:
        raise Unsupported(SHARDED)


def _abstract_eval(*avals: Any, batch: _Batch) -> tuple[Any, Any]:
    axes = frozenset().union(*map(axes_of, avals))
    levels = batch.levels
    outputs: list[Any] = list(batch.program.out_avals)
    if batch.plain is not None:
        levels, outputs = levels[1:], [var.aval for var in batch.plain.outvars]
    outputs = [with_axes(aval, axes) for aval in outputs]
    for mesh in {aval.sharding.mesh for aval in avals if aval.sharding.mesh.explicit_axes}:
        outputs = [aval.update(sharding=aval.sharding.update(mesh=mesh)) for aval in outputs]
    for level in levels:
        outputs = [unmapped_aval(level.size, 0, aval, level.mesh_axis) for aval in outputs]
    return outputs, frozenset().union(*(jaxpr.effects for jaxpr in batch.program.jaxprs))


def _inner_jaxprs(eqn: JaxprEqn) -> list[AnyJaxpr]:
    batch = eqn.params["batch"]
    if batch.plain is not None and len(batch.levels) == 1:
        return [batch.plain]
    return [jax.make_jaxpr(batch)(*(atom.aval for atom in eqn.invars))]


def _identity(eqn: JaxprEqn) -> Any:
    """Tracing the program is slow, but only that shows the custom rules that it has applied."""
    batch = eqn.params["batch"]
    has_rules = any(find_eqn(jaxpr, CUSTOM_RULES) for jaxpr in batch.program.jaxprs)
    return (batch.request, _inner_jaxprs(eqn)) if has_rules else batch


def _lane_identity(eqn: JaxprEqn) -> Any:
    batch = eqn.params["batch"]
    one_lane = batch.program if batch.plain is None else batch.program.jaxprs
    return one_lane, [level.in_axes for level in batch.levels]


def _axis_rule(eqn: Any, operand: int, axis: int) -> int | None:
    """An operand leads with the axes of the `vmap`s that map it, and an output with all."""
    levels = enumerate(reversed(eqn.params["batch"].levels))
    mapped = [out_axis for out_axis, level in levels if level.in_axes[operand] is not None]
    return mapped[axis] if axis < len(mapped) else None


@standard_promotion()
def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, batch: _Batch) -> tuple[Any, Any]:
    rule = batch.program.jvp
    for level in batch.levels:
        rule = jax.vmap(rule, (list(level.in_axes),) * 2, axis_size=level.size)
    moving = [None if isinstance(t, ad.Zero) else t for t in tangents]
    # Mapping the program would lose what its plain path gains.
    if batch.plain is not None or _moves_shared_weights(batch, moving):
        rule = functools.partial(sparse_jvp, batch)
    args = jax.tree.map(_as_array, (list(primals), moving))
    if batch.is_split:
        args = jax.tree.map(_on_the_mesh, args)
    outputs, moved = rule(*args)
    zeros = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in outputs]
    return outputs, [zero if t is None else t for t, zero in zip(moved, zeros)]


def _moves_shared_weights(batch: _Batch, tangents: Sequence[Any]) -> bool:
    """Whether a cotangent for each lane of what all lanes share would be a lot to store."""
    if not batch.is_vmap:
        return False
    inputs = zip(batch.program.jaxprs[0].invars, tangents)
    sizes = [0 if tangent is None else var.aval.size for var, tangent in inputs]
    shared = ([axis is None for axis in level.in_axes] for level in batch.levels)
    return any(sum(pick(flags, sizes)) > _FEW_SHARED_TANGENTS for flags in shared)


def _as_array(x: Any) -> Any:
    """JAX hands a rule Python numbers as they are."""
    return x if isinstance(x, Array) else jnp.asarray(x)


def _on_the_mesh(x: Array) -> Array:
    """JAX cannot join split lanes with a shared value that has no mesh, such as a constant."""
    return jax.sharding.reshard(x, PartitionSpec()) if jax.typeof(x).sharding.mesh.empty else x


def _batch(axis_data: Any, args: Sequence[Array], dims: Sequence[Any], *, batch: _Batch) -> Any:
    if all(dim is None for dim in dims):
        return lane_map_p.bind(*args, batch=batch), [None] * len(batch.program.out_avals)
    in_axes = tuple(None if dim is None else 0 for dim in dims)
    level = _Level(axis_data.size, in_axes, axis_data.explicit_mesh_axis)
    fronted = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(args, dims)]
    outputs = lane_map_p.bind(*fronted, batch=replace(batch, levels=(*batch.levels, level)))
    return outputs, [0] * len(outputs)


def _transpose(cotangents: Sequence[Any], *args: Any, batch: _Batch) -> list[Any]:
    assert isinstance(batch.program, KernelProgram)
    seeds = [None if isinstance(y, ad.Zero) else y for y in cotangents]
    fixed = [None if ad.is_undefined_primal(x) else x for x in args]
    rule = batch.program.transpose
    for level in batch.levels:
        rule = functools.partial(_transpose_lanes, rule, level)
    return rule(seeds, fixed)


def _transpose_lanes(
    rule: Callable[..., list[Any]], level: _Level, seeds: list[Any], fixed: list[Any]
) -> list[Any]:
    results = jax.vmap(rule, (0, list(level.in_axes)), axis_size=level.size)(seeds, fixed)
    return [
        x.sum(axis=0) if x is not None and axis is None else x
        for x, axis in zip(results, level.in_axes)
    ]


def _prune(used_outputs: list[bool], *liveness_and_eqn: Any) -> tuple[list[bool], JaxprEqn | None]:
    """XLA cannot see into a kernel, so what nobody reads must be dropped before it is built."""
    eqn = liveness_and_eqn[-1]
    batch = eqn.params["batch"]
    if not any(used_outputs) and not eqn.effects:
        return [False] * len(eqn.invars), None
    if not isinstance(batch.program, KernelProgram):
        return [True] * len(eqn.invars), eqn
    program, used = batch.program.pruned(used_outputs)
    if all(used) and all(used_outputs):
        return used, eqn
    levels = (level._replace(in_axes=tuple(pick(used, level.in_axes))) for level in batch.levels)
    return used, eqn.replace(
        invars=pick(used, eqn.invars),
        outvars=pick(used_outputs, eqn.outvars),
        params={"batch": _Batch(program, tuple(levels))},
    )


lane_map_p = Primitive("lane_map")
lane_map_p.multiple_results = True
lane_map_p.def_impl(functools.partial(run_eagerly, lane_map_p))
lane_map_p.def_effectful_abstract_eval(_abstract_eval)
ad.primitive_jvps[lane_map_p] = _jvp
ad.primitive_transposes[lane_map_p] = _transpose
batching.fancy_primitive_batchers[lane_map_p] = _batch
partial_eval.dce_rules[lane_map_p] = _prune
declare(
    lane_map_p,
    Traits(
        label="ode.solve or nested",
        inner_jaxprs=_inner_jaxprs,
        identity=_identity,
        axis_rule=_axis_rule,
        lane_identity=_lane_identity,
        reference=lambda *args, batch: batch(*args),
    ),
)
for _platform in "cpu", "cuda", None:
    _lowering = functools.partial(_lower, platform=_platform or "another")
    mlir.register_lowering(lane_map_p, _lowering, platform=_platform)
