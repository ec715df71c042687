"""Explicit Runge-Kutta pairs whose last main stage is the next step's first.

Tsit5 is from Tsitouras (2011), "Runge-Kutta pairs of order 5(4) satisfying only the first column
simplifying assumption". DOP853 is from Hairer, Nørsett and Wanner, "Solving Ordinary Differential
Equations I", with the coefficients that SciPy holds.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from branchax.ode._method import Field, Norm, Trial, Vector, nan_unless_finite, weighted_sum


@dataclass(frozen=True, eq=False)
class RungeKutta:
    rows: Sequence[Sequence[float]]  # For each stage after the first, the earlier stages' weights.
    result: int  # The stage that is taken at the new state. Later ones serve the dense output.
    errors: Sequence[Sequence[float]]  # The estimate, and maybe a cruder one that sharpens it.
    error_order: int
    dense_weights: np.ndarray

    def attempt(self, f: Field, t: Array, h: Array, y: Vector, slope: Vector, norm: Norm) -> Trial:
        size, points, stages = h.astype(y.dtype), [y], [slope]
        for row in self.rows:
            points.append(y + size * weighted_sum(row, stages))
            stages.append(f(t + round(float(sum(row)), 15) * h, points[-1]))
        new, late = points[self.result], stages[self.result :]
        errors = [
            norm(nan_unless_finite(size * weighted_sum(e, stages), new, *late), new)
            for e in self.errors
        ]
        return Trial(new, late[0], stages, _combine_estimates(*errors))


def _combine_estimates(error: Array, crude: Array | None = None) -> Array:
    if crude is None:
        return error
    return jnp.where(error == 0, 0, error * (error / jnp.hypot(error, 0.1 * crude)))


@functools.cache
def tsit5() -> RungeKutta:
    # fmt: off
    rows = [
        [0.161],
        [-0.008480655492356989, 0.335480655492357],
        [2.8971530571054935, -6.359448489975075, 4.3622954328695815],
        [5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525],
        [5.86145544294642, -12.92096931784711, 8.159367898576159, -0.071584973281401,
         -0.028269050394068383],
        [0.09646076681806523, 0.01, 0.4798896504144996, 1.379008574103742, -3.290069515436081,
         2.324710524099774],
    ]
    error = [-0.00178001105222577714, -0.0008164344596567469, 0.007880878010261995,
             -0.1447110071732629, 0.5823571654525552, -0.45808210592918697, 1 / 66]
    squares = [-2.763706197274826, 0.1317, 3.9302962368947516, -12.411077166933676,
               37.50931341651104, -27.896526289197286, 1.5]
    cubes = [2.9132554618219126, -0.2234, -5.941033872131505, 30.33818863028232,
             -88.1789048947664, 65.09189467479366, -4.0]
    # fmt: on
    linear_terms = np.eye(7)[0] - [*rows[-1], 0]
    return RungeKutta(rows, 6, [error], 5, np.cumsum([linear_terms, squares, cubes], axis=0))


@functools.cache
def dop853() -> RungeKutta:
    from scipy.integrate import DOP853  # Slow to import.

    rows = [*DOP853.A[1:], DOP853.B, *DOP853.A_EXTRA]
    chord, first, last = np.pad(DOP853.B, (0, 4)), np.eye(16)[0], np.eye(16)[12]
    terms = [first - chord, 2 * chord - first - last, *DOP853.D]
    # The book nests these terms in factors of s and 1 - s by turns.
    s = np.polynomial.Polynomial([0, 1])
    factors = [s ** ((j + 1) // 2) * (1 - s) ** (j // 2) for j in range(6)]
    powers = np.array([np.pad(factor.coef, (0, 6 - len(factor))) for factor in factors])
    return RungeKutta(rows, 12, [DOP853.E5, DOP853.E3], 8, powers.T @ terms)
