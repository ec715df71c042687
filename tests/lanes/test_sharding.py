"""Compaction stays in a shard, and is left out where the compiler splits the batch."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import branchax as bx
from tests.lanes.programs import W, X, branchy, check, compact, total
from tests.support import as_for_users, assert_close, normal


def mesh_of(kind, size=2):
    return jax.make_mesh((size,), ("lanes",), (kind,), devices=jax.devices()[:size])


def collectives_in(fun, *args):
    text = as_for_users(jax.jit(fun).lower(*args)).as_text()
    return re.findall(r" (all-gather|all-reduce|all-to-all|collective-permute)\(", text)


def test_under_shard_map():
    def sharded(vmap, fun):
        def padded(w, x):  # Stock JAX wants each branch's result to vary as the others do.
            return fun(lax.pcast(w, "lanes", to="varying"), x)

        specs = {"in_specs": (P(), P("lanes")), "out_specs": P("lanes")}
        return jax.shard_map(vmap(padded, (None, 0)), mesh=mesh_of(AxisType.Auto), **specs)

    def fun(w, x):
        iterate = lambda h: h + jnp.abs(branchy(w, h)) + 0.1  # noqa: E731
        return lax.while_loop(lambda h: h[0] < 2, iterate, x)

    x = normal(0, 40, 3)
    check(lambda vmap, w, x: sharded(vmap, fun)(w, x), W, x)
    check(lambda vmap, w, x: jax.grad(total(sharded(vmap, branchy)))(w, x), W, x)
    assert not collectives_in(sharded(compact, fun), W, x)


def test_replicated_weights_in_a_branch_under_shard_map():
    def fun(w, x):
        return lax.cond(x[0] > 0, lambda: jnp.tanh(x @ w), lambda: x)

    specs = {"in_specs": (P(), P("lanes")), "out_specs": P("lanes")}
    sharded = jax.shard_map(compact(fun, (None, 0)), mesh=mesh_of(AxisType.Auto), **specs)
    gradients = (jax.grad(total(f), (0, 1)) for f in (sharded, jax.vmap(fun, (None, 0))))
    assert_close(*(jax.jit(gradient)(W, normal(0, 40, 3)) for gradient in gradients), 1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_batch_sharded_another_way_gains_no_collectives(kind):
    def fun(x):
        return lax.cond(x[0] > 0, jnp.sin, jnp.cos, x)

    x = jax.device_put(normal(0, 40, 3), NamedSharding(mesh_of(kind), P("lanes")))
    assert_close(jax.jit(compact(fun))(x), jax.vmap(fun)(x))
    assert not collectives_in(compact(fun), x)
    assert not collectives_in(lambda x: bx.batched_cond(x[:, 0] > 0, jnp.sin, jnp.cos, x), x)


def in_shards(fun, **options):
    specs = {"in_specs": (P(), P("lanes")), "out_specs": P("lanes")}
    return jax.shard_map(fun, mesh=mesh_of(AxisType.Auto), **specs, **options)


@pytest.mark.parametrize("size", [1, 200])
def test_a_carry_that_is_typed_as_replicated(size):
    def count(w, x):
        state = jnp.zeros(size), x[0]
        return lax.while_loop(lambda s: s[1] < 2, lambda s: (s[0] + 1, s[1] + 0.5), state)[0]

    check(lambda vmap, w, x: in_shards(vmap(count, (None, 0)))(w, x), W, X[:10])


def test_a_rule_that_closes_over_a_tracer_sums_over_shards_once():
    def layer(w, x):
        slope, scale = lax.stop_gradient(w[0]), jax.custom_jvp(lambda y: y)
        scale.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
        return bx.batched_cond(x[:, 0] > 0, lambda x: scale(x @ w), jnp.sin, x)

    assert_close(*(jax.jit(jax.grad(total(f)))(W, X[:10]) for f in (in_shards(layer), layer)))


def test_a_sum_over_shards_in_a_backward_pass():
    synced = jax.custom_vjp(lambda x: x)
    synced.defvjp(
        lambda x: (x, None), lambda _, g: (lax.pcast(lax.psum(g, "lanes"), "lanes", to="varying"),)
    )

    def gradient(fun):
        return jax.jit(jax.grad(total(in_shards(fun)), 1))(W, X[:10])

    def per_lane(w, x):
        return lax.cond(x[0] > 0, synced, jnp.sin, x)

    assert_close(*(gradient(vmap(per_lane, (None, 0))) for vmap in (compact, jax.vmap)))

    def switched(strategy, w, x):
        return bx.batched_cond(x[:, 0] > 0, synced, jnp.sin, x, strategy=strategy)

    expected = gradient(lambda w, x: jnp.where(x[:, :1] > 0, synced(x), jnp.sin(x)))
    for strategy in "auto", "compact":
        assert_close(gradient(functools.partial(switched, strategy)), expected)


@pytest.mark.parametrize("devices", [1, 2])
def test_an_explicit_mesh(devices):
    def results(w, x):
        def doubled(x):
            return lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, 2 * s[1]), (0, x))[1]

        def switched(w):
            y = bx.batched_cond(x[:, 0] > 0, doubled, lambda x: x * w, x, strategy="compact")
            return y.sum()

        mapped = compact(lambda x: lax.while_loop(lambda x: x[0] < 2, jnp.exp, x))(x)
        return mapped, jax.value_and_grad(switched)(w)

    expected, mesh = jax.jit(results)(3.0, X[:10]), mesh_of(AxisType.Explicit, devices)
    x = jax.device_put(X[:10], NamedSharding(mesh, P("lanes")))
    with jax.set_mesh(mesh):
        actual = jax.jit(results)(3.0, x)
    assert_close(actual, expected)


@pytest.mark.parametrize("spec", [P(None, "lanes"), P("lanes")])
def test_a_switch_where_an_explicit_mesh_splits_either_axis(spec):
    def results(is_true, x):
        y, pull_back = jax.vjp(lambda x: bx.batched_cond(is_true, jnp.sin, jnp.square, x), x)
        return y, *pull_back(y)

    is_true, x = X[:6, 0] > 0, normal(0, 6, 4)
    y = jnp.where(is_true[:, None], jnp.sin(x), x * x)
    expected = y, y * jnp.where(is_true[:, None], jnp.cos(x), 2 * x)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        actual = jax.jit(results)(jax.device_put(is_true, P(spec[0])), jax.device_put(x, spec))
    assert_close(actual, expected)
