"""`solve`: checks a problem, traces it, and hands it to the integrator."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.typing import ArrayLike

from branchax._base import checks
from branchax._lanes.lane_map import call_per_lane, standard_promotion
from branchax._tracing import jacobians
from branchax._tracing.closures import Hoister
from branchax._tracing.sharding import varying_axes, with_axes
from branchax.ode._adjoint import call_with_adjoint
from branchax.ode._arguments import (
    Layout,
    check_not_nan,
    check_precision,
    check_range,
    check_times,
    real_array,
)
from branchax.ode._control import Limits
from branchax.ode._explicit import dop853, tsit5
from branchax.ode._failure import spoil
from branchax.ode._forward import Solve
from branchax.ode._method import Method
from branchax.ode._records import Doses, Solution, Stats, Status
from branchax.ode._rosenbrock import rodas5p
from branchax.ode._system import Problem

_METHODS: dict[str, Callable[[], Method]] = {"tsit5": tsit5, "dop853": dop853, "rodas5p": rodas5p}
_SENSITIVITIES: dict[str, Callable[..., list[Array]]] = {
    "forward": call_per_lane,
    "adjoint": call_with_adjoint,
}
_HOW_F_IS_CALLED = (
    "solve calls f(t, y, args), with args in one piece, and odeint calls func(y, t, *args). "
    "y has the structure of y0, so a list stays a list."
)
_TIGHT = 1e-9  # From this rtol down, the higher order pays for its stages.


@standard_promotion()
def solve(
    f: Callable[[Any, Any, Any], Any],
    y0: Any,
    ts: ArrayLike,
    args: Any = None,
    *,
    t0: ArrayLike | None = None,
    method: str = "nonstiff",
    rtol: ArrayLike = 1e-6,
    atol: Any = 1e-6,
    max_steps: int = 100_000,
    max_step_size: ArrayLike = math.inf,
    doses: Doses | None = None,
    discontinuities: ArrayLike | None = None,
    sensitivity: str = "forward",
    max_jacobian_size: int = jacobians.MAX_SIZE,
) -> Solution:
    """Solves `dy/dt = f(t, y, args)` from `y(t0) = y0`, and returns the states at `ts`.

    It can be differentiated in `args`, values that `f` closes over, `y0`, and every time and dose.

    >>> def decayed(rate):
    ...     return solve(lambda t, y, k: -k * y, 1.0, [0.0, 1.0], rate).ys[-1]
    >>> [round(float(x), 4) for x in jax.value_and_grad(decayed)(1.0)]
    [0.3679, -0.3679]

    Args:
        f: Returns a pytree like `y`.
        y0: A pytree of real or complex arrays, which are solved in their common precision.
        ts: `[T]` times that never turn back. They may repeat, and may decrease from `t0`.
        args: Any pytree. Its floats, Python's or NumPy's, become JAX arrays.
        t0: The time of `y0`; `ts[0]` by default.
        method: "tsit5", "dop853" or "rodas5p". "nonstiff" is the first, or the second at an
            `rtol` of 1e-9 or less in float64. "stiff" is the third.
        rtol: With `atol`, bounds each step's estimated error in every number and its derivatives.
        atol: One number, or a pytree like `y0` with a number or an array for each leaf.
        max_steps: The solve fails after this many steps, rejected ones included.
        max_step_size: Keeps the solver from stepping over a brief event.
        doses: Added to the state at their times. An output at such a time includes the dose.
        discontinuities: Times at which `f` jumps. No step crosses one.
        sensitivity: "forward" integrates the Jacobian with the state. "adjoint" is for many
            parameters: it gives one reverse derivative, and controls the state's error alone.
        max_jacobian_size: Refuses forward sensitivities of `N` outputs in `P` numbers if
            `P * (P + N)` is more than this.

    Returns:
        A `Solution`. If it is not `ok`, its `ys` are NaN from where the solve failed.
    """
    checks.check_function("f", f, of="(t, y, args)")
    checks.check_choice("sensitivity", sensitivity, _SENSITIVITIES)
    layout = Layout(y0)
    clock = _Clock(t0, ts, doses, discontinuities, layout.dtype)
    limits = _limits(rtol, atol, max_step_size, layout, clock.ts.dtype)
    problem, inputs = _trace(f, y0, args, doses, layout, clock)
    program = Solve(
        problem,
        _choose_method(method, rtol, layout.dtype),
        min(checks.check_count("max_steps", max_steps, 1), 2**30),
        checks.check_count("max_jacobian_size", max_jacobian_size),
        (ShapedArray((len(clock.ts), layout.size), layout.dtype),),
    )
    call = _SENSITIVITIES[sensitivity]
    ys, reached, status, *stats = call(program, clock.direction * clock.ts, *limits, *inputs)
    ys = spoil((jnp.arange(len(ys)) >= reached)[:, None], ys)
    return Solution(layout.unflatten(ys), status == Status.OK, status, Stats(*stats))


class _Clock:
    """The times of a problem. Multiplied by `direction`, they run forward."""

    def __init__(self, t0: Any, ts: Any, doses: Any, discontinuities: Any, dtype: Any) -> None:
        if doses is not None and not (isinstance(doses, tuple) and len(doses) == 2):
            raise TypeError(f"doses must be ode.Doses(times, amounts), got {type(doses).__name__}.")
        breaks = {
            "discontinuities": [] if discontinuities is None else discontinuities,
            "doses.times": [] if doses is None else doses[0],
        }
        self.breaks = [real_array(name, x, ("K",)) for name, x in breaks.items()]
        self.ts = real_array("ts", ts, ("T",))
        check_times(t0, ts)
        self.t0 = self.ts[0] if t0 is None else real_array("t0", t0, ())
        for name, times in breaks.items():
            check_not_nan(name, times)
        self.ts = self.ts.astype(jnp.result_type(self.t0, self.ts, dtype))
        check_precision(t0, ts, self.ts.dtype)
        self.direction = jnp.where(self.ts[-1] < self.t0, -1, 1).astype(self.ts.dtype)
        # Stable, so that a discontinuity comes before a dose at its time.
        self.order = jnp.argsort(self._unsorted(), stable=True)

    def times(self) -> list[Array]:
        return [self.direction * self.t0.astype(self.ts.dtype), self._unsorted()[self.order]]

    def _unsorted(self) -> Array:
        return jnp.concatenate([self.direction * x.astype(self.ts.dtype) for x in self.breaks])


def _limits(rtol: Any, atol: Any, max_step_size: Any, layout: Layout, time_dtype: Any) -> Limits:
    check_range("rtol", rtol, zero=True)
    check_range("atol", atol)
    check_range("max_step_size", max_step_size, infinite=True)
    return lax.stop_gradient(
        Limits(
            real_array("rtol", rtol, ()).astype(layout.dtype),
            layout.spread("atol", atol),
            real_array("max_step_size", max_step_size, ()).astype(time_dtype),
        )
    )


def _choose_method(name: str, rtol: Any, dtype: Any) -> Method:
    checks.check_choice("method", name, ["nonstiff", "stiff", *_METHODS])
    is_known = not isinstance(rtol, jax.core.Tracer)
    is_tight = dtype == jnp.float64 and is_known and float(rtol) <= _TIGHT
    families = {"nonstiff": "dop853" if is_tight else "tsit5", "stiff": "rodas5p"}
    return _METHODS[families.get(name, name)]()


def _trace(
    f: Callable[..., Any], y0: Any, args: Any, doses: Any, layout: Layout, clock: _Clock
) -> tuple[Problem, list[Array]]:
    y0, args = jax.tree.map(_as_input, (y0, args))
    dose = _dose_function(doses, args, layout, len(clock.breaks[1]))

    def slope(t: Array, y: Array) -> list[Array]:
        try:
            dy = f(clock.direction * t, layout.unflatten(y), args)
        except (TypeError, IndexError) as error:
            error.add_note(_HOW_F_IS_CALLED)
            raise
        return [clock.direction.astype(y.dtype) * layout.flatten("f(t, y, args)", dy)]

    def jump(k: Array, y: Array) -> list[Array]:
        if dose is None:
            return [y]
        index = clock.order[k] - len(clock.breaks[0])
        amount = layout.flatten("doses.amounts", dose(jnp.maximum(index, 0), layout.unflatten(y)))
        return [jnp.where(index >= 0, y + clock.direction.astype(y.dtype) * amount, y)]

    axes = varying_axes(x for x in jax.tree.leaves((y0, args, clock.ts)) if isinstance(x, Array))
    t, k = ShapedArray((), clock.ts.dtype), ShapedArray((), jnp.int32)
    t, k, y = (with_axes(x, axes) for x in (t, k, ShapedArray((layout.size,), layout.dtype)))
    hoister = Hoister()
    problem = Problem(
        hoister.trace("ts", clock.times),
        hoister.trace("y0", lambda: [layout.flatten("y0", y0)]),
        hoister.trace("f", slope, t, y),
        hoister.trace("doses.amounts", jump, k, y),
    )
    return problem, hoister.inputs


def _as_input(x: Any) -> Any:
    """A constant would compile again for each value, and NumPy cannot take a traced index."""
    is_table = isinstance(x, np.ndarray) and np.issubdtype(x.dtype, np.inexact)
    return jnp.asarray(x) if is_table or isinstance(x, float) else x


def _dose_function(doses: Any, args: Any, layout: Layout, count: int) -> Callable[..., Any] | None:
    if not count:
        return None
    if callable(amounts := doses[1]):
        return lambda k, y: amounts(k, y, args)
    leaves = layout.rows("doses.amounts", amounts, count)
    return lambda k, y: layout.structure.unflatten([leaf[k] for leaf in leaves])
