"""A solve as a program whose derivative is the solve of a larger system.

That system holds the whole Jacobian, so steps never depend on a tangent, the tangents come from a
product that JAX can transpose, and a second derivative only applies the same rule again.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from branchax._lanes.lane_map import call_per_lane
from branchax._lanes.live_loop import while_live
from branchax._tracing import jacobians
from branchax._tracing.compat import AnyJaxpr
from branchax._tracing.jaxprs import holds_tracers
from branchax._tracing.masks import pick
from branchax._tracing.sharding import with_axes
from branchax.ode._control import Limits
from branchax.ode._integrator import Integrator, Walk
from branchax.ode._method import Method, pack, unpack
from branchax.ode._records import Status
from branchax.ode._system import Blocks, Inputs, System, WithSensitivities, leaving

NUM_SETTINGS = 1 + len(Limits._fields)  # The arguments are `ts`, the limits, and the inputs.
_NUM_COUNTS = 4  # The outputs end with how many times were reached, the status and the stats.
_ADJOINT = "pass sensitivity='adjoint'"


@dataclass(frozen=True)
class Solve:
    """Gives the blocks at `ts`, then their first derivatives in time, and so on."""

    system: System
    method: Method
    max_steps: int
    max_jacobian_size: int
    blocks: tuple[ShapedArray, ...]  # Each with a leading axis for the times.
    num_orders: int = 1
    takes_split_lanes: ClassVar[bool] = False

    @property
    def out_avals(self) -> list[ShapedArray]:
        return [*self.blocks * self.num_orders, *[ShapedArray((), jnp.int32)] * _NUM_COUNTS]

    @property
    def jaxprs(self) -> list[AnyJaxpr]:
        return self.system.jaxprs

    def integrator(self, *args: Array) -> Integrator:
        (ts, *limits), inputs = args[:NUM_SETTINGS], args[NUM_SETTINGS:]
        return Integrator(self.system, self.method, self.max_steps, ts, Limits(*limits), inputs)

    def run(self, *args: Array) -> list[Array]:
        integrator = self.integrator(*args)
        walk = while_live(integrator.is_live, integrator.turn, integrator.start())
        return self.results(integrator, walk)

    def results(self, integrator: Integrator, walk: Walk) -> list[Array]:
        packed, reached, status = integrator.finish(walk)
        ys = unpack(packed, integrator.shapes)
        if self.num_orders > 1:
            ys += _time_derivatives(integrator, ys, self.num_orders - 1)
            ys, reached, status = _while_finite(ys, reached, status)
        return [*ys, reached, status, *walk.stats]

    def jvp(self, primals: list[Array], tangents: list[Any]) -> tuple[list[Array], list[Any]]:
        dts, dinputs = tangents[0], tangents[NUM_SETTINGS:]
        perturbed = tuple(t is not None and t.size > 0 for t in dinputs)
        larger = replace(self, num_orders=self.num_orders + (dts is not None))
        if any(perturbed):
            larger = larger._with_sensitivities(primals, perturbed)
            direction = jacobians.coordinates(pick(perturbed, dinputs))
        flat = call_per_lane(larger, *primals)
        size, stride = len(self.blocks), len(larger.blocks)
        values, moved = [], []
        for place in (order * stride + i for order in range(self.num_orders) for i in range(size)):
            terms = []
            if any(perturbed):
                terms.append(jacobians.contract(flat[place + size], direction))
            if dts is not None:
                slopes = flat[place + stride].T
                terms.append((slopes * jacobians.along_last(dts, slopes)).T)
            values.append(flat[place])
            moved.append(sum(terms[1:], terms[0]) if terms else None)
        return [*values, *flat[-_NUM_COUNTS:]], [*moved, *[None] * _NUM_COUNTS]

    def _with_sensitivities(self, args: list[Array], perturbed: tuple[bool, ...]) -> "Solve":
        inputs = [with_axes(jax.typeof(x), frozenset()) for x in args[NUM_SETTINGS:]]
        moving = pick(perturbed, inputs)
        jacobians.check_size("This solve", moving, self.blocks, self.max_jacobian_size, _ADJOINT)
        system, width = WithSensitivities(self.system, perturbed), jacobians.count_columns(moving)
        with jacobians.forward_mode_only(f"A solve {jacobians.ALWAYS_FORWARD}", _ADJOINT):
            rehearsal = jax.make_jaxpr(functools.partial(_rehearse, system))(inputs)
        if holds_tracers(rehearsal):
            raise TypeError(
                "A jax.custom_jvp rule in this solve closes over a traced value, which will be "
                "gone when the solve is compiled. Make that value an argument of its function."
            )
        widened = [ShapedArray((*block.shape, width), block.dtype) for block in self.blocks]
        return replace(self, system=system, blocks=(*self.blocks, *widened))


def _rehearse(system: System, inputs: Inputs) -> Blocks:
    """Meets the errors in the user's functions now, instead of when the solve is compiled."""
    (t0, breaks), y = system.times(inputs), system.initial(inputs)
    return system.slope(inputs, t0, system.jump(inputs, jnp.int32(0), y) if len(breaks) else y)


def _time_derivatives(integrator: Integrator, ys: Blocks, count: int) -> Blocks:
    """Reads them off the right-hand side, after any break."""

    def slope(t: Array, y: Blocks) -> Blocks:
        return integrator.slope(integrator.invariants, t, y)

    def derivative(order: int, t: Array, y: Blocks) -> Blocks:
        if order == 1:
            return slope(t, y)
        along = jnp.ones_like(t), slope(t, y)
        return jax.jvp(lambda t, y: derivative(order - 1, t, y), (t, y), along)[1]

    def at_output(t: Array, y: Blocks) -> Blocks:
        t = leaving(integrator.breaks, t)
        return [x for order in range(1, count + 1) for x in derivative(order, t, y)]

    return jax.vmap(at_output)(integrator.ts[:-1], ys)


def _while_finite(blocks: Blocks, reached: Array, status: Array) -> tuple[Blocks, Array, Array]:
    """Fails from the first time with a NaN, which would spoil even a zero cotangent."""
    index = jnp.arange(len(blocks[0]), dtype=reached.dtype)
    is_finite = jax.vmap(lambda row: jnp.isfinite(pack(row)).all())(blocks)
    kept = jnp.min(index, where=~is_finite, initial=reached)
    blocks = [jax.vmap(lambda i, x: jnp.where(i < kept, x, 0))(index, x) for x in blocks]
    return blocks, kept, jnp.where(kept < reached, jnp.int32(Status.NON_FINITE), status)
