"""The adaptive loop. A turn tries one step, and crosses a break if it has arrived at one.

A turn changes nothing that matters in a lane that has finished, so a batch needs no masks.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from branchax._lanes.loops import largest
from branchax._tracing.invariants import split_invariants
from branchax.ode._control import Limits, Pace, first_pace, next_pace, smallest_step
from branchax.ode._method import Field, Method, State, Trial, interpolate, pack, unpack
from branchax.ode._records import Stats, Status
from branchax.ode._system import Blocks, Inputs, System, nudge

T = TypeVar("T")


class Point(NamedTuple):
    t: Float[Array, ""]
    y: State
    next_break: Int[Array, ""]


class Outputs(NamedTuple):
    ys: Float[Array, "T+1 size"]  # Rows from `filled` on are scratch.
    filled: Int[Array, ""]


class Walk(NamedTuple):
    point: Point
    slope: State
    pace: Pace
    outputs: Outputs
    status: Int[Array, ""]
    stats: Stats


def row(table: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)


def with_row(table: Array, index: Array, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(table, value, index, 0, allow_negative_indices=False)


def choose(condition: Array, on_true: T, on_false: T) -> T:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), on_true, on_false)


class Integrator:
    """One problem, with its inputs."""

    def __init__(
        self,
        system: System,
        method: Method,
        max_steps: int,
        ts: Array,
        limits: Limits,
        inputs: Inputs,
    ) -> None:
        self.system, self.method, self.max_steps, self.inputs = system, method, max_steps, inputs
        self.t0, self.breaks = system.times(inputs)
        self.ts, self.end = jnp.append(ts, jnp.inf), ts[-1]
        # The next break's index is that of the bound before it.
        self.bounds = jnp.concatenate([self.t0[None], self.breaks, self.ts[-1:]])
        y0 = system.initial(inputs)
        self.shapes = [block.shape for block in y0]
        self.origin = Point(self.t0, pack(y0), jnp.sum(self.breaks < self.t0, dtype=jnp.int32))
        self.is_valid = limits.are_valid() & _are_in_order(self.t0, ts, self.breaks)
        self.limits = limits._replace(atol=pack(system.tolerances(inputs, limits.atol)))
        self.prepare, self.slope = split_invariants(system.slope, inputs, self.t0, y0)
        self.invariants = self.prepare(*inputs)

    def field(self, next_break: Array, invariants: Sequence[Array] | None = None) -> Field:
        """The right-hand side, which is never read on the far side of a break."""
        low, high = self._stretch(next_break)
        after_break = (next_break > 0) & (low == row(self.bounds, next_break))
        before_break = (next_break < len(self.breaks)) & (high == row(self.bounds, next_break + 1))
        low = jnp.where(after_break, low + nudge(low), low)
        high = jnp.where(before_break, high - nudge(high), high)
        values = self.invariants if invariants is None else invariants

        def on_blocks(t: Array, y: Blocks) -> Blocks:
            return self.slope(values, t + lax.stop_gradient(jnp.clip(t, low, high) - t), y)

        return Field(on_blocks, self.shapes)

    def start(self) -> Walk:
        point, zero = self.origin, jnp.int32(0)
        outputs = Outputs(jnp.zeros((len(self.ts), *point.y.shape), point.y.dtype), zero)
        status = jnp.where(self.is_valid, Status.OK, Status.BAD_INPUT).astype(jnp.int32)
        return Walk(point, *self._set_out(point), outputs, status, Stats(zero, zero))

    def is_live(self, walk: Walk) -> Array:
        may_step = (walk.point.t < self.end) & (sum(walk.stats) < self.max_steps)
        return (walk.status == Status.OK) & (may_step | self.is_at_break(walk.point))

    def is_at_break(self, point: Point) -> Array:
        return point.t == row(self.bounds, point.next_break + 1)

    def turn(self, walk: Walk) -> Walk:
        stepped = self._step(walk)
        if not len(self.breaks):
            return stepped
        crosses = (stepped.status == Status.OK) & self.is_at_break(stepped.point)
        state = stepped.point, stepped.slope, stepped.pace
        point, slope, pace = lax.cond(crosses, self._cross, lambda *same: same, *state)
        return stepped._replace(point=point, slope=slope, pace=pace)

    def finish(self, walk: Walk) -> tuple[Array, Array, Array]:
        """Returns the outputs, which are zero where not reached, how many were, and the status."""
        (t, y, _), (ys, filled), ts = walk.point, walk.outputs, self.ts[:-1]
        is_finite, index = jnp.isfinite(y).all(), jnp.arange(len(ts))
        reached = filled + jnp.sum((ts == t) & is_finite & self.is_valid, dtype=jnp.int32)
        last = jnp.where((index < reached)[:, None], y, 0)
        ending = jnp.where(t < self.end, Status.MAX_STEPS, Status.OK)
        ending = jnp.where(is_finite, ending, Status.NON_FINITE)
        status = jnp.where(walk.status == Status.OK, ending, walk.status).astype(jnp.int32)
        return jnp.where((index < filled)[:, None], ys[:-1], last), reached, status

    def attempt(self, f: Field, point: Point, slope: State, t_next: Array) -> Trial:
        def norm(error: State, new: State) -> Array:
            return self.limits.norm(error, jnp.maximum(abs(point.y), abs(new)))

        return self.method.attempt(f, point.t, t_next - point.t, point.y, slope, norm)

    def output(self, point: Point, trial: Trial, t_next: Array, index: Array) -> State:
        h = t_next - point.t
        fraction = (row(self.ts, index) - point.t) / h
        return interpolate(self.method.bends, point.y, h, trial, fraction)

    def jump(self, point: Point, inputs: Inputs | None = None) -> Point:
        y = self.system.jump(inputs or self.inputs, point.next_break, unpack(point.y, self.shapes))
        return Point(point.t, pack(y), point.next_break + 1)

    def _stretch(self, next_break: Array) -> tuple[Array, Array]:
        if not len(self.breaks):
            return self.t0, self.end
        low, high = row(self.bounds, next_break), row(self.bounds, next_break + 1)
        return jnp.maximum(low, self.t0), jnp.minimum(high, self.end)

    def _set_out(self, point: Point) -> tuple[State, Pace]:
        f, (_, stop) = self.field(point.next_break), self._stretch(point.next_break)
        slope, order = f(point.t, point.y), self.method.error_order
        return slope, first_pace(f, self.limits, order, point.t, stop - point.t, point.y, slope)

    def _cross(self, point: Point, *_: object) -> tuple[Point, State, Pace]:
        after = self.jump(point)
        return after, *self._set_out(after)

    def _step(self, walk: Walk) -> Walk:
        point, (_, stop) = walk.point, self._stretch(walk.point.next_break)
        is_live, floor = self.is_live(walk) & (point.t < stop), smallest_step(point.t)
        step = jnp.fmax(jnp.minimum(walk.pace.step, self.limits.max_step_size), floor)
        t_next = jnp.where(point.t + 1.01 * step >= stop, stop, point.t + step)
        trial = self.attempt(self.field(point.next_break), point, walk.slope, t_next)
        error = trial.error
        accepted, rejected = is_live & (error <= 1), is_live & ~(error <= 1)
        failure = jnp.where(jnp.isnan(error), Status.NON_FINITE, Status.STEP_TOO_SMALL)
        return Walk(
            choose(accepted, Point(t_next, trial.y, point.next_break), point),
            jnp.where(accepted, trial.slope, walk.slope),
            next_pace(walk.pace, t_next - point.t, error, self.method.error_order),
            self._write_outputs(walk.outputs, point, trial, t_next, accepted),
            jnp.where(rejected & (step <= floor), failure, walk.status).astype(jnp.int32),
            Stats(walk.stats.accepted_steps + accepted, walk.stats.rejected_steps + rejected),
        )

    def _write_outputs(
        self, outputs: Outputs, point: Point, trial: Trial, t_next: Array, accepted: Array
    ) -> Outputs:
        """Leaves an output at the step's very end to the next step, which is after any dose."""

        def is_due(outputs: Outputs) -> Array:
            return (accepted & (row(self.ts, outputs.filled) < t_next)).astype(jnp.int32)

        def write(outputs: Outputs) -> Outputs:
            y = self.output(point, trial, t_next, outputs.filled)
            ys = with_row(outputs.ys, outputs.filled, y)
            return Outputs(ys, outputs.filled + is_due(outputs))

        return lax.while_loop(lambda outputs: largest(is_due(outputs)) > 0, write, outputs)


def _are_in_order(t0: Array, ts: Array, breaks: Array) -> Array:
    times = jnp.append(t0, ts)
    return jnp.isfinite(times).all() & (times[1:] >= times[:-1]).all() & ~jnp.isnan(breaks).any()
