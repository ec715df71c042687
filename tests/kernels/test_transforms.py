"""Under `kernels("always")`, `bx.vmap` composes with the rest of JAX as `jax.vmap` does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import branchax as bx
from tests.support import assert_close, normal, stablehlo

W, X = normal(0, 3, 3), normal(1, 4, 3)


def check(program, *args):
    """Compares `program(vmap, *args)` on kernels with the same in JAX."""
    with bx.kernels("always"):
        lowered = jax.jit(lambda *args: program(bx.vmap, *args)).lower(*args)
    assert "@branchax_" in lowered.as_text()
    assert_close(lowered.compile()(*args), jax.jit(lambda *xs: program(jax.vmap, *xs))(*args), 1e-4)


def branchy(w, x):
    def recurrent():
        return lax.scan(lambda h, y: (jnp.tanh(h * y + w[0]), None), x, x)[0]

    return lax.cond(x[0] > 0, lambda: jnp.sin(x @ w), recurrent)


def loss(vmap, w, x, lane=branchy):
    return jnp.sum(vmap(lane, (None, 0))(w, x) ** 2)


def test_forward_mode_through_a_loop():
    def lane(w, x):
        return lax.while_loop(lambda h: h @ h < 9, lambda h: 2 * h + branchy(w, h) / 9, x)

    check(lambda vmap, w, x: jax.jvp(vmap(lane, (None, 0)), (w, x), (w.T, -x)), W, X)


def test_reverse_mode_sums_over_lanes_for_shared_weights():
    check(jax.value_and_grad(loss, (1, 2)), W, X)


def test_gradient_of_weights_that_are_closed_over():
    check(jax.grad(lambda vmap, w: vmap(lambda x: branchy(w, x))(X).sum(), 1), W)


def test_gradients_inside_the_lane():
    check(lambda vmap, w, x: vmap(jax.jacrev(branchy), (None, 0))(w, x), W, X)


@pytest.mark.parametrize(
    ("outer", "inner"), [(jax.jacfwd, jax.grad), (jax.jacrev, jax.grad), (jax.grad, jax.jacfwd)]
)
def test_second_derivatives(outer, inner):
    check(lambda vmap, s: outer(inner(lambda s: loss(vmap, W * s, X + s)))(s), 0.3)


def test_integer_results_and_arguments_have_no_derivative():
    def total(vmap, x, i):
        picked, best = vmap(lambda x, i: (x[i] * x, jnp.argmax(x)))(x, i)
        return jnp.sum(picked * best[:, None])

    check(jax.grad(total, 1), X, jnp.array([0, 2, 1, 1]))


@jax.custom_vjp
def clipped(w, x):
    return jnp.sin(x @ w)


clipped.defvjp(
    lambda w, x: (jnp.sin(x @ w), (w, x)),
    lambda saved, g: (jnp.outer(saved[1], g), jnp.clip(saved[0] @ g, -0.1, 0.1)),
)


@jax.custom_jvp
def straight_through(w, x):
    return jnp.round(x @ w)


straight_through.defjvp(lambda p, t: (straight_through(*p), t[1] @ p[0] + jnp.sin(p[1]) @ t[0]))


@pytest.mark.parametrize("lane", [clipped, straight_through, jax.checkpoint(branchy)])
def test_a_lanes_own_rule_is_kept_to_second_order(lane):
    def derivatives(vmap, w, x):
        first = jax.grad(lambda w, x: loss(vmap, w, x, lane), (0, 1))
        return first(w, x), jax.grad(lambda w: sum(g.sum() for g in first(w, x)))(w)

    check(derivatives, W, X)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_gradient_under_scan(wrap):
    def total(vmap, w, x):
        step = wrap(lambda x, _: (vmap(branchy, (None, 0))(w, x), None))
        return lax.scan(step, x, length=3)[0].sum()

    check(jax.value_and_grad(total, (1, 2)), W, X)


def test_gradient_under_shard_map():
    def lane(w, x):
        return jnp.sin(x @ w)

    def total(vmap, w, x):
        mesh = jax.make_mesh((2,), ("lanes",), (AxisType.Auto,))
        specs = {"in_specs": (P(), P("lanes")), "out_specs": P("lanes")}
        return jnp.sum(jax.shard_map(vmap(lane, (None, 0)), mesh=mesh, **specs)(w, x) ** 2)

    check(jax.value_and_grad(total, (1, 2)), W, X)


def test_nested_vmaps_are_one_kernel():
    def nested(vmap, ws, x):
        inner = vmap(lambda w, x: vmap(jnp.multiply, (0, None))(branchy(w, x), x), (None, 0))
        return jax.vmap(vmap(inner, (0, None)), (None, 0))(ws, jnp.stack([x, -x]))

    ws = jnp.stack([W, W.T, -W])
    check(nested, ws, X)
    check(jax.grad(lambda *args: jnp.sum(nested(*args) ** 2), (1, 2)), ws, X)
    with bx.kernels("always"):
        assert stablehlo(lambda *args: nested(bx.vmap, *args), ws, X).count("@branchax_") == 1


OPTIONS = {
    "in_axes": lambda vmap: vmap(lambda d, y: d["a"] * d["b"] + y, ({"a": 1, "b": None}, -1))(
        {"a": X, "b": 2.0}, X + 1
    ),
    "out_axes": lambda vmap: vmap(
        lambda w, x: (x @ w, {"w": w * 2, "x": x}), (None, 0), (-1, {"w": None, "x": 0})
    )(W, X),
    "axis_size": lambda vmap: vmap(lambda w: w + 1, None, axis_size=3)(W),
    "keywords": lambda vmap: vmap(lambda x, *, y: x - y)(X, y=X[::-1]),
    "constant results": lambda vmap: vmap(lambda x: (x + 1, 2.5, None, np.arange(2), x[:0]))(X),
    "keys": lambda vmap: vmap(jax.random.split)(jax.random.split(jax.random.key(0), 3)),
    "one lane": lambda vmap: vmap(jnp.cumsum)(X[:1]),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_vmaps_options(name):
    check(OPTIONS[name])


def test_an_unmapped_result_that_depends_on_the_lane_is_refused():
    with bx.kernels("always"), pytest.raises(ValueError, match="out_axes"):
        bx.vmap(jnp.sin, out_axes=None)(X)


def test_no_lanes():
    with bx.kernels("always"):
        assert bx.vmap(branchy, (None, 0))(W, X[:0]).shape == (0, 3)


def test_weak_types_stay_weak():
    with bx.kernels("always"):
        weak, strong = bx.vmap(lambda a, b: (a * 2, a * b))(
            jnp.full(3, 1.0), jnp.ones(3, "float16")
        )
    assert (weak.weak_type, strong.weak_type, strong.dtype) == (True, False, "float16")
    assert weak.tolist() == [2, 2, 2]
