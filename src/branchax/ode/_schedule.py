"""The times of a problem: its outputs, its start, and its breaks.

Multiplied by `direction`, they all run forward. What is wrong only in a traced value makes the
output times NaN, which the integrator reports as `Status.BAD_INPUT`.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from branchax._base import checks
from branchax.ode._arguments import concrete, real_array
from branchax.ode._clock import Clock
from branchax.ode._failure import zero_with_nan_derivative, zero_with_nan_second_derivative
from branchax.ode._records import Doses

_MOST_ROUNDING = 1e-3  # Of a time, as a share of the whole span.
# The terms of an infusion's derivatives cancel by about its share of the span.
_BRIEF = 4  # Times the root of the precision's epsilon: the share below which that shows.
_TOO_BRIEF = 256  # Times that epsilon: the share below which too little is left.
_TOO_BRIEF_FOR_SECOND = 1e-6  # The same share for a duration's second derivative, in float64.


class Schedule:
    """The breaks are the discontinuities, then the doses, then the ends of any infusions.

    Attributes:
        ts: The output times as the integrator takes them: forward, with any gap filled.
        is_padding: Which of the user's times are NaN.
        troughs: Which of `ts` come before a dose at their time, or None if none does.
        order: The breaks' places, by time.
        is_brief: With durations, which doses are brief infusions.
        is_tied: Which phases are the whole of such an infusion, and have a `Clock` of their own.
            None if there is no need, as in float64.
    """

    def __init__(
        self,
        t0: Any,
        ts: Any,
        before_doses: Any,
        doses: Doses | None,
        discontinuities: Any,
        state_dtype: Any,
    ) -> None:
        given = real_array("ts", ts, ("T",))
        start = None if t0 is None else real_array("t0", t0, ())
        _check_times(t0, ts)
        self.dtype = jnp.result_type(given, state_dtype, *[] if start is None else [start])
        _check_precision(t0, ts, self.dtype)
        given = given.astype(self.dtype)
        self.is_padding = jnp.isnan(given)
        if (known := concrete(ts)) is None or np.isnan(known).any():
            given = _without_gaps(given, 0 if start is None else start)
        self.t0 = given[0] if start is None else start
        self.direction = jnp.where(given[-1] < self.t0, -1, 1).astype(self.dtype)

        listed = [] if discontinuities is None else discontinuities
        self.discontinuities = real_array("discontinuities", listed, ("K",))
        self.dose_times = real_array("doses.times", [] if doses is None else doses.times, ("K",))
        self.durations = None
        if doses is not None and doses.durations is not None:
            shape = (len(self.dose_times),) if np.ndim(doses.durations) else ()
            self.durations = real_array("doses.durations", doses.durations, shape)
        if doses is not None:
            _check_doses(doses, ts if t0 is None else None)
            given = jnp.where(self._are_doses_valid(t0 is None), given, jnp.nan)

        self.ts = self.direction * given
        self.is_tied: Array | None = None
        self._is_too_brief: Array | None = None
        if doses is None or self.durations is None or not len(self.dose_times):
            # Stable, so that a discontinuity comes before a dose at its time.
            self.order = jnp.argsort(self._unsorted(), stable=True)
        else:
            may_move = concrete(doses.times) is None or concrete(doses.durations) is None
            self._sort_round_brief_infusions(state_dtype, may_move)

        self.troughs: Array | None = None
        self._places: Array | None = None
        if before_doses is not False:
            self._sort_troughs_first(before_doses)

    def times(self) -> list[Array]:
        """Returns the start, and the sorted breaks."""
        breaks = self._breaks()
        if self._is_too_brief is not None and self.durations is not None:
            breaks += zero_with_nan_derivative(breaks, self._is_too_brief)
            durations = jnp.broadcast_to(self.durations.astype(self.dtype), self.dose_times.shape)
            breaks += zero_with_nan_second_derivative(
                self.for_breaks(durations, durations), self._is_too_brief_for_second
            )
        return [self.direction * self.t0.astype(self.dtype), breaks]

    def clock(self) -> Clock | None:
        return None if self.is_tied is None else Clock.between(self._breaks(), self.is_tied)

    def solver_ts(self) -> Array:
        """Returns `ts` in the solver's time."""
        if (clock := self.clock()) is None:
            return self.ts
        breaks, ts = lax.stop_gradient((self._breaks(), self.ts))
        phases = jnp.searchsorted(breaks, ts, "right", method="scan_unrolled")
        if self.troughs is not None:
            before = jnp.searchsorted(breaks, ts, "left", method="scan_unrolled")
            phases = jnp.where(self.troughs, before, phases)
        return clock.solver_times(self.ts, phases)

    def for_breaks(self, of_starts: Array, of_ends: Array) -> Array:
        """Sorts rows for the infusions' starts and ends by time, with zeros for other breaks."""
        listed = jnp.zeros((len(self.discontinuities), *of_starts.shape[1:]), of_starts.dtype)
        return jnp.concatenate([listed, of_starts, of_ends])[self.order]

    def as_given(self, rows: Array) -> Array:
        """Puts rows that follow `ts` in the order of the user's times."""
        return rows if self._places is None else rows[self._places]

    def is_infusion(self) -> Array:
        """Tells which doses are infusions. In float64, one too brief to move its time is not."""
        if self.durations is None:
            return jnp.zeros(len(self.dose_times), bool)
        starts, ends = self._infusions()
        return ends > starts

    def infusion_lengths(self) -> Array:
        """Returns how long each runs, between times as they are rounded; 1 for any other dose."""
        starts, ends = self._infusions()
        return jnp.where(ends > starts, ends - starts, 1)

    def _infusions(self) -> tuple[Array, Array]:
        """Returns when each dose starts and ends. Padding does both at infinity."""
        assert self.durations is not None
        starts = self.dose_times.astype(self.dtype)
        ends = starts + self.durations.astype(self.dtype)
        is_dose = jnp.isfinite(starts)
        if self.dtype != jnp.float64:  # An infusion lasts at least until the next number.
            fixed = lax.stop_gradient(starts)
            is_lost = is_dose & (self.durations > 0) & (ends == starts)
            ends += jnp.where(is_lost, jnp.nextafter(fixed, jnp.inf) - fixed, 0)
        return jnp.where(is_dose, starts, jnp.inf), jnp.where(is_dose, ends, jnp.inf)

    def _sort_round_brief_infusions(self, state_dtype: Any, may_move: bool) -> None:
        """Puts other doses at the same time outside such an infusion, so that it is one phase.

        `may_move` tells whether the doses' times or durations could be differentiated.
        """
        start, eps = self.direction * self.t0, float(jnp.finfo(state_dtype).eps)
        first = jnp.minimum(*(self.direction * x for x in self._infusions()))
        is_met = self.is_infusion() & (start <= first) & (first < self.ts[-1])
        shares = lax.stop_gradient(self.infusion_lengths() / (self.ts[-1] - start))
        self.is_brief = is_met & (shares < _BRIEF * eps**0.5)
        lateness = jnp.where(self.is_brief, self.direction, 0)
        ties = jnp.concatenate([jnp.full(len(self.discontinuities), -2), lateness, -lateness])
        self.order = jnp.lexsort((ties, lax.stop_gradient(self._unsorted())))
        if not may_move:
            return
        is_too_brief = is_met & (shares < _TOO_BRIEF * eps)
        self._is_too_brief = self.for_breaks(is_too_brief, is_too_brief)
        if state_dtype == jnp.float64:
            is_too_brief = is_met & (shares < _TOO_BRIEF_FOR_SECOND)
            self._is_too_brief_for_second = self.for_breaks(is_too_brief, is_too_brief)
        else:
            numbers = jnp.where(self.is_brief, jnp.arange(1, len(first) + 1), 0)
            numbers = self.for_breaks(numbers, numbers)
            # One inside another is not tied, since their rates are summed.
            steps = self.is_brief.astype(jnp.int32)
            is_alone = jnp.abs(jnp.cumsum(self.for_breaks(steps, -steps)))[:-1] == 1
            is_whole = (numbers[:-1] == numbers[1:]) & (numbers[1:] > 0)
            self.is_tied = jnp.pad(is_whole & is_alone, 1)
            is_untied = ~(self.is_tied[:-1] | self.is_tied[1:])
            self._is_too_brief &= is_untied
            # When tied, the second derivative still needs `f` at many times within the infusion.
            rounding = jnp.finfo(self.dtype).eps * jnp.abs(first)
            is_coarse = self.is_brief & (self.infusion_lengths() < _TOO_BRIEF * rounding)
            self._is_too_brief_for_second = self.for_breaks(is_coarse, is_coarse)
            self._is_too_brief_for_second |= (numbers > 0) & is_untied

    def _breaks(self) -> Array:
        return self._unsorted()[self.order]

    def _unsorted(self) -> Array:
        breaks = [self.discontinuities, self.dose_times]
        if self.durations is not None:
            # A brief infusion is like a dose at its middle, which gives a zero duration its slope.
            breaks[1] += jnp.where(self.is_infusion(), 0, self.durations / 2)
            breaks.append(jnp.where(self.is_infusion(), self._infusions()[1], jnp.inf))
        times = jnp.concatenate([x.astype(self.dtype) for x in breaks])
        return jnp.where(jnp.isfinite(times), self.direction * times, jnp.inf)

    def _are_doses_valid(self, starts_at_output: bool) -> Array:
        is_wrong = starts_at_output & (self.direction > 0) & (self.dose_times < self.t0)
        is_wrong &= ~self.is_padding.all()
        if self.durations is not None:
            is_wrong |= ~(self.durations >= 0)
        return ~(is_wrong & jnp.isfinite(self.dose_times)).any()

    def _sort_troughs_first(self, before_doses: Any) -> None:
        """Puts troughs first among equal output times. A backward solve has none."""
        flags = jnp.asarray(before_doses)
        if flags.dtype != bool:
            raise TypeError(f"before_doses must be boolean, got {checks.describe(flags)}.")
        self.troughs = jnp.broadcast_to(self.direction > 0, self.ts.shape)
        if flags.ndim:
            checks.check_shape("before_doses", flags, self.ts.shape)
        self.troughs &= flags
        if flags.ndim:
            runs = jnp.cumsum(jnp.diff(self.ts, prepend=self.ts[0]) != 0)
            order = jnp.argsort(2 * runs + ~self.troughs, stable=True)
            self.ts, self.troughs = self.ts[order], self.troughs[order]
            self._places = jnp.argsort(order)


def _without_gaps(ts: Array, otherwise: Any) -> Array:
    """Replaces each NaN with the time before it, or else the first time, or else `otherwise`."""
    is_time = ~jnp.isnan(ts)
    places = lax.cummax(jnp.where(is_time, jnp.arange(len(ts)), jnp.argmax(is_time)))
    return jnp.where(is_time.any(), ts[places], otherwise).astype(ts.dtype)


def _check_times(t0: Any, ts: Any) -> None:
    if not len(ts):
        raise ValueError("ts must hold at least one time.")
    known = () if (values := concrete(ts)) is None else values
    named = {f"ts[{place}]": t for place, t in enumerate(known) if not np.isnan(t)}
    if t0 is not None and (start := concrete(t0)) is not None:
        named = {"t0": start, **named}
    names, times = list(named), np.array(list(named.values()))

    def quoted(i: Any) -> str:
        return f"{names[i]} is {times[i]}"

    if not (finite := np.isfinite(times)).all():
        raise ValueError(f"Times must be finite, but {quoted(finite.argmin())}.")
    if len(times) and (wrong := np.diff(times) * (-1 if times[-1] < times[0] else 1) < 0).any():
        i = wrong.argmax()
        raise ValueError(
            f"Times must run one way, from t0 through ts, but {quoted(i)} and {quoted(i + 1)}, "
            f"on the way from {times[0]} to {times[-1]}."
        )


def _check_precision(t0: Any, ts: Any, dtype: Any) -> None:
    """Raises if `dtype` would blur the times, as float32 merges timestamps."""
    if concrete(ts) is None:
        return
    values = np.hstack(
        [x for x in map(concrete, [ts] if t0 is None else [t0, ts]) if x is not None]
    )
    values = values[~np.isnan(values)]
    if not len(values) or not (span := np.ptp(values)):
        return
    with np.errstate(over="ignore"):
        rounding = abs(values.astype(dtype) - values)
    if rounding.max() > _MOST_ROUNDING * span:
        raise ValueError(
            f"The time {values[rounding.argmax()]} is off by {rounding.max():.3g} in {dtype}, on a "
            f"span of {span:.3g}. Measure times from the start, or use float64."
        )


def _check_doses(doses: Doses, ts_from_start: Any) -> None:
    """Raises on concrete doses that are invalid. `ts_from_start` is None if `t0` is given."""
    if (times := concrete(doses.times)) is None:
        return
    is_given = np.isfinite(times)
    if doses.durations is not None and (durations := concrete(doses.durations)) is not None:
        durations = np.broadcast_to(durations, times.shape)
        if (wrong := is_given & ~(durations >= 0)).any():
            raise ValueError(
                f"doses.durations must be zero or positive, but dose {wrong.argmax()} has "
                f"{durations[wrong.argmax()]}. Use 0 for a dose that is given at once."
            )
    if ts_from_start is None or (ts := concrete(ts_from_start)) is None:
        return
    ts = ts[~np.isnan(ts)]
    if len(ts) and ts[0] <= ts[-1] and (early := is_given & (times < ts[0])).any():
        raise ValueError(
            f"doses.times[{early.argmax()}] is {times[early.argmax()]}, before the first output "
            f"at {ts[0]}. Pass t0, the time of y0: doses before it are left out."
        )
