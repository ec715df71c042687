"""A solve as a program whose derivative is the solve of a larger system.

That system holds the whole Jacobian, so steps never depend on a tangent, the tangents come from a
product that JAX can transpose, and a second derivative only applies the same rule again.
"""

import abc
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from branchax._lanes.kernel_choice import KernelRequest
from branchax._lanes.kernel_cost import Verdict
from branchax._lanes.lane_map import call_per_lane
from branchax._lanes.live_loop import while_live
from branchax._tracing import jacobians
from branchax._tracing.compat import AnyJaxpr
from branchax._tracing.jaxprs import holds_tracers
from branchax._tracing.masks import pick
from branchax._tracing.sharding import with_axes
from branchax.ode._integrator import Integrator, Options, SolverState
from branchax.ode._method import pack, unpack
from branchax.ode._plan import weigh_kernel, with_full_precision
from branchax.ode._problem import Blocks, Inputs, Problem
from branchax.ode._records import Stats, Status
from branchax.ode._sensitivities import System, WithSensitivities
from branchax.ode._tolerance import Limits

NUM_SETTINGS = 1 + len(Limits._fields)  # The arguments are `ts`, the limits, and the inputs.
_ADJOINT = "pass sensitivity='adjoint'"


class Counts(NamedTuple):
    """The results that have no derivative."""

    reached: Any  # How many of the times.
    events: Any  # `[max_events]`: which fired, then -1. None if there are no events.
    status: Any
    stats: Stats


class Results(NamedTuple):
    ys: list[Blocks]  # The blocks at `ts`, then their first derivatives in time, and so on.
    firings: Blocks  # A row for each event that fired: its time, then the state.
    counts: Counts


@dataclass(frozen=True, kw_only=True)
class SolverProgram(abc.ABC):
    """What a solve and the two passes of its adjoint share, as programs of `lane_map`."""

    request: KernelRequest
    platform: str = "cpu"
    takes_split_lanes: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def problem(self) -> Problem: ...

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """How many numbers it integrates."""

    @abc.abstractmethod
    def run_as_written(self, *args: Array) -> list[Array]: ...

    @property
    def jaxprs(self) -> list[AnyJaxpr]:
        return self.problem.jaxprs

    def on(self, platform: str) -> Self:
        return replace(self, platform=platform)

    def verdict(self, grid: tuple[int, ...], platform: str) -> Verdict:
        return weigh_kernel(self.problem, self.size, grid, platform)

    def run(self, *args: Array) -> list[Array]:
        if self.platform == "cpu":
            return self.run_as_written(*args)
        return with_full_precision(self.run_as_written, *args)


@dataclass(frozen=True)
class Solve(SolverProgram):
    system: System
    options: Options
    max_jacobian_size: int
    blocks: tuple[ShapedArray, ...]  # Each with a leading axis for the times.
    num_orders: int = 1

    def __call__(self, *args: Array) -> Results:
        return self.unflatten(call_per_lane(self, *args))

    @property
    def shapes(self) -> Results:
        count, rows = ShapedArray((), jnp.int32), self.options.max_events
        firings = [ShapedArray((rows, 1 + x.shape[1], *x.shape[2:]), x.dtype) for x in self.blocks]
        events = ShapedArray((rows,), jnp.int32)
        if not self.system.problem.events:
            firings, events = [], None  # type: ignore[assignment]
        counts = Counts(count, events, count, Stats(count, count))  # type: ignore[arg-type]
        return Results([list(self.blocks)] * self.num_orders, firings, counts)  # type: ignore[arg-type]

    @property
    def out_avals(self) -> list[ShapedArray]:
        return jax.tree.leaves(self.shapes)

    @property
    def problem(self) -> Problem:
        return self.system.problem

    @property
    def size(self) -> int:
        return sum(math.prod(block.shape[1:]) for block in self.blocks)

    def unflatten(self, leaves: Sequence[Array]) -> Results:
        return jax.tree.unflatten(jax.tree.structure(self.shapes), leaves)

    def integrator(self, *args: Array) -> Integrator:
        (ts, *limits), inputs = args[:NUM_SETTINGS], args[NUM_SETTINGS:]
        options = replace(self.options, keeps_phases=self.num_orders > 1)
        return Integrator(self.system, options, ts, Limits(*limits), inputs)

    def run_as_written(self, *args: Array) -> list[Array]:
        integrator = self.integrator(*args)
        carry = while_live(
            integrator.is_live, lambda carry: integrator.advance(carry)[0], integrator.start()
        )
        return jax.tree.leaves(self.results(integrator, carry))

    def results(self, integrator: Integrator, carry: SolverState) -> Results:
        """Leaves out any blocks that the integrator has and this solve has not."""
        (packed, phases, reached), status = integrator.finish(carry)
        ys = [unpack(packed, integrator.shapes)[: len(self.blocks)]]
        if self.num_orders > 1:
            at_output = functools.partial(self._time_derivatives, integrator.inputs)
            ys += jax.vmap(at_output)(integrator.times.ts, ys[0], phases)
            ys, reached, status = _truncate_at_nan(ys, reached, status)
        if carry.firings is None:
            return Results(ys, [], Counts(reached, None, status, carry.stats))
        is_used = jnp.arange(self.options.max_events) < carry.firings.filled
        notes = jnp.where(is_used[:, None], carry.firings.notes[:-1], 0)
        counts = Counts(
            reached, jnp.where(is_used, carry.firings.events[:-1], -1), status, carry.stats
        )
        return Results(ys, unpack(notes, integrator.note_shapes)[: len(self.blocks)], counts)

    def jvp(self, primals: list[Array], tangents: list[Any]) -> tuple[list[Array], list[Any]]:
        dts, dinputs = tangents[0], tangents[NUM_SETTINGS:]
        perturbed = tuple(t is not None and t.size > 0 for t in dinputs)
        larger = replace(self, num_orders=self.num_orders + (dts is not None))
        if any(perturbed):
            larger = larger._with_sensitivities(primals, perturbed)
            direction = jacobians.coordinates(pick(perturbed, dinputs))
        (ys, firings, counts), size = larger(*primals), len(self.blocks)

        def tangents_of(blocks: Blocks, slopes: Blocks | None = None) -> list[Any]:
            moved: list[Any] = [None] * len(blocks[:size])
            if any(perturbed):
                moved = [jacobians.contract(jacobian, direction) for jacobian in blocks[size:]]
            if slopes is None:
                return moved
            later = [(x.T * jacobians.along_last(dts, x.T)).T for x in slopes[:size]]
            return [y if x is None else x + y for x, y in zip(moved, later)]

        orders = range(self.num_orders)
        values = Results([ys[order][:size] for order in orders], firings[:size], counts)
        moved = [tangents_of(ys[order], None if dts is None else ys[order + 1]) for order in orders]
        still = [None] * len(jax.tree.leaves(counts))
        return jax.tree.leaves(values), [*itertools.chain(*moved), *tangents_of(firings), *still]

    def _with_sensitivities(self, args: list[Array], perturbed: tuple[bool, ...]) -> "Solve":
        inputs = [with_axes(jax.typeof(x), frozenset()) for x in args[NUM_SETTINGS:]]
        perturbed_inputs = pick(perturbed, inputs)
        outputs = [*self.blocks, *self.shapes.firings]
        jacobians.check_size(
            "This solve", perturbed_inputs, outputs, self.max_jacobian_size, _ADJOINT
        )
        system = WithSensitivities(_differentiable(self.system), perturbed)
        with jacobians.forward_mode_only(f"A solve {jacobians.ALWAYS_FORWARD}", _ADJOINT):
            traced = jax.make_jaxpr(functools.partial(_trace_user_functions, system))(inputs)
        if holds_tracers(traced):
            raise TypeError(
                "A jax.custom_jvp rule in this solve closes over a traced value, which will be "
                "gone when the solve is compiled. Make that value an argument of its function."
            )
        width = jacobians.count_columns(perturbed_inputs)
        widened = [ShapedArray((*block.shape, width), block.dtype) for block in self.blocks]
        return replace(self, system=system, blocks=(*self.blocks, *widened))

    def _time_derivatives(self, inputs: Inputs, t: Array, y: Blocks, phase: Any) -> list[Blocks]:
        def derivative(order: int, t: Array, y: Blocks) -> Blocks:
            rate = self.system.rate(inputs, t, y, phase)
            if order == 1:
                return rate
            return jax.jvp(
                functools.partial(derivative, order - 1), (t, y), (jnp.ones_like(t), rate)
            )[1]

        return [derivative(order, t, y) for order in range(1, self.num_orders)]


def _differentiable(system: System) -> System:
    """Makes each kink of `f` a switch, if needed: there the slope of the sensitivities jumps."""
    if isinstance(system, WithSensitivities) and isinstance(system.inner, Problem):
        return replace(system, inner=replace(system.inner, holds_kinks=True))
    return system


def _trace_user_functions(system: WithSensitivities, inputs: Inputs) -> Any:
    """Differentiates the user's functions once, so that their errors come before compiling."""

    def call_all(*inputs: Array) -> list[list[Array]]:
        problem, none = system.problem, jnp.int32(-1)
        (t0, _), (y0,) = problem.times(inputs), problem.y0(inputs)
        # Past the start the state depends on every input, whatever it does here.
        y = y0 + sum(x.real.sum().astype(y0.dtype) for x in pick(system.perturbed, inputs))
        jumped = [jump(inputs, t0, y) for jump in problem.jumps]
        return [problem.dynamics(inputs, none, t0, y), problem.dose(inputs, none, y), *jumped]

    fun, inner = call_all, system
    while isinstance(inner, WithSensitivities):
        fun, inner = _with_jacobian(fun, inner.perturbed), inner.inner  # type: ignore[assignment]
    return fun(*inputs)


def _with_jacobian(fun: Any, perturbed: tuple[bool, ...]) -> Any:
    def moved(*inputs: Array) -> Any:
        seeds = jacobians.identity(inputs, perturbed)
        return jacobians.push(lambda *xs: jax.tree.leaves(fun(*xs)), inputs, seeds)

    return moved


def _truncate_at_nan(ys: list[Blocks], reached: Array, status: Array) -> tuple[Any, Array, Array]:
    """Fails from the first time with a NaN, which would give NaN even with a zero cotangent."""
    blocks, structure = jax.tree.flatten(ys)
    index = jnp.arange(len(blocks[0]), dtype=reached.dtype)
    is_finite = jax.vmap(lambda row: jnp.isfinite(pack(row)).all())(blocks)
    kept = jnp.min(index, where=~is_finite, initial=reached)
    blocks = [jax.vmap(lambda i, x: jnp.where(i < kept, x, 0))(index, x) for x in blocks]
    status = jnp.where(kept < reached, jnp.int32(Status.NON_FINITE), status)
    return jax.tree.unflatten(structure, blocks), kept, status
