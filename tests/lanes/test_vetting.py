"""No result of `batched_switch` depends on a chunk, whatever its branches do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import branchax as bx
from tests.lanes.programs import by_where
from tests.support import Spy, assert_close, normal

KEY = jax.random.key(0)
W, X = normal(0, 96, 96) / 10, normal(1, 200, 96)
PRED = X[:, 0] > 0
every_strategy = pytest.mark.parametrize("strategy", ["auto", "compact", "select"])


def is_compacted(branch):
    return bx.explain(lambda x: bx.batched_cond(PRED, branch, jnp.negative, x), X)[1].compacted


NEED_THE_BATCH = {
    "noise": lambda w, x: jnp.tanh(x @ w) * jax.random.normal(KEY, x.shape),
    "batch mean": lambda w, x: jnp.tanh((x - x.mean(0)) @ w),
    "closed-over rows": lambda w, x: jnp.tanh(x @ w) * X,
}


@pytest.mark.parametrize("strategy", ["auto", "select"])
@pytest.mark.parametrize("name", NEED_THE_BATCH)
def test_a_branch_that_fails_the_proof_gets_the_full_batch(name, strategy):
    def loss(cond, w, x):
        branch = functools.partial(NEED_THE_BATCH[name], w)
        return jnp.sin(cond(PRED, branch, lambda x: x @ w, x)).sum()

    run = jax.jit(jax.value_and_grad(loss, (1, 2)), static_argnums=0)
    ours = functools.partial(bx.batched_cond, strategy=strategy)
    assert_close(run(ours, W, X), run(by_where, W, X), 1e-3)
    assert not is_compacted(functools.partial(NEED_THE_BATCH[name], W))


def test_what_is_proved_is_compacted():
    def counted(x):
        return lax.fori_loop(0, 1 + (x[1] > 0), lambda _, x: jnp.tanh(x @ W), x)

    assert is_compacted(lambda x: jax.nn.relu(x @ W) * x[jnp.arange(len(x)), x.argmax(1), None])
    assert is_compacted(bx.vmap(counted))


def test_a_noisy_branch_still_meets_no_other_lanes():
    def loss(w, x):
        noisy = lambda x: w * jnp.sqrt(x) * jax.random.normal(KEY, x.shape)  # noqa: E731
        return bx.batched_cond(x > 0, noisy, jnp.negative, x).sum()

    x = jnp.array([4.0, -1.0, 9.0])
    assert_close(
        jax.jit(jax.grad(loss))(1.0, x), jax.random.normal(KEY, (3,)) @ jnp.array([2, 0, 3])
    )


def test_an_inner_jit_does_not_mix_old_weights_with_new():
    box = {"w": W}
    layer = jax.jit(lambda x: jnp.tanh(x @ box["w"]))
    bx.batched_cond(PRED, layer, jnp.negative, X)
    box["w"], pred, x = 2 * W, PRED[:198], X[:198]  # At a new size, jit itself sees the new ones.
    expected = by_where(pred, lambda x: jnp.tanh(x @ box["w"]), jnp.negative, x)
    assert_close(bx.batched_cond(pred, layer, jnp.negative, x), expected, 1e-4)


@every_strategy
def test_a_callback_sees_exactly_its_own_lanes(strategy):
    def loss(w, count):
        def branch(x):
            logged = jax.custom_vjp(lambda x: x)
            logged.defvjp(lambda x: (x, x), lambda x, g: (g + 0 * backward(x),))
            return logged(x * w)

        pred = x < count
        y = bx.batched_cond(pred, branch, jnp.negative, x, strategy=strategy)
        return y.sum() + bx.batched_cond(pred, forward, jnp.negative, x, strategy=strategy).sum()

    x, forward, backward = jnp.arange(20.0), Spy(), Spy()
    gradient = jax.jit(jax.grad(loss))
    assert [gradient(1.0, count) for count in (0, 7)] == [0, 21]
    assert forward.rows.tolist() == backward.rows.tolist() == list(range(7))


def test_a_callback_with_a_result_is_given_one_row_at_a_time():
    def centred(x):
        return jax.pure_callback(lambda x: np.asarray(x) - np.mean(x), x, x)

    x = X[:9, :3]
    expected = by_where(x[:, 0] > 0, lambda x: x - x.mean(1, keepdims=True), jnp.negative, x)
    assert_close(bx.batched_cond(x[:, 0] > 0, centred, jnp.negative, x), expected)


@pytest.mark.parametrize("strategy", ["auto", "select"])
def test_hidden_lanes_add_nothing_to_a_gradient_however_steep_their_positions(strategy):
    @jax.jit
    @jax.grad
    def slope(w):
        def growing(x):
            return x * jnp.exp(w * jnp.arange(len(x))) + jnp.sqrt(w)

        pred, x = jnp.arange(64) < 4, jnp.ones(64)
        return bx.batched_cond(pred, growing, jnp.negative, x, strategy=strategy).sum()

    np.testing.assert_allclose(slope(1.0), np.arange(4) @ np.exp(np.arange(4)) + 2, 1e-6)
    assert np.isposinf(slope(0.0))


@every_strategy
def test_an_infinite_gradient_stays_infinite(strategy):
    def mapped(w):
        def per_lane(x):
            return lax.cond(x >= 0, lambda: jnp.sqrt(w + x).sum(), lambda: (x * w).sum())

        return bx.vmap(per_lane, strategy=strategy)(x).sum()

    def switched(w):
        return bx.batched_cond(
            x >= 0, lambda x: -jnp.sqrt(w + x), jnp.sin, x, strategy=strategy
        ).sum()

    x = jnp.array([0.0, 1.0, -1.0, -2.0, 0.0])
    assert np.isposinf(jax.jit(jax.grad(mapped))(jnp.zeros(32))).all()
    assert np.isneginf(jax.jit(jax.grad(switched))(0.0))
