"""Mass matrices and index-1 DAEs, against closed forms and the same problem as an ODE."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.linalg import expm

from branchax import ode
from tests.ode.test_cases import robertson
from tests.support import assert_close, normal

STIFF = {"method": "stiff", "rtol": 1e-8, "atol": 1e-8}


def test_a_full_matrix_of_any_rank():
    """With `x = right @ y`, the system is `x' = a x`, but its last row may be `0 = a x`."""
    a, left = normal(0, 3, 3) - 2 * jnp.eye(3), normal(1, 3, 3) * np.array([[1e-9], [1], [1e3]])

    def reduced(is_singular):
        eliminated = a - jnp.outer(a[:, 2], a[2]) / a[2, 2]
        start = jnp.array([1, 2, -(a[2, 0] + 2 * a[2, 1]) / a[2, 2]])
        return jnp.where(
            is_singular, eliminated.at[2].set(-a[2, :2] @ eliminated[:2] / a[2, 2]), a
        ), start

    def ours(p, is_singular):
        right = normal(2, 3, 3) + p * normal(3, 3, 3)
        mass = left @ jnp.diag(jnp.stack([1, 1, 1 - is_singular])) @ right
        y0 = jnp.linalg.solve(right, reduced(is_singular)[1])
        return ode.solve(lambda t, y, _: left @ a @ right @ y, y0, [0, 1], mass=mass, **STIFF).ys[
            -1
        ]

    def exact(p, is_singular):
        matrix, start = reduced(is_singular)
        return jnp.linalg.solve(normal(2, 3, 3) + p * normal(3, 3, 3), expm(matrix) @ start)

    def results(fun):
        return list(map(jax.jit(lambda x: jax.jvp(lambda p: fun(p, x), (0.1,), (1.0,))), (0, 1)))

    assert_close(results(ours), results(exact), 1e-6)


def test_robertson_with_its_conservation_law_and_an_inconsistent_start():
    def first(k, y0):
        def f(t, y, k):
            return robertson(t, y, k).at[2].set(y.sum() - 1)

        solution = ode.solve(f, y0, [0, 40], k, method="stiff", mass=np.array([1, 1, 0]))
        return solution.ys[1, 0], solution

    gradient, k = jax.jit(jax.grad(first, has_aux=True)), jnp.array([0.04, 1e4, 3e7])
    slopes, solution = gradient(k, jnp.array([1.0, 0, 0]))
    assert solution.ys[1, 0] == pytest.approx(0.7158271, 1e-6)
    np.testing.assert_allclose(slopes, [-4.247559, 1.373081e-5, -2.288355e-9], 1e-5)
    _, solution = gradient(k, jnp.array([1.0, 0, 0.5]))
    assert solution.status == ode.Status.INCONSISTENT
    assert np.isnan(solution.ys).all()


@pytest.mark.parametrize("sensitivity", ["forward", "adjoint"])
def test_an_algebraic_component_follows_doses_and_switches(sensitivity):
    def ours(p):
        capacity, switch, lag, end = p

        def f(t, y, _):
            store, flow = y
            return -flow, jnp.sinh(flow) - jnp.sinh(jnp.where(t < switch, 1, 2) * store)

        options = {"mass": (capacity, 0), "sensitivity": sensitivity, **STIFF}
        doses = ode.Doses(lag[None], ([0.5], [0]))
        return ode.solve(f, (1.0, 1.0), [0, end], doses=doses, **options).ys[1][-1]

    def exact(p):
        capacity, switch, lag, end = p
        store = jnp.exp(-switch / capacity) + 0.5 * jnp.exp((lag - switch) / capacity)
        return 2 * store * jnp.exp(-2 * (end - switch) / capacity)

    p = jnp.array([2, 1, 0.5, 1.5])
    assert_close(*(jax.jit(jax.value_and_grad(fun))(p) for fun in (ours, exact)), 1e-6)
