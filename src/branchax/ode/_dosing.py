"""What doses add to the flat state: at once at a break, or as an inflow between breaks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from branchax._tracing.jaxprs import used_inputs
from branchax.ode._arguments import Layout
from branchax.ode._arrays import row
from branchax.ode._records import Doses
from branchax.ode._schedule import Schedule


def as_doses(doses: Any) -> Doses | None:
    if doses is not None and not (isinstance(doses, tuple) and len(doses) in (2, 3)):
        raise TypeError(f"doses must be ode.Doses(times, amounts), got {type(doses).__name__}.")
    return None if doses is None else Doses(*doses)


class Dosing:
    """Its methods are called while the problem is traced, so that only their inputs are hoisted.

    Backward in time, doses are taken away again.
    """

    def __init__(self, doses: Doses, args: Any, layout: Layout, schedule: Schedule) -> None:
        self._layout, self._schedule, self._count = layout, schedule, len(schedule.dose_times)
        self._amount: Callable[[Array, Any], Any]
        if callable(doses.amounts):
            self._amount = lambda k, y: doses.amounts(k, y, args)
        else:
            leaves = layout.rows("doses.amounts", doses.amounts, self._count)
            self._amount = lambda k, _: layout.structure.unflatten([leaf[k] for leaf in leaves])

    def bolus(self, which_break: Array, y: Array) -> Array:
        """Returns what a break adds at once. Break -1 adds nothing."""
        schedule = self._schedule
        k = schedule.order[which_break] - len(schedule.discontinuities)
        is_dose, k = (
            (which_break >= 0) & (k >= 0) & (k < self._count),
            jnp.clip(k, 0, self._count - 1),
        )
        amount = schedule.direction.astype(y.dtype) * self._flat_amount(k, y)
        return jnp.where(is_dose & ~schedule.is_infusion()[k], amount, 0)

    def inflow(self, next_break: Array, y: Array) -> Array:
        """Returns the sum of the infusions that run until a break, as a slope in forward time."""
        schedule, doses = self._schedule, jnp.arange(self._count)
        if used_inputs(jax.make_jaxpr(self._flat_amount)(doses[0], y))[1]:
            raise ValueError(
                "With durations, doses.amounts(k, y, args) may not read y. To start an infusion "
                "that depends on the state, keep its rate in the state and set it with an event."
            )
        amounts = jax.vmap(self._flat_amount, (0, None))(doses, jnp.zeros(y.shape, y.dtype))
        is_infusion = schedule.is_infusion()[:, None]
        lengths = schedule.infusion_lengths()[:, None].astype(y.dtype)
        rates = jnp.where(is_infusion, amounts, 0) / lengths

        def running(each: Array) -> Array:
            """Sums over the infusions that have begun and not ended, before each break."""
            listed = jnp.zeros((len(schedule.discontinuities), each.shape[1]), each.dtype)
            changes = jnp.concatenate([listed, each, -each])[schedule.order]
            return jnp.pad(jnp.cumsum(changes, 0), ((1, 0), (0, 0)))

        # The sum would leave a rounding error flowing in after the last one has ended.
        is_running = running(is_infusion.astype(jnp.int32)) != 0
        return row(jnp.where(is_running, running(rates), 0), next_break)

    def _flat_amount(self, k: Array, y: Array) -> Array:
        return self._layout.flatten("doses.amounts", self._amount(k, self._layout.unflatten(y)))
