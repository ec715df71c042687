"""What cannot be kept equal takes JAX's own rule."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

import branchax as bx
from tests.support import Spy, assert_close, normal

X = normal(0, 19)

centre_p = Primitive("centre")
centre_p.def_abstract_eval(lambda x: x)
batching.fancy_primitive_batchers[centre_p] = lambda _, xs, dims: (xs[0] - xs[0].mean(), dims[0])
mlir.register_lowering(centre_p, lambda ctx, x: [x])


@jax.custom_batching.custom_vmap
def rolled(x):
    return x


rolled.def_vmap(lambda size, batched, x: (jnp.roll(x, 1), True))

OBSTACLES = {
    "psum": lambda x: x - lax.pmean(x, "lanes"),
    "axis_index": lambda x: x + lax.axis_index("lanes"),
    "pure_callback": lambda x: jax.pure_callback(np.flip, x, x, vmap_method="broadcast_all"),
    "random_": lambda x: jax.random.normal(jax.random.key((9 * x).astype(int), impl="rbg")),
    "centre": centre_p.bind,
    "custom_vmap_call": rolled,
}


def in_branch(operation):
    return lambda x: lax.cond(x > 0, jax.jit(operation), jnp.cos, x)


def in_loop(operation):
    return lambda x: lax.fori_loop(0, (3 * x).astype(int), lambda _, y: operation(y), x)


@pytest.mark.parametrize("place", [in_branch, in_loop])
@pytest.mark.parametrize("name", OBSTACLES)
def test_takes_jaxs_rule(name, place):
    fun = place(OBSTACLES[name])
    ours = bx.vmap(fun, axis_name="lanes", strategy="compact")
    (step,) = bx.explain(ours, X)
    assert not step.compacted
    assert name in step.reason
    assert_close(jax.jit(ours)(X), jax.jit(jax.vmap(fun, axis_name="lanes"))(X))


@pytest.mark.parametrize("place", [in_branch, in_loop])
def test_effects_fire_as_under_jax_vmap(place):
    def seen(vmap):
        spy = Spy()
        jax.jit(vmap(place(spy)))(X)
        return np.sort(spy.batches)

    np.testing.assert_array_equal(
        seen(functools.partial(bx.vmap, strategy="compact")), seen(jax.vmap)
    )


def test_a_collective_in_a_backward_pass():
    synced = jax.custom_vjp(lambda x: x)
    synced.defvjp(lambda x: (x, None), lambda _, g: (lax.psum(g, "lanes"),))

    def gradient(vmap):
        return jax.grad(lambda x: vmap(in_branch(synced), axis_name="lanes")(x).sum())(X)

    assert_close(gradient(functools.partial(bx.vmap, strategy="compact")), gradient(jax.vmap))


def test_symbolic_shapes():
    def fun(x):
        return lax.while_loop(lambda x: x[0] < 2, jnp.exp, lax.cond(x[0] > 0, jnp.sin, jnp.cos, x))

    x = normal(0, 5, 3)
    for shape in ("lanes, 3", "5, width"):
        spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), x.dtype)
        exported = jax.export.export(jax.jit(bx.vmap(fun, strategy="compact")))(spec)
        assert_close(exported.call(x), jax.vmap(fun)(x))
        with pytest.raises(TypeError, match="need fixed shapes"):
            jax.eval_shape(lambda x: bx.batched_cond(x[:, 0], jnp.sin, jnp.cos, x), spec)


def test_a_branch_inside_one_that_is_left_is_still_compacted():
    fun = in_branch(lambda x: lax.psum(in_branch(jnp.sin)(x - 1), "lanes"))
    ours = bx.vmap(fun, axis_name="lanes", strategy="compact")
    assert {step.compacted for step in bx.explain(ours, X)} == {False, True}
    assert_close(jax.jit(ours)(X), jax.vmap(fun, axis_name="lanes")(X))
