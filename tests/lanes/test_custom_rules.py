"""Custom derivative rules in a compacted branch act as they do under `jax.vmap`."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import branchax as bx
from tests.lanes.programs import W, X, branchy, by_where, check, compact, over_x, total
from tests.support import Spy, assert_close, normal


def scaled_by(closed_over, slope=0.5):
    @jax.custom_vjp
    def scale(x):
        return x * closed_over

    scale.defvjp(lambda x: (scale(x), None), lambda _, g: (g * slope,))
    return scale


def test_a_custom_vjp_that_closes_over_a_value_in_a_branch():
    def per_lane(w, x):
        return lax.cond(x[0] > 0, lambda: scaled_by(jnp.sin(x @ w))(x), lambda: x)

    check(over_x(per_lane), W, X)


@pytest.mark.parametrize("order", ["grad of vmap", "vmap of grad"])
def test_derivatives_of_a_custom_vjp_that_closes_over_a_traced_value(order):
    def gradient(vmap, w, x):
        scale = scaled_by(jnp.cos(w[0]), jnp.sin(w[0]))

        def fun(w, x):
            return lax.cond(x[0] > 0, lambda: scale(jnp.sqrt(x[0]) * w[1]), lambda: x @ w)

        if order == "grad of vmap":
            return jax.grad(total(vmap(fun, (None, 0))))(w, x)
        return vmap(jax.grad(total(fun)), (None, 0))(w, x)

    assert_close(*(jax.jit(gradient, static_argnums=0)(v, W, X) for v in (compact, jax.vmap)), 1e-4)


def test_a_custom_vjp_that_closes_over_a_lanes_value_outside_a_branch():
    def fun(w, x):
        return scaled_by(jnp.cos(x))(branchy(w, x))

    check(lambda vmap, w, x: jax.grad(total(vmap(fun, (None, 0))))(w, x), W, X)


def identity(forward=lambda x: x, backward=lambda g: g):
    fun = jax.custom_vjp(lambda x: x)
    fun.defvjp(lambda x: (forward(x), None), lambda _, g: (backward(g),))
    return fun


def loss(vmap, activation, w):
    def per_lane(x):
        return lax.cond(x[0] > 0, lambda: activation(x @ w), lambda: x)

    return jnp.sum(vmap(per_lane)(X) ** 2)


def test_the_value_under_a_derivative_is_the_rules():
    doubling = jax.custom_jvp(lambda x: x)
    doubling.defjvp(lambda primals, tangents: (2 * primals[0], tangents[0]))
    for activation in (doubling, identity(forward=lambda x: 2 * x)):
        check(lambda vmap, w, f=activation: jax.value_and_grad(loss, 2)(vmap, f, w), W)


def test_hessian_through_a_custom_vjp():
    check(lambda vmap, w: jax.hessian(loss, 2)(vmap, identity(backward=lambda g: 2 * g), w), W)


add_one = identity(backward=lambda g: g + 1)
ACTIVATIONS = {
    "normalises": lambda w: identity(backward=lambda g: g / jnp.linalg.norm(g)),
    "adds": lambda w: identity(backward=lambda g: g + 1),
    "adds, with closures": lambda w: identity(lambda x: x * w[0], lambda g: g + w[1]),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_padding_adds_nothing_through_a_backward_rule(name):
    check(lambda vmap, w: jax.grad(loss, 2)(vmap, ACTIVATIONS[name](w), w), W)


@pytest.mark.parametrize("strategy", ["compact", "select"])
def test_padding_adds_nothing_in_batched_switch(strategy):
    def total_of(w):
        branches = (lambda x: add_one(x * w)), jnp.sin
        return bx.batched_cond(X[:, 0] > 0, *branches, X, strategy=strategy).sum()

    assert_close(jax.jit(jax.grad(total_of))(1.0), 2 * X[X[:, 0] > 0].sum())


def noisy(x):
    return x * jnp.cos(jnp.arange(len(x)))[:, None]


@pytest.mark.parametrize(
    "layer",
    [
        lambda w, x: add_one(x @ w),
        lambda w, x: identity(backward=lambda g: g / abs(g))(w.T @ x.T).T,
        jax.jit(jax.checkpoint(lambda w, x: add_one(x @ w))),
        lambda w, x: lax.scan(lambda x, _: (add_one(x), None), x @ w, length=2)[0],
    ],
    ids=["adds", "normalises columns", "checkpoint", "scan"],
)
def test_a_rule_on_the_full_batch_counts_only_its_own_rows(layer):
    def switched(w, x):
        return bx.batched_cond(X[:, 0] > 0, lambda x: noisy(layer(w, x)), jnp.sin, x)

    def mapped(w, x):
        def per_lane(i, pred, x):
            return lax.cond(pred, lambda x: layer(w, x[None])[0] * jnp.cos(i), jnp.sin, x)

        return jax.vmap(per_lane)(jnp.arange(len(x)), X[:, 0] > 0, x)

    assert_close(*(jax.jit(jax.grad(total(f), (0, 1)))(W, X) for f in (switched, mapped)), 1e-4)


def test_a_rule_that_sums_other_rows_into_a_weight_gives_nan():
    @jax.jit
    def gradient(pred, offset):
        product = jax.custom_vjp(lambda w, x, offset: x @ w)
        product.defvjp(
            lambda w, x, offset: (x @ w, (x, offset)),
            lambda saved, g: (saved[0].T @ (g + saved[1]), None, None),
        )
        cond = lambda w: bx.batched_cond(pred, lambda x: product(w, x, offset), jnp.sin, X)  # noqa: E731
        return jax.grad(lambda w: cond(w).sum())(W)

    some, every = X[:, 0] > 0, jnp.ones(len(X), bool)
    assert jnp.isnan(gradient(some, 1.0)).all()
    assert_close(gradient(some, 0.0), X[some].T @ jnp.ones_like(X[some]))
    assert_close(gradient(every, 1.0), X.T @ jnp.full_like(X, 2))


clipped = identity(backward=lambda g: jnp.clip(g, -0.1, 0.1))
every_strategy = pytest.mark.parametrize("strategy", ["auto", "compact", "select"])


@every_strategy
def test_a_rule_on_a_shared_weight_runs_in_each_lane(strategy):
    def per_lane(w, x):
        return lax.cond(x[0] > 0, lambda: jnp.tanh(x @ clipped(w)).sum(), x.sum)

    w, x = normal(0, 8, 8), normal(1, 50, 8)
    mapped = bx.vmap(per_lane, (None, 0), strategy=strategy)
    by_lane = lax.map(lambda x: jax.grad(per_lane)(w, x), x).sum(0)
    assert_close(jax.jit(jax.grad(lambda w: mapped(w, x).sum()))(w), by_lane)


@every_strategy
def test_a_rule_on_a_shared_weight_runs_once_in_batched_switch(strategy):
    def gradient(cond):
        return jax.jit(
            jax.grad(lambda w: cond(x[:, 0] > 0, lambda x: x @ clipped(w), jnp.sin, x).sum())
        )

    x = normal(1, 50, 3) / 20
    ours = functools.partial(bx.batched_cond, strategy=strategy)
    assert_close(gradient(ours)(W), gradient(by_where)(W))


def test_a_backward_rule_that_mixes_lanes_in_batched_switch():
    def gradient(cond):
        branch = identity(backward=lambda g: g / jnp.linalg.norm(g))
        return jax.jit(jax.grad(lambda x: cond(x[:, 0] > 0, branch, jnp.sin, x).sum()))(X)

    assert_close(gradient(bx.batched_cond), gradient(by_where))


def in_a_tangent(change):
    fun = jax.custom_jvp(lambda x: x)
    fun.defjvp(lambda primals, tangents: (fun(*primals), change(primals[0]) * tangents[0]))
    return fun


averaged = jax.custom_batching.custom_vmap(lambda g: g)
averaged.def_vmap(lambda size, batched, g: (g / size, True))

ACROSS_LANES = {
    "custom_vmap": identity(backward=averaged),
    "psum": in_a_tangent(lambda x: lax.psum(x, "lanes")),
    "random_": in_a_tangent(
        lambda x: jax.random.normal(jax.random.key(x[0].astype(int), impl="rbg"))
    ),
}


@pytest.mark.parametrize("name", ACROSS_LANES)
def test_a_rule_that_looks_across_lanes_takes_jaxs(name):
    def gradient(vmap):
        named = functools.partial(vmap, axis_name="lanes")
        return jax.grad(functools.partial(loss, named, ACROSS_LANES[name]))

    assert name in str(bx.explain(gradient(compact), W))
    assert_close(*(jax.jit(gradient(vmap))(W) for vmap in (compact, jax.vmap)), 1e-4)


def test_a_loop_whose_rule_looks_across_lanes():
    def tangents(vmap):
        def per_lane(x):
            return lax.fori_loop(0, 1 + (x[0] > 1), lambda _, x: ACROSS_LANES["psum"](x), x)

        return jax.jit(lambda x: jax.jvp(vmap(per_lane, axis_name="lanes"), (x,), (x,)))(X)

    assert_close(tangents(compact), tangents(jax.vmap), 1e-4)


def test_a_branch_with_no_lane_does_not_run_for_a_rule_with_a_closure():
    spy = Spy()

    def total_of(x, scale):
        unused = identity(forward=lambda x: spy(x) * scale)
        return bx.batched_cond(x[:, 0] > 9, unused, jnp.sin, x).sum()

    assert_close(jax.jit(jax.grad(total_of))(X, 2.0), jnp.cos(X))
    assert not spy.batches
