"""A solve as a program whose derivative is the solve of a larger system.

That system holds the whole Jacobian, so steps never depend on a tangent, the tangents come from a
product that JAX can transpose, and a second derivative only applies the same rule again.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from branchax import _jacobians
from branchax._compat import AnyJaxpr
from branchax._lanes.branch import pick
from branchax._lanes.live_loop import while_live
from branchax._lanes.per_lane import call_per_lane
from branchax._lanes.varying import with_axes
from branchax.ode.control import Limits
from branchax.ode.integrator import Integrator, Walk
from branchax.ode.method import Method, unpack
from branchax.ode.system import Blocks, System, WithSensitivities, nudge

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
        derivatives = _time_derivatives(integrator, ys, reached, self.num_orders - 1)
        return [*ys, *derivatives, reached, status, *walk.stats]

    def jvp(self, primals: list[Array], tangents: list[Any]) -> tuple[list[Array], list[Any]]:
        dts, dinputs = tangents[0], tangents[NUM_SETTINGS:]
        perturbed = tuple(t is not None and t.size > 0 for t in dinputs)
        larger = replace(self, num_orders=self.num_orders + (dts is not None))
        if any(perturbed):
            larger = larger._with_sensitivities(primals, perturbed)
        flat = call_per_lane(larger, *primals)
        size, stride = len(self.blocks), len(larger.blocks)
        values, moved = [], []
        for place in (order * stride + i for order in range(self.num_orders) for i in range(size)):
            terms = []
            if any(perturbed):
                direction = _jacobians.coordinates(pick(perturbed, dinputs))
                terms.append(_jacobians.contract(flat[place + size], direction))
            if dts is not None:
                terms.append((flat[place + stride].T * dts.astype(flat[0].dtype)).T)
            values.append(flat[place])
            moved.append(sum(terms[1:], terms[0]) if terms else None)
        return [*values, *flat[-_NUM_COUNTS:]], [*moved, *[None] * _NUM_COUNTS]

    def _with_sensitivities(self, args: list[Array], perturbed: tuple[bool, ...]) -> "Solve":
        inputs = [with_axes(jax.typeof(x), frozenset()) for x in args[NUM_SETTINGS:]]
        moving = pick(perturbed, inputs)
        _jacobians.check_size("This solve", moving, self.blocks, self.max_jacobian_size, _ADJOINT)
        system, width = WithSensitivities(self.system, perturbed), _jacobians.count_columns(moving)
        with _jacobians.forward_mode_only("A solve", _ADJOINT):
            jax.eval_shape(lambda x: system.slope(x, system.times(x)[0], system.initial(x)), inputs)
        jacobians = [ShapedArray((*block.shape, width), block.dtype) for block in self.blocks]
        return replace(self, system=system, blocks=(*self.blocks, *jacobians))


def _time_derivatives(integrator: Integrator, ys: Blocks, reached: Array, count: int) -> Blocks:
    """Reads them off the right-hand side, after any break, and gives zero where a solve failed."""

    def slope(t: Array, y: Blocks) -> Blocks:
        return integrator.slope(integrator.invariants, t, y)

    def derivative(order: int, t: Array, y: Blocks) -> Blocks:
        if order == 1:
            return slope(t, y)
        along = jnp.ones_like(t), slope(t, y)
        return jax.jvp(lambda t, y: derivative(order - 1, t, y), (t, y), along)[1]

    def at_output(index: Array, t: Array, y: Blocks) -> Blocks:
        t = jnp.where((t == integrator.bounds).any(), t + nudge(t), t)
        blocks = [x for order in range(1, count + 1) for x in derivative(order, t, y)]
        return [jnp.where(index < reached, x, 0) for x in blocks]

    return jax.vmap(at_output)(jnp.arange(len(ys[0])), integrator.ts[:-1], ys) if count else []
