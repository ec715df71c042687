"""The monotone map from a quantity to a score that is roughly standard normal.

It is Johnson's unbounded family ("Systems of frequency curves", 1949): the inverse hyperbolic
sine, which is linear near its centre and logarithmic far from it. So one formula covers skewed
and heavy-tailed columns, and no value is ever impossible. The way back clips to the column's
range and rounds to its step.

Every method takes NumPy or JAX arrays, and the fields broadcast against them.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

Warp = tuple[float, float]  # A centre and a width.

_LINEAR_WIDTH = 20  # In standard deviations. Within three of them, that bends by 0.4%.
_LEAST_GAIN = 0.1  # Nats a cell. Warping distorts linear relations, so it must gain this much.
_LARGEST_ARGUMENT = 30  # The square of sinh(30) still fits in float32.
_MOST_GROWTH = 1.05  # Of the mean distance from the median, in a normal on a bent scale.
_NORMAL_QUANTILES = ndtri((np.arange(2000) + 0.5) / 2000)
_SAMPLED_CELLS = 10_000
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(20)


class Scale(NamedTuple):
    """`score = (asinh((value - centre) / width) - shift) / spread`, and what a column can hold."""

    centre: Any = 0.0
    width: Any = 1.0
    shift: Any = 0.0
    spread: Any = 1.0
    low: Any = -math.inf
    high: Any = math.inf
    #: Values piled up at `low` stand for a whole censored tail, so their score is this much lower.
    below: Any = 0.0
    above: Any = 0.0  #: Likewise at `high`.
    step: Any = 0.0  #: Values are multiples of this, unless it is 0.

    def to_scores(self, values: Any) -> Any:
        """Returns the scores of values that have no NaN."""
        xp = values.__array_namespace__()
        scores = (xp.asinh((values - self.centre) / self.width) - self.shift) / self.spread
        return scores - self.below * (values <= self.low) + self.above * (values >= self.high)

    def log_slope(self, values: Any) -> Any:
        """Returns the log of the derivative of `to_scores`."""
        xp = values.__array_namespace__()
        return -xp.log(self.spread * xp.hypot(self.width, values - self.centre))

    def to_values(self, scores: Any) -> Any:
        """Returns the nearest values that the column can hold."""
        xp = scores.__array_namespace__()
        values = self.centre + self.width * self._offsets(scores)
        step = xp.where(self.step > 0, self.step, 1)
        values = xp.where(self.step > 0, xp.round(values / step) * step + 0.0, values)
        return xp.clip(values, self.low, self.high)

    def moments(self, mean: Any, std: Any) -> tuple[Any, Any]:
        """Returns the mean and variance of `(value - centre) / width` for a normal score.

        They are by Gauss-Hermite quadrature, of values that are clipped but not rounded.
        """
        xp, shape = mean.__array_namespace__(), (-1,) + (1,) * mean.ndim
        nodes = _NODES.reshape(shape).astype(mean.dtype)
        weights = (_NODE_WEIGHTS / _NODE_WEIGHTS.sum()).reshape(shape).astype(mean.dtype)
        wide = Scale(*(field[None] for field in self))
        low, high = ((bound - wide.centre) / wide.width for bound in (wide.low, wide.high))
        offsets = xp.clip(wide._offsets(mean[None] + std[None] * nodes), low, high)
        average = (weights * offsets).sum(0)
        return average, (weights * (offsets - average[None]) ** 2).sum(0)

    def _offsets(self, scores: Any) -> Any:
        xp, argument = scores.__array_namespace__(), self.shift + self.spread * scores
        return xp.sinh(xp.clip(argument, -_LARGEST_ARGUMENT, _LARGEST_ARGUMENT))

    def is_valid(self) -> bool:
        """Whether one column's fields, as read from a file, make a scale."""
        is_finite = np.isfinite(self._replace(low=0, high=0)).all()
        is_increasing = min(self.width, self.spread) > 0 <= min(self.below, self.above, self.step)
        has_range = -math.inf < self.high >= self.low < math.inf
        return bool(is_finite and is_increasing and has_range)


def fit_scale(values: np.ndarray, low: float, high: float, step: float) -> Scale:
    """Returns the scale on which a column's observed values look most normal."""
    least, most = float(values.min(initial=math.inf)), float(values.max(initial=-math.inf))
    values = values[:: max(len(values) // _SAMPLED_CELLS, 1)]
    if len(values) == 0 or values.min() == values.max():
        centre = float(values[0]) if len(values) else 0.0
        width = _LINEAR_WIDTH * max(abs(centre), 1)
        return Scale(centre, width, 0.0, 1 / _LINEAR_WIDTH, low, high, step=step)
    linear = float(np.median(values)), _LINEAR_WIDTH * float(values.std())
    centre, width = _best_warp(values, linear, low, high, step)
    if (centre, width) != linear:
        # The way back is exponential, so an odd row would get values far beyond any that were seen.
        span = most - least
        unit = step if step > 1 else 10.0 ** math.floor(math.log10(span))
        low = low if math.isfinite(low) else unit * math.floor((least - span) / unit)
        high = high if math.isfinite(high) else unit * math.ceil((most + span) / unit)
    warped = np.asinh((values - centre) / width)
    scale = Scale(centre, width, float(warped.mean()), float(warped.std()), low, high, step=step)
    scores = scale.to_scores(values)
    return scale._replace(
        below=_overshoot(scores, values == low), above=_overshoot(-scores, values == high)
    )


def _best_warp(values: np.ndarray, linear: Warp, low: float, high: float, step: float) -> Warp:
    """Returns the likeliest warp from a small grid, of those that keep the column's size."""
    values = values[(low < values) & (values < high)]
    if len(np.unique(values)) < 8:
        return linear

    def likelihood(warp: Warp) -> float:
        offsets, width = values - warp[0], warp[1]
        spread = np.asinh(offsets / width).std()
        return -np.log(spread) - np.log(np.hypot(width, offsets)).mean()

    def keeps_size(warp: Warp) -> bool:
        """A logarithm suits many tiny values, but its tail can raise the mean a hundredfold."""
        warped = np.asinh((values - warp[0]) / warp[1])
        draws = Scale(*warp, warped.mean(), warped.std(), low, high).to_values(_NORMAL_QUANTILES)
        return abs(draws - median).mean() <= _MOST_GROWTH * abs(values - median).mean()

    least, lower, median, upper, most = np.quantile(values, [0, 0.25, 0.5, 0.75, 1]).tolist()
    spread = (upper - lower) / 1.35 or float(np.median(abs(np.unique(values) - median)))
    warps = [(c, spread * w) for c in (median, least, most) for w in (4, 2, 1, 0.5, 0.25)]
    if least > 0 or most < 0:  # These are close to a logarithm.
        warps += [(0.0, width) for width in np.quantile(abs(values), [0.01, 0.25]).tolist()]
    warps = [(centre, max(width, step)) for centre, width in warps]
    best = max(filter(keeps_size, warps), key=likelihood, default=linear)
    gain = likelihood(best) - likelihood(linear)
    return best if gain > _LEAST_GAIN + 3 / len(values) else linear


def _overshoot(scores: np.ndarray, is_piled: np.ndarray) -> float:
    """How far to lower a pile of the lowest scores, so that clipped draws keep the column's mean.

    A normal that is fitted to the pile where it stands puts mass below it, and clipping that
    would raise the mean: by half, for a column that is 70% zeros.
    """
    if not is_piled.any():
        return 0.0
    scores, share = scores - scores.min(), is_piled.mean()
    distances = np.linspace(0, 3, 151)
    mean = scores.mean() - share * distances
    std = np.sqrt((scores**2).mean() + share * distances**2 - mean**2)
    clipped = mean * ndtr(mean / std) + std * np.exp(-((mean / std) ** 2) / 2) / np.sqrt(2 * np.pi)
    # The first that is near enough: a small pile barely moves the mean, wherever it is put.
    errors = abs(clipped / scores.mean() - 1)
    return float(distances[np.argmax(errors <= max(errors.min(), 0.02))])
