"""The discrete adjoint: reverse mode through the steps on a tape, whose times are held fixed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from branchax._lanes.live_loop import while_live
from branchax._lanes.stand_ins import any_lane
from branchax._tracing.jacobians import moving_outputs
from branchax._tracing.masks import fill, pick
from branchax.ode._arrays import choose, row
from branchax.ode._integrator import Integrator, Point
from branchax.ode._method import Trial, Vector
from branchax.ode._problem import Crossing, State
from branchax.ode._sensitivities import across, from_start
from branchax.ode._tape import Snapshot, Tape, load_segment, retake, size_of

Arrays = list[Array]


class _Cotangents(NamedTuple):
    y: Vector
    latest: Vector
    invariants: Arrays
    inputs: Arrays


class _Sweep(NamedTuple):
    moves_left: Array
    outputs_left: Array
    firings_left: Array
    segment: Snapshot
    to: _Cotangents


class Backward:
    """Pulls the cotangents of a solve's results back to the inputs that are `perturbed`."""

    def __init__(
        self,
        integrator: Integrator,
        perturbed: Sequence[bool],
        tape: Tape,
        to_ys: Array,
        to_firings: Array | None,
    ) -> None:
        self._solver, self._tape = integrator, tape
        self._to_ys, self._to_firings = to_ys, to_firings
        # Later steps serve no output that the loss reads, and may be on their way to a failure.
        is_read = (to_ys != 0).any(axis=1)
        self._last_read = jnp.max(integrator.times.ts, where=is_read, initial=-jnp.inf)
        self._reads_firings = False if to_firings is None else (to_firings != 0).any()
        self._perturbed, self._moving = perturbed, pick(perturbed, integrator.inputs)
        self._moves = moving_outputs(
            self._in_moving(lambda x: integrator.prepare(*x)), self._moving
        )

    def __call__(self, reached: Array, num_firings: Array) -> Arrays:
        solver, tape, index = self._solver, self._tape, jnp.arange(len(self._to_ys))
        written = jnp.minimum(
            solver.times.count_behind(row(tape.steps, tape.num_moves).end), reached
        )
        to_y = self._to_ys.sum(0, where=((index >= written) & (index < reached))[:, None])
        others = solver.origin.latest, pick(self._moves, solver.invariants), self._moving
        to = _Cotangents(to_y, *jax.tree.map(jnp.zeros_like, others))
        start = _Sweep(tape.num_moves, written, num_firings, tape.segment, to)
        sweep = while_live(lambda sweep: sweep.moves_left > 0, self._undo_move, start)
        at_start = self._to_ys.sum(0, where=(index < sweep.outputs_left)[:, None])
        to_inputs = self._through_start(sweep.to._replace(y=sweep.to.y + at_start))
        # Zero, or NaN if the loss reads a result that the solve did not reach.
        unreached = self._to_ys.sum(where=(index >= reached)[:, None])
        if self._to_firings is not None:
            is_unused = jnp.arange(len(self._to_firings)) >= num_firings
            unreached += self._to_firings.sum(where=is_unused[:, None])
        is_read = (self._to_ys != 0).any() | self._reads_firings
        return [jnp.where(is_read, x + unreached.astype(x.dtype), 0) for x in to_inputs]

    def _in_moving(self, fun: Callable[[Arrays], Any]) -> Callable[..., Any]:
        return lambda *moving: fun(fill(self._perturbed, moving, self._solver.inputs))

    def _undo_move(self, sweep: _Sweep) -> _Sweep:
        solver, tape, left = (
            self._solver,
            self._tape._replace(segment=sweep.segment),
            sweep.moves_left,
        )
        is_live, move = left > 0, jnp.maximum(left - 1, 0)
        is_new_segment = is_live & (left % tape.segment_length == 0) & (left < tape.num_moves)
        tape = tape._replace(segment=load_segment(solver, tape, move, is_new_segment))
        point, (step, crosses, crossing) = tape.read(move, tape.before(move))
        is_step, to = is_live & (point.t.until(step.end) > 0), sweep.to

        def stepped(y: Vector, moving: Arrays) -> tuple[Trial, Vector]:
            f = solver.field(point.phase, step.holds, fill(self._moves, moving, solver.invariants))
            trial, end = retake(solver, f, point._replace(y=y), step)
            return trial._replace(slope=None, error=None), end  # type: ignore[arg-type]

        (trial, end), pull = jax.vjp(stepped, point.y, pick(self._moves, solver.invariants))
        firings_left = sweep.firings_left - (is_live & crossing.fires)
        if self._to_firings is not None:
            to_note = jnp.where(is_live & crossing.fires, row(self._to_firings, firings_left), 0)
            to = to._replace(latest=to.latest + to_note)
        if solver.has_crossings:
            arrival = point._replace(t=step.end, y=jnp.where(is_step, end, point.y))
            matters = is_live & crosses & ((to.y != 0).any() | (to.latest != 0).any())
            to = lax.cond(matters, self._through_crossing, lambda *x: x[-1], arrival, crossing, to)
        outputs_left, (to_y, to_trial) = self._through_outputs(
            sweep.outputs_left, point, trial, size_of(step, point), is_step
        )
        more_to_y, to_invariants = pull((to_trial, to.y))
        pulled = to._replace(y=to_y + more_to_y, invariants=_add(to.invariants, to_invariants))
        is_read = is_step & ((point.t.value <= self._last_read) | (to.y != 0).any())
        return _Sweep(move, outputs_left, firings_left, tape.segment, choose(is_read, pulled, to))

    def _through_outputs(
        self, left: Array, point: Point, trial: Trial, size: Array, is_step: Array
    ) -> Any:
        times = self._solver.times

        def is_due(left: Array) -> Array:
            return is_step & (left > 0) & ~times.is_behind(left - 1, point.t)

        def read(state: tuple[Array, Any]) -> tuple[Array, Any]:
            left, to = state

            def output(y: Vector, trial: Trial) -> Vector:
                return self._solver.output(point._replace(y=y), trial, size, times.at(left - 1))

            more = jax.vjp(output, point.y, trial)[1](row(self._to_ys, left - 1))
            return choose(is_due(left), (left - 1, _add(to, more)), state)

        start = left, jax.tree.map(jnp.zeros_like, (point.y, trial))
        return lax.while_loop(lambda s: any_lane(is_due(s[0])), read, start)

    def _through_crossing(self, point: Point, crossing: Crossing, to: _Cotangents) -> _Cotangents:
        solver, state = self._solver, self._solver.state_of(point)
        crossing = crossing._replace(remainder=point.t.remainder)
        crossed = across(solver.system, solver.inputs, point.t.value, state, crossing)

        def in_moving(moving: Arrays, state: State) -> State:
            return crossed(fill(self._perturbed, moving, solver.inputs), state)

        _, pull = jax.vjp(in_moving, self._moving, state)
        to_inputs, ((to_y,), (to_latest,)) = pull(State([to.y], [to.latest]))
        return _Cotangents(to_y, to_latest, to.invariants, _add(to.inputs, to_inputs))

    def _through_start(self, to: _Cotangents) -> Arrays:
        solver = self._solver

        def pull(fun: Callable[[Any], Any], cotangents: Any) -> Arrays:
            return list(jax.vjp(self._in_moving(fun), *self._moving)[1](cotangents))

        started = from_start(solver.system, solver.inputs, solver.origin.phase)
        direct = _add(to.inputs, pull(started, State([to.y], [to.latest])))
        # An output at the start does not depend on f, whose work may be NaN.
        by_f = pull(lambda x: pick(self._moves, solver.prepare(*x)), to.invariants)
        reads_f = (self._last_read > solver.t0) | self._reads_firings
        return choose(reads_f, _add(direct, by_f), direct)


def _add(tree: Any, other: Any) -> Any:
    return jax.tree.map(jnp.add, tree, other)
