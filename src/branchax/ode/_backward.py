"""The discrete adjoint: reverse mode through the steps on a tape, whose times are held fixed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from branchax._lanes.live_loop import while_live
from branchax._lanes.loops import largest
from branchax._tracing.jacobians import moving_outputs
from branchax._tracing.masks import fill, pick
from branchax.ode._integrator import Integrator, Point, choose, row
from branchax.ode._method import State, Trial
from branchax.ode._system import leaving, sides
from branchax.ode._tape import Tape, load_lap

Arrays = list[Array]


class _Cotangents(NamedTuple):
    y: State
    invariants: Arrays
    inputs: Arrays
    breaks: Array


class _Sweep(NamedTuple):
    moves_left: Array
    outputs_left: Array
    lap: Point
    to: _Cotangents


class Backward:
    """Pulls the cotangent of a solve's `ys` back to the inputs that are `perturbed`."""

    def __init__(
        self, integrator: Integrator, perturbed: Sequence[bool], tape: Tape, to_ys: Array
    ) -> None:
        self._solver, self._tape, self._to_ys = integrator, tape, to_ys
        # Later steps serve no output that the loss reads, and may be on their way to a failure.
        is_read = (to_ys != 0).any(axis=1)
        self._last_read = jnp.max(integrator.ts[:-1], where=is_read, initial=-jnp.inf)
        self._perturbed, self._moving = perturbed, pick(perturbed, integrator.inputs)
        self._moves = moving_outputs(
            self._in_moving(lambda x: integrator.prepare(*x)), self._moving
        )

    def __call__(self, reached: Array) -> Arrays:
        solver, tape, index = self._solver, self._tape, jnp.arange(len(self._to_ys))
        last = jnp.where(tape.num_moves > 0, row(tape.times, tape.num_moves - 1), solver.t0)
        interpolated = jnp.sum((solver.ts[:-1] < last) & (index < reached), dtype=jnp.int32)
        to_y = self._to_ys.sum(0, where=((index >= interpolated) & (index < reached))[:, None])
        others = pick(self._moves, solver.invariants), self._moving, solver.breaks
        to = _Cotangents(to_y, *jax.tree.map(jnp.zeros_like, others))
        start = _Sweep(tape.num_moves, interpolated, tape.lap, to)
        to = while_live(lambda sweep: sweep.moves_left > 0, self._turn, start).to
        # Zero, or NaN if the loss reads an output that the solve did not reach.
        unreached = self._to_ys.sum(where=(index >= reached)[:, None])
        is_read = (self._to_ys != 0).any()
        return [
            jnp.where(is_read, x + unreached.astype(x.dtype), 0) for x in self._through_start(to)
        ]

    def _in_moving(self, fun: Callable[[Arrays], Any]) -> Callable[..., Any]:
        return lambda *moving: fun(fill(self._perturbed, moving, self._solver.inputs))

    def _turn(self, sweep: _Sweep) -> _Sweep:
        solver, tape = self._solver, self._tape._replace(lap=sweep.lap)
        is_live, move = sweep.moves_left > 0, jnp.maximum(sweep.moves_left - 1, 0)
        is_new_lap = (sweep.moves_left % tape.lap_length == 0) & (sweep.moves_left < tape.num_moves)
        tape = tape._replace(lap=load_lap(solver, tape, move, is_live & is_new_lap))
        point, t_next, to = tape.point(move), row(tape.times, move), sweep.to
        is_step = is_live & (t_next > point.t)

        def step(y: State, moving: Arrays) -> Trial:
            f = solver.field(point.next_break, fill(self._moves, moving, solver.invariants))
            trial = solver.attempt(f, point._replace(y=y), f(point.t, y), t_next)
            return trial._replace(slope=None, error=None)  # type: ignore[arg-type]

        trial, pull = jax.vjp(step, point.y, pick(self._moves, solver.invariants))
        if len(solver.breaks):
            arrival = choose(is_step, Point(t_next, trial.y, point.next_break), point)
            crosses = is_live & solver.is_at_break(arrival) & (to.y != 0).any()
            to = lax.cond(crosses, self._through_break, lambda _, same: same, arrival, to)
        to_trial = jax.tree.map(jnp.zeros_like, trial)._replace(y=to.y)
        outputs_left, (to_y, to_trial) = self._through_outputs(
            sweep.outputs_left, point, trial, t_next, is_step, to_trial
        )
        more_to_y, to_invariants = pull(to_trial)
        stepped = to._replace(y=to_y + more_to_y, invariants=_add(to.invariants, to_invariants))
        is_read = is_step & (point.t <= self._last_read)
        return _Sweep(move, outputs_left, tape.lap, choose(is_read, stepped, to))

    def _through_outputs(
        self,
        left: Array,
        point: Point,
        trial: Trial,
        t_next: Array,
        is_step: Array,
        to_trial: Trial,
    ) -> Any:
        def is_due(left: Array) -> Array:
            return is_step & (left > 0) & (row(self._solver.ts, left - 1) >= point.t)

        def read(state: tuple[Array, Any]) -> tuple[Array, Any]:
            left, to = state

            def output(y: State, trial: Trial) -> State:
                return self._solver.output(point._replace(y=y), trial, t_next, left - 1)

            more = jax.vjp(output, point.y, trial)[1](row(self._to_ys, left - 1))
            return choose(is_due(left), (left - 1, _add(to, more)), state)

        start = left, (jnp.zeros_like(point.y), to_trial)
        return lax.while_loop(lambda s: largest(is_due(s[0]).astype(jnp.int32)) > 0, read, start)

    def _through_break(self, point: Point, to: _Cotangents) -> _Cotangents:
        solver, k = self._solver, point.next_break

        def jump(y: State, moving: Arrays) -> State:
            return solver.jump(point._replace(y=y), fill(self._perturbed, moving, solver.inputs)).y

        y_after, pull = jax.vjp(jump, point.y, self._moving)
        to_y, to_inputs = pull(to.y)
        before, after = sides((solver.t0, solver.breaks), k)
        to_time = self._along(before, point.y, to_y) - self._along(after, y_after, to.y)
        return _Cotangents(
            to_y, to.invariants, _add(to.inputs, to_inputs), to.breaks.at[k].set(to_time)
        )

    def _through_start(self, to: _Cotangents) -> Arrays:
        solver = self._solver

        def pull(fun: Callable[[Arrays], Arrays], cotangents: Arrays) -> Arrays:
            return list(jax.vjp(self._in_moving(fun), *self._moving)[1](cotangents))

        to_t0 = -self._along(leaving(solver.breaks, solver.t0), solver.origin.y, to.y)
        direct = _add(
            pull(solver.system.initial, [to.y]), pull(solver.system.times, [to_t0, to.breaks])
        )
        # An output at the start does not depend on f, whose work may be NaN.
        by_f = pull(lambda x: pick(self._moves, solver.prepare(*x)), to.invariants)
        direct = choose(self._last_read > solver.t0, _add(direct, by_f), direct)
        return _add(to.inputs, direct)

    def _along(self, t: Array, y: State, to_y: State) -> Array:
        """The cotangent of a time for which the state follows its slope."""
        (slope,) = self._solver.slope(self._solver.invariants, t, [y])
        return jnp.sum(slope * to_y).astype(t.dtype)


def _add(tree: Any, other: Any) -> Any:
    return jax.tree.map(jnp.add, tree, other)
