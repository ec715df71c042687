"""A loop never runs on a lane that did not take its branch, whichever rule batches that."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import branchax as bx
from branchax._lanes.loops import largest
from tests.support import Spy

X = jnp.array([jnp.inf, 8.0, jnp.inf, 2.0])


def halvings(x, spy=lambda x: x):
    """On infinity, this would never end. Here it stops after 99 steps."""

    def halve(state):
        return spy(state[0]) / 2, state[1] + 1

    return lax.while_loop(lambda s: (s[0] > 1) & (s[1] < 99), halve, (x, jnp.zeros_like(x, int)))[1]


def guarded(loop):
    return lambda x: lax.cond(jnp.isfinite(x), loop, lambda x: -1, x)


def with_a_rule(loop):
    """Its derivative rule runs the guarded loop too."""
    fun = jax.custom_jvp(lambda x: 1.0 * guarded(loop)(x))
    fun.defjvp(lambda primals, tangents: (1.0 * guarded(loop)(*primals), *tangents))
    return fun


PROGRAMS = {
    "plain": lambda loop: bx.vmap(guarded(loop)),
    "in a jit and a scan": lambda loop: bx.vmap(
        guarded(jax.jit(lambda x: lax.scan(lambda _, x: (None, loop(x)), None, x[None])[1][0]))
    ),
    "in custom_root": lambda loop: bx.vmap(
        guarded(
            lambda x: lax.custom_root(
                jnp.sin, x, lambda _, x: 1.0 * loop(x), lambda _, y: y
            ).astype(int)
        )
    ),
    "in another vmap": lambda loop: (
        lambda x: jax.vmap(bx.vmap(guarded(loop)))(jnp.stack([x, x + jnp.inf]))[0]
    ),
    "in a derivative rule": lambda loop: (
        lambda x: jax.jvp(bx.vmap(with_a_rule(loop)), (x,), (x,))[0]
    ),
    "in a rule in a jit": lambda loop: (
        lambda x: jax.jvp(bx.vmap(jax.jit(with_a_rule(loop))), (x,), (x,))[0]
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_with_a_callback_that_rules_out_compaction(name):
    spy = Spy()
    program = jax.jit(PROGRAMS[name](functools.partial(halvings, spy=spy)))
    assert program(X + jnp.inf).tolist() == [-1] * 4
    assert not spy.batches
    assert program(X).tolist() == [-1, 3, -1, 1]
    assert np.isfinite(spy.batches).all()


@pytest.mark.parametrize("lanes", [2, 500])
def test_a_cheap_branch_with_a_loop_is_a_switch(lanes):
    steps = bx.explain(bx.vmap(guarded(halvings)), jnp.ones(lanes))
    assert not any(step.kind == "cond" and "jax.vmap" in step.action for step in steps)


def test_a_collective_beside_the_loop_sees_every_lane():
    def branch(x):
        return halvings(x) + lax.psum(1 * jnp.isinf(x), "lanes")

    assert bx.vmap(guarded(branch), axis_name="lanes")(X).tolist() == [-1, 5, -1, 3]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_sharded_batch(kind):
    def most_steps(x):
        """Reports the longest loop of any lane, taken or not."""
        return largest(halvings(x))

    mesh = jax.make_mesh((2,), ("lanes",), (kind,))
    with jax.set_mesh(mesh):
        x = jax.device_put(X, NamedSharding(mesh, P("lanes")))
        assert jax.jit(bx.vmap(guarded(most_steps)))(x).tolist() == [-1, 3, -1, 3]
