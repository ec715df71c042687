"""Infusions, troughs and padded subjects, against the closed form of one compartment."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from branchax import ode
from tests.support import assert_close

NAN = np.nan
SUBJECTS = {
    "ts": [[0, 1.5, 3, 3, 8], [1, NAN, 3, 3, NAN], [NAN] * 5],
    "times": [[3, 1, 0, 2], [NAN, 3, -1, NAN], [1, NAN, NAN, NAN]],
    "amounts": [[4, 5, 6, 7], [NAN, 2, 3, 0], [1, 0, 0, 0]],
    "durations": [[0, 3, 0, 2], [NAN, 0, 1.5, 0], [1, 0, 0, 0]],
    "rate": [0.3, 0.5, 0.1],
}
IS_TROUGH = np.array([True, False, False, True, False])


def ours(x, **options):
    doses = ode.Doses(x["times"], x["amounts"], x["durations"])
    options = {"t0": 0, "doses": doses, "before_doses": IS_TROUGH, "rtol": 1e-8, **options}
    return ode.solve(lambda t, y, k: -k * y, 1.0, x["ts"], x["rate"], **options)


def exact(x):
    ts, k = jnp.where(jnp.isnan(x["ts"]), 0, x["ts"]), x["rate"]

    def dose(*row):
        time, amount, duration = (jnp.where(jnp.isnan(row[0]), 0, value) for value in row)
        is_given = jnp.where(IS_TROUGH, ts > time, ts >= time)
        bolus = jnp.where(is_given, amount * jnp.exp(-k * (ts - time - duration / 2)), 0)
        start, end = jnp.maximum(time, 0), jnp.minimum(time + duration, ts)
        inflow = amount / jnp.where(duration > 0, duration, 1)
        infusion = inflow / k * (jnp.exp(-k * (ts - end)) - jnp.exp(-k * (ts - start)))
        return jnp.where(duration > 0, jnp.where(ts > time, infusion, 0), bolus)

    total = jnp.exp(-k * ts) + jax.vmap(dose)(x["times"], x["amounts"], x["durations"]).sum(0)
    return jnp.where(jnp.isnan(x["ts"]), NAN, total)


@pytest.mark.parametrize("sensitivity", ["forward", "adjoint"])
def test_subjects_with_their_own_samples_and_doses(sensitivity):
    def results(fun):
        def loss(x):
            ys = fun(x)
            kept = jnp.where(jnp.isnan(x["ts"]), 0, ys)
            return kept @ jnp.arange(1.0, 6), (kept, jnp.isnan(ys))

        subjects = {name: jnp.array(value, float) for name, value in SUBJECTS.items()}
        return jax.jit(jax.vmap(jax.grad(loss, has_aux=True)))(subjects)

    solve = functools.partial(ours, sensitivity=sensitivity)
    assert_close(results(lambda x: solve(x).ys), results(exact), 1e-6)


def test_infusions_backward_and_from_a_function():
    def solve(y0, ts):
        doses = ode.Doses([0, 1], lambda k, y, size: size * (k + 1), durations=2)
        return ode.solve(lambda t, y, _: 0, y0, ts, 4.0, doses=doses)

    solution = jax.vmap(solve)(jnp.array([0, 12.0]), jnp.array([[0, 1.5, 4], [4, 1.5, 0]]))
    np.testing.assert_allclose(solution.ys, [[0, 5, 12], [12, 5, 0]], atol=1e-12)
