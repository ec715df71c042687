"""Problems that need no option: small units, late transients, roots, and a state at rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from scipy.integrate import solve_ivp

import branchax as bx
from branchax import ode
from tests.support import stablehlo


@pytest.mark.parametrize("x64", [False, True])
def test_each_component_has_its_own_scale(x64):
    """A drug in molar units, beside a slow state of order 1 and one that holds only rounding."""
    ts = np.linspace(0, 24, 7)

    def plasma(k, dose):
        def f(t, y, _):
            nothing = (y[2] / 3 + y[2] / 7) * 2.1 - y[2]
            return [-k * y[0], k * y[0] - 0.1 * y[1], -0.01 * y[2], nothing]

        solution = ode.solve(f, jnp.stack([dose, 0, 1, 0]), ts)
        return solution.ys[1:, 1], solution.stats

    def exact(k, dose):
        return dose * k / (k - 0.1) * (jnp.exp(-0.1 * ts) - jnp.exp(-k * ts))[1:]

    with jax.enable_x64(x64):
        ours = jax.jit(
            lambda dose: jax.jvp(lambda k: plasma(k, dose), (1.5,), (1.0,), has_aux=True)
        )
        for dose in (1, 1e-8, 1e-14):
            *found, steps = ours(float(dose))
            wanted = jax.jvp(lambda k, dose=dose: exact(k, dose), (1.5,), (1.0,))
            np.testing.assert_allclose(found, wanted, 1e-3)
            assert sum(steps) < 120


def test_a_long_chain_that_starts_empty_borrows_a_scale():
    def steps(atol):
        def f(t, y, _):
            return jnp.pad(y[:-1], (1, 0)) - y

        solution = ode.solve(f, jnp.eye(40)[0], [0, 40], atol=atol)
        np.testing.assert_allclose(solution.ys[-1], scipy.stats.poisson.pmf(range(40), 40), 0, 1e-5)
        return sum(solution.stats)

    assert steps(None) < 4 * steps(1e-6)


@pytest.mark.optimised
def test_late_jumps_and_transients_in_float32():
    def stepped(start, height):
        # With no switch found, only small steps get past the jump.
        def f(y, t):
            return jnp.where(t >= start, height, 0) - y

        ts = jnp.stack([0, start + 3])
        return [ode.odeint(f, 0.0, ts, find_switches=x)[-1] / height for x in (False, True)]

    def fast(t, y, _):
        return [-1e4 * y[0], 1e4 * y[0] - 0.1 * y[1]]

    with jax.enable_x64(False):
        starts, heights = np.meshgrid([0.5, 1, 5, 20, 100, 1000], [1e-2, 1, 100])
        ends = jax.vmap(stepped)(starts.ravel(), heights.ravel())
        doses = ode.Doses([24], np.array([[100.0, 0]]))
        dosed = ode.solve(fast, jnp.zeros(2), [0, 28], doses=doses, method="stiff")
    np.testing.assert_allclose(ends, -np.expm1(-3), 1e-4)
    assert dosed.ys[-1, 1] == pytest.approx(100 * np.exp(-0.4), 1e-4)


def test_van_der_pol_in_float32():
    def f(t, y, _):
        return [y[1], 1000 * (1 - y[0] ** 2) * y[1] - y[0]]

    with jax.enable_x64(False):
        solution = ode.solve(f, jnp.array([2.0, 0]), [0, 2000], method="stiff")
    assert solution.ys[-1, 0] == pytest.approx(1.7061677, 1e-3)


def test_the_message_names_the_precision_where_it_is_the_limit():
    with jax.enable_x64(False):
        solution = ode.solve(lambda t, y, _: jnp.sin(30 * t), 0.0, [1e5, 2e5], max_steps=500)
    assert solution.status == ode.Status.LOW_PRECISION


@pytest.mark.parametrize(
    ("x64", "options"),
    [(False, {}), (True, {"sensitivity": "adjoint"}), (True, {"method": "stiff"})],
)
def test_powers_of_a_state_that_starts_at_zero(x64, options):
    """The second state grows as the cube of the time, so a step's stages stray below zero."""

    def ours(p):
        rate, exponent, start = p

        def f(t, y, _):
            return [rate, 3 * y[0] ** 2, y[0] ** exponent, jnp.sqrt(y[1])]

        return sum(ode.solve(f, [start, 0, 0, 0], [0, 1], **options).ys[2:])[-1]

    def exact(p):
        rate, exponent, start = p
        return rate**exponent / (exponent + 1) + rate / 2.5 + start * (rate ** (exponent - 1) + 1)

    with jax.enable_x64(x64):
        p = jnp.array([1.3, 0.8, 0])
        found, wanted = (jax.jit(jax.value_and_grad(fun))(p) for fun in (ours, exact))
        np.testing.assert_allclose(np.hstack(found), np.hstack(wanted), 1e-4)


def test_a_tank_fills_from_empty_or_drains_but_no_root_is_taken_of_a_negative_level():
    def solve(start, inflow):
        return ode.solve(lambda t, y, _: inflow - jnp.sqrt(y), start, [0, 5])

    solution = jax.vmap(solve)(jnp.array([0.0, 1, 1]), jnp.array([1.0, 0, -1]))
    filled = solve_ivp(lambda t, y: 1 - abs(y) ** 0.5, [0, 5], [0], rtol=1e-11, atol=1e-13).y[0, -1]
    np.testing.assert_allclose(solution.ys[:, -1], [filled, 0, np.nan], 1e-5, 1e-5)
    assert solution.status[2] == ode.Status.NON_FINITE


def test_the_adjoint_of_a_state_at_rest():
    ts = np.linspace(0, 48, 13)

    def response(effect):
        def f(t, y, _):
            return 10 * (1 + effect * jnp.exp(-0.1 * t)) - y

        return ode.solve(f, 10.0, ts, sensitivity="adjoint").ys.sum()

    def populations(a):
        def f(t, y, _):
            return a * y[0] - y[0] * y[1], y[0] * y[1] - a * y[1]

        ys = ode.solve(f, (1.0, 1.0), np.linspace(0, 10, 101), sensitivity="adjoint").ys
        return sum(map(jnp.sum, ys))

    exact = (10 / 0.9 * (np.exp(-0.1 * ts) - np.exp(-ts))).sum()
    assert jax.grad(response)(0.0) == pytest.approx(exact, 1e-4)
    assert jax.grad(populations)(1.0) == pytest.approx(212.7104, 1e-4)


@jax.enable_x64(False)  # A callback may run on a thread that has no such setting.
def test_the_adjoint_of_code_that_has_only_a_reverse_rule():
    @jax.custom_vjp
    def product(k, y):
        return jax.pure_callback(np.multiply, y, k, y)

    product.defvjp(lambda k, y: (product(k, y), (k, y)), lambda x, g: (g * x[1], g * x[0]))

    def final(k):
        return ode.solve(lambda t, y, _: 1 - product(k, y), 1.0, [0, 20], sensitivity="adjoint")

    assert jax.grad(lambda k: final(k).ys[-1])(1.0) == pytest.approx(np.expm1(-20), 1e-4)


@pytest.mark.parametrize(
    ("platform", "setting", "wanted"),
    [("cuda", None, "HIGHEST"), ("cuda", "tensorfloat32", "HIGH"), ("cpu", None, "DEFAULT")],
)
def test_a_gpus_matrix_products_have_full_precision_unless_the_user_chose(
    platform, setting, wanted
):
    def final(matrix):
        return ode.solve(jax.jit(lambda t, y, a: a @ y), jnp.ones(3), [0, 1], matrix).ys[-1].sum()

    with jax.enable_x64(False), jax.default_matmul_precision(setting), bx.kernels("never"):
        text = stablehlo(jax.grad(final), jnp.eye(3), platform=platform)
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all(f"precision = [{wanted}, {wanted}]" in line for line in products)
