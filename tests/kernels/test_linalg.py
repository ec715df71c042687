"""A kernel's own factorisations and substitutions, against LAPACK's."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import branchax as bx
from tests.kernels.emulator import emulated
from tests.support import assert_close, normal

FLAGS = "left_side", "lower", "transpose_a", "unit_diagonal"


def everything(a, b):
    solves = [
        lax.linalg.triangular_solve(a + 5 * jnp.eye(4), b if on[0] else b.T, **dict(zip(FLAGS, on)))
        for on in itertools.product([False, True], repeat=4)
    ]
    singular = a.at[:, 1].set(0)
    factors = [lax.linalg.lu(x) for x in (a, b, b.T, singular, jnp.stack([a, a.T]), a[:0, :0])]
    return solves, factors, jnp.linalg.solve(a, b), jnp.linalg.cholesky(a @ a.T + jnp.eye(4))


def test_each_routine_gives_lapacks_results():
    with jax.enable_x64():
        args = normal(0, 5, 4, 4), normal(1, 5, 4, 2)
        with bx.kernels("always"):
            actual = jax.jit(bx.vmap(everything))(*args)
        assert_close(actual, jax.jit(jax.vmap(everything))(*args), 1e-10)


@pytest.mark.parametrize("target", ["thread", "warp"])
def test_a_gpus_kernel_solves_and_marks_what_is_not_positive_definite(target):
    def lane(a):
        return jnp.linalg.solve(a, a[0]), jnp.linalg.cholesky(a + a.T)

    a = normal(0, 2, 6, 6) + jnp.array([9, -9])[:, None, None] * jnp.eye(6)
    with emulated(target):
        actual = jax.jit(bx.vmap(lane))(a)
    for x, y in zip(actual, jax.vmap(lane)(a)):
        np.testing.assert_allclose(x, y, 1e-4, 1e-5)
    assert np.isnan(actual[1][1, 0, 0])
