"""Which solves become kernels, and that a GPU's source gives what the plain path does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import branchax as bx
from branchax import ode
from tests.kernels.emulator import emulated
from tests.support import assert_close


def refilled(p, **options):
    """A tank with a valve, an infusion, and a refill whenever it runs low."""

    def f(t, y, _):
        return [-jnp.where(y[0] > p[0], 2, 1) * p[1] * y[0], jnp.sqrt(y[0])]

    refill = ode.Event(lambda t, y, _: y[0] - 0.5, lambda t, y, _: y.at[0].add(p[2]), direction=-1)
    doses = ode.Doses([1.0], np.array([[0.2, 0]]), 0.5)
    options = {"events": refill, "max_events": 8, "doses": doses, "rtol": 1e-8, **options}
    solution = ode.solve(f, jnp.array([2.0, 0]), [0, 4], **options)
    return solution.ys[-1].sum() + solution.events.ts[0]


def test_a_gpus_source_gives_the_plain_paths_gradients():
    lanes = np.random.default_rng(0).uniform(0.8, 1.2, (3, 3))
    with bx.kernels("never"):
        expected = list(map(jax.jit(jax.value_and_grad(refilled)), lanes))
    for dialect in ("thread", "warp"):
        with emulated(dialect):
            found = jax.jit(jax.vmap(jax.value_and_grad(refilled)))(lanes)
        assert_close(found, tuple(map(jnp.stack, zip(*expected))), 1e-6)


@pytest.mark.parametrize(
    ("f", "size", "reason"),
    [
        (lambda t, y, k: -k * y, 3, "built for a CPU; it integrates 3 numbers"),
        (lambda t, y, k: -k * y, 5000, "5,000 numbers, which XLA spreads better"),
        (lambda t, y, k: (k * jnp.ones((99, 99))) @ y, 99, "matrix products"),
        (lambda t, y, k: jax.debug.print("{}", k) or y, 3, "side effect"),
    ],
)
def test_explain_tells_how_a_batch_of_solves_runs(f, size, reason):
    solves = jax.vmap(lambda k: ode.solve(f, jnp.ones(size), [0, 1], k).ys)
    assert reason in bx.explain(solves, jnp.ones(8))[0].reason
