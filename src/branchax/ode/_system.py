"""An initial value problem with jumps, and the same problem coupled with its sensitivities.

Time here always runs forward. A state is a list of blocks `[n, ...]`: the flat state itself, then
its Jacobians. Each block's slope depends only on itself and on earlier blocks. Every function takes
the same `inputs`, the arrays that the problem was built from.

The jumps in the sensitivities are those of Galán, Feehery and Barton (1999), "Parametric
sensitivity functions for hybrid discrete/continuous systems".
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from branchax._tracing import jacobians
from branchax._tracing.closures import Closure
from branchax._tracing.compat import AnyJaxpr
from branchax._tracing.masks import pick

Blocks = list[Array]
Inputs = Sequence[Array]


def nudge(t: Array) -> Array:
    """How far from `t` a function that jumps there is read, to get one side of it."""
    return lax.stop_gradient(2 * jnp.finfo(t.dtype).eps * jnp.abs(t) + 1e-30)


def leaving(breaks: Array, t: Array) -> Array:
    """Returns the time at which to read the slope that leads away from `t`."""
    return jnp.where((t == breaks).any(), t + nudge(t), t)


def sides(times: Sequence[Array], k: Array) -> tuple[Array, Array]:
    """Returns times just before and after break `k`. Of breaks at one time, the first crosses."""
    t0, breaks = times
    t = breaks[k]
    is_first = (t > t0) & ((k == 0) | (t > breaks[k - 1]))
    return jnp.where(is_first, t - nudge(t), t + nudge(t)), t + nudge(t)


@dataclass(frozen=True)
class Problem:
    traced_times: Closure
    traced_initial: Closure
    traced_slope: Closure
    traced_jump: Closure

    @property
    def jaxprs(self) -> list[AnyJaxpr]:
        return [self.traced_slope.jaxpr, self.traced_jump.jaxpr]

    def times(self, inputs: Inputs) -> list[Array]:
        """Returns the start, and the sorted times of the breaks: doses and discontinuities."""
        return self.traced_times(inputs)

    def initial(self, inputs: Inputs) -> Blocks:
        return self.traced_initial(inputs)

    def slope(self, inputs: Inputs, t: Array, y: Blocks) -> Blocks:
        return self.traced_slope(inputs, t, *y)

    def jump(self, inputs: Inputs, k: Array, y: Blocks) -> Blocks:
        """Returns the state after break `k`."""
        return self.traced_jump(inputs, k, *y)

    def tolerances(self, inputs: Inputs, atol: Array) -> Blocks:
        return [atol]


@dataclass(frozen=True)
class WithSensitivities:
    """Appends to the blocks their Jacobians in the inputs that are `perturbed`."""

    inner: "System"
    perturbed: tuple[bool, ...]

    @property
    def jaxprs(self) -> list[AnyJaxpr]:
        return self.inner.jaxprs

    def times(self, inputs: Inputs) -> list[Array]:
        return self.inner.times(inputs)

    def initial(self, inputs: Inputs) -> Blocks:
        (t0, breaks), (moved, _) = self._time_jacobians(inputs)
        y, dy = self._push(lambda inputs, _: self.inner.initial(inputs), inputs, [], [])
        earlier = None if moved is None else -moved
        return y + self._shifted(dy, inputs, leaving(breaks, t0), y, earlier)

    def slope(self, inputs: Inputs, t: Array, state: Blocks) -> Blocks:
        slope, dslope = self._push(lambda x, y: self.inner.slope(x, t, y), inputs, *_halves(state))
        return slope + dslope

    def jump(self, inputs: Inputs, k: Array, state: Blocks) -> Blocks:
        """A later break leaves the state longer on the slope before it, and shorter on the next."""
        (y, dy), (times, (_, moved)) = _halves(state), self._time_jacobians(inputs)
        before, after = sides(times, k)
        dy = self._shifted(dy, inputs, before, y, None if moved is None else moved[k])
        y, dy = self._push(lambda inputs, y: self.inner.jump(inputs, k, y), inputs, y, dy)
        return y + self._shifted(dy, inputs, after, y, None if moved is None else -moved[k])

    def tolerances(self, inputs: Inputs, atol: Array) -> Blocks:
        """A large input has small derivatives, so their tolerance is divided by its size."""
        inner = self.inner.tolerances(inputs, atol)
        sizes = jnp.fmax(jnp.abs(jacobians.coordinates(pick(self.perturbed, inputs))), 1)
        columns = [block[..., None] for block in inner]
        scaled = [column / jacobians.along_last(sizes, column) for column in columns]
        return inner + [jnp.maximum(block, jnp.finfo(atol.dtype).tiny) for block in scaled]

    def _time_jacobians(self, inputs: Inputs) -> tuple[list[Array], list[Any]]:
        identity = jacobians.identity(inputs, self.perturbed)
        return jacobians.push(lambda *inputs: self.times(inputs), inputs, identity)

    def _push(
        self, fun: Callable[[Inputs, Blocks], Blocks], inputs: Inputs, y: Blocks, dy: Blocks
    ) -> tuple[Blocks, Blocks]:
        columns = [*jacobians.identity(inputs, self.perturbed), *dy]
        count, width = len(inputs), jacobians.count_columns(pick(self.perturbed, inputs))
        y, dy = jacobians.push(
            lambda *xs: fun(xs[:count], list(xs[count:])), [*inputs, *y], columns
        )
        return y, [
            jnp.zeros((*x.shape, width), x.dtype) if dx is None else dx for x, dx in zip(y, dy)
        ]

    def _shifted(self, dy: Blocks, inputs: Inputs, t: Array, y: Blocks, dt: Array | None) -> Blocks:
        """Adds the effect of following the slope for a time whose Jacobian is `dt`."""
        if dt is None:
            return dy
        slope = self.inner.slope(inputs, t, y)
        return [dx + f[..., None] * jacobians.along_last(dt, dx) for dx, f in zip(dy, slope)]


System = Problem | WithSensitivities


def _halves(state: Blocks) -> tuple[Blocks, Blocks]:
    return state[: len(state) // 2], state[len(state) // 2 :]
