"""JAX's tools for debugging see into our primitives, and eager calls leave nothing behind."""

import gc
import weakref

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import checkify

import branchax as bx
from branchax._lanes.kernel_choice import KernelRequest
from branchax._lanes.lane_function import lane_map
from branchax._lanes.rows import put_rows
from tests.support import Spy, assert_close, normal, stablehlo

X = normal(0, 40, 4)


def by_vmap(fun, x):
    per_lane = lambda x: lax.cond(x[0] > 0, fun, lambda x: x, x)  # noqa: E731
    return bx.vmap(per_lane, strategy="compact")(x)


def by_switch(fun, x):
    return bx.batched_cond(x[:, 0] > 0, jax.vmap(fun), lambda x: x, x, strategy="compact")


def by_nested(fun, x):
    return bx.nested(jax.vmap(fun))(x)


def by_loop(fun, x):
    per_lane = lambda x: lax.fori_loop(0, 1 + (x[0] > 0), lambda _, x: fun(x), x)  # noqa: E731
    return bx.vmap(per_lane, strategy="compact")(x)


def by_recurrence(fun, x):
    return bx.linear_recurrence(0.0, x.at[0].set(jnp.inf))


def by_scan(fun, x):
    return bx.associative_scan(jnp.multiply, x.at[0].set(jnp.inf).at[1].set(0))


def error_of(fun, errors):
    jitted = jax.jit(fun)
    jitted.trace(X)  # `checkify` gets this trace, which was made without it.
    return jax.jit(checkify.checkify(jitted, errors))(X)[0].get()


@pytest.mark.parametrize("call", [by_vmap, by_switch, by_nested])
def test_checkify_finds_an_index_out_of_bounds(call):
    def fun(x):
        return call(lambda x: x * x[4 + (x[1] > 0)], x)

    assert "out-of-bounds" in error_of(fun, checkify.index_checks)


@pytest.mark.parametrize("call", [by_vmap, by_switch, by_recurrence, by_scan])
def test_checkify_finds_a_nan(call):
    assert "nan" in error_of(lambda x: call(jnp.log, x), checkify.nan_checks)


def test_checkify_finds_a_nan_in_a_gradient():
    gradient = jax.grad(lambda x: by_vmap(lambda x: jnp.sqrt(0 * x), x).sum())
    assert "nan" in error_of(gradient, checkify.nan_checks)


@pytest.mark.parametrize("call", [by_vmap, by_switch])
def test_checkify_blames_no_branch_for_anothers_lanes(call):
    assert error_of(lambda x: call(lambda x: x * jnp.log(x[0]), x), checkify.all_checks) is None


def positive(column):
    def checked(x):
        checkify.check((x[..., column] > 0).all(), "not positive")
        return x * x

    return checked


@pytest.mark.parametrize("call", [by_switch, by_nested])
def test_a_users_check(call):
    gradient = jax.grad(lambda x: call(positive(1), x).sum())
    assert "not positive" in error_of(gradient, checkify.user_checks)
    with pytest.raises(checkify.JaxRuntimeError, match="not positive"):
        call(positive(1), X)


def test_a_users_check_in_a_branch_sees_its_own_lanes():
    error, y = jax.jit(checkify.checkify(lambda x: by_switch(positive(0), x)))(X)
    assert error.get() is None
    assert_close(y, jnp.where(X[:, :1] > 0, X * X, X))


@pytest.mark.parametrize("call", [by_switch, by_nested])
def test_checkify_sees_past_a_callback_and_does_not_repeat_it(call):
    def fun(x):
        logged = lambda x: jax.jit(spy)(x) * x[4 + (x[1] > 0)]  # noqa: E731
        return call(logged, abs(x))

    spy = Spy()
    assert "out-of-bounds" in error_of(fun, checkify.index_checks)
    assert spy.rows.size == X.size


def test_checkify_sees_the_plain_path_of_a_kernel_but_not_our_own_indexing():
    def walk(x, i):
        dropped = put_rows(x, jnp.int32(9), 0.0)  # Ours, and out of range on purpose.
        return dropped[i] + 6 // (5 - i)

    def run(i):
        return lane_map(walk, X[:2], i, plain=jax.vmap(walk), request=KernelRequest("walk", "auto"))

    def error(checks, i):
        return jax.jit(checkify.checkify(jax.vmap(run), checks))(jnp.array([[0, 1], [i, 2]]))[
            0
        ].get()

    assert error(checkify.index_checks, 3) is None
    assert "out-of-bounds" in error(checkify.index_checks, 4)
    assert "division by zero" in error(checkify.div_checks, 5)


def test_what_checkify_is_shown_is_not_compiled():
    text = stablehlo(lambda x: by_vmap(lambda x: by_switch(jnp.tan, x[None])[0], x), X)
    assert text.count("stablehlo.tan") == 1


@pytest.mark.parametrize("call", [by_vmap, by_switch, by_nested, by_loop, by_recurrence, by_scan])
def test_debug_nans_reports_the_nan(call):
    message = "log" if call in (by_vmap, by_switch, by_nested) else "nan"
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=message):
        call(jnp.log, X)


@pytest.mark.parametrize("call", [by_vmap, by_switch, by_nested, by_loop])
def test_an_eager_call_keeps_no_array_alive(call):
    def run():
        w = normal(1, 4, 4)
        call(jax.jit(lambda x: x @ w), X).block_until_ready()
        return weakref.ref(w)

    weights = run()
    while gc.collect() and weights() is not None:  # A cache lets go only after its key has gone.
        pass
    assert weights() is None
