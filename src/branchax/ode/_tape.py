"""The record of a solve that its backward pass reads.

A move is a turn that changed the point. The tape holds the time after every move, the point at the
start of each lap of about `sqrt(max_steps)` moves, and every point of the last lap. So an earlier
lap is replayed once, and a solve that is shorter than a lap is not replayed at all.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from branchax._lanes.live_loop import while_live
from branchax._lanes.loops import largest
from branchax.ode._integrator import Integrator, Point, Walk, choose, row, with_row


class Tape(NamedTuple):
    """The last row of each table is scratch, for the writes of an idle turn."""

    times: Float[Array, "moves+1"]
    lap_starts: Point
    lap: Point
    num_moves: Int[Array, ""]

    @property
    def lap_length(self) -> int:
        return len(self.lap.t) - 1

    def point(self, move: Array) -> Point:
        """Returns the point before a move of the lap that is loaded."""
        return _point_at(self.lap, move % self.lap_length)


def record(integrator: Integrator) -> tuple[Walk, Tape]:
    def turn(state: tuple[Walk, Tape]) -> tuple[Walk, Tape]:
        walk = integrator.turn(state[0])
        return walk, _with_move(state[1], state[0].point, walk.point)

    start = integrator.start(), blank_tape(integrator)
    return while_live(lambda state: integrator.is_live(state[0]), turn, start)


def load_lap(integrator: Integrator, tape: Tape, move: Array, is_needed: Array) -> Point:
    """Returns the points of the lap that holds `move` if that `is_needed`, else the tape's own."""
    length = tape.lap_length

    def replay(place: Array, state: tuple[Point, Point]) -> tuple[Point, Point]:
        lap, point = state
        lap = _with_point(lap, jnp.where(is_needed, place, length), point)
        t_next = row(tape.times, move // length * length + place)
        return lap, choose(is_needed, _moved(integrator, point, t_next), point)

    start = _point_at(tape.lap_starts, move // length)
    return lax.fori_loop(0, largest(is_needed * jnp.int32(length)), replay, (tape.lap, start))[0]


def _moved(integrator: Integrator, point: Point, t_next: Array) -> Point:
    f = integrator.field(point.next_break)
    y = integrator.attempt(f, point, f(point.t, point.y), t_next).y
    point = choose(t_next > point.t, Point(t_next, y, point.next_break), point)
    if not len(integrator.breaks):
        return point
    return lax.cond(integrator.is_at_break(point), integrator.jump, lambda same: same, point)


def blank_tape(integrator: Integrator) -> Tape:
    point, max_moves = integrator.origin, integrator.max_steps + len(integrator.breaks)
    length = math.isqrt(max_moves) + 1
    table = jax.tree.map(lambda x: jnp.zeros((length + 1, *x.shape), x.dtype), point)
    return Tape(jnp.zeros(max_moves + 1, point.t.dtype), table, table, jnp.int32(0))


def _with_move(tape: Tape, before: Point, after: Point) -> Tape:
    moved = (after.t > before.t) | (after.next_break > before.next_break)
    lap, place = jnp.divmod(tape.num_moves, tape.lap_length)
    return Tape(
        with_row(tape.times, tape.num_moves, after.t),
        _with_point(tape.lap_starts, jnp.where(moved & (place == 0), lap, tape.lap_length), before),
        _with_point(tape.lap, jnp.where(moved, place, tape.lap_length), before),
        tape.num_moves + moved,
    )


def _point_at(points: Point, index: Array) -> Point:
    return jax.tree.map(lambda table: row(table, index), points)


def _with_point(points: Point, index: Any, point: Point) -> Point:
    return jax.tree.map(lambda table, x: with_row(table, index, x), points, point)
