import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import branchax as bx
from tests.support import assert_close, normal


def powers(a, b):
    return jnp.stack([a**2 + b**2, a**3 + b**3])


PLACES = {
    "both inside": lambda a, b: bx.nested(powers)(a, b),
    "both outside": lambda a, b: bx.nested(lambda: powers(a, b))(),
    "one of each": lambda a, b: bx.nested(lambda b: powers(a, b))(b),
    "double": lambda a, b: bx.nested(bx.nested(powers))(a, b),
    "two levels": lambda a, b: bx.nested(lambda a: bx.nested(lambda b: powers(a, b))(b))(a),
    "outside both levels": lambda a, b: bx.nested(bx.nested(lambda: powers(a, b)))(),
    "repeated": lambda a, b: sum(bx.nested(lambda b: powers(a, b))(b) for _ in range(3)) / 3,
}


@pytest.mark.parametrize("place", PLACES)
def test_wherever_the_values_live(place):
    fun, a, b = PLACES[place], 2.0, 3.0
    np.testing.assert_allclose(fun(a, b), [13, 35], 1e-6)
    for mode in (jax.jacfwd, jax.jacrev):
        np.testing.assert_allclose(mode(fun, (0, 1))(a, b), [[4, 12], [6, 27]], 1e-6)
    # With `a` used again outside, before and after.
    again = jax.grad(lambda a: a * fun(jnp.sin(a), b)[1] + a)(a)
    assert_close(again, jax.grad(lambda a: a * powers(jnp.sin(a), b)[1] + a)(a))


def root(a):
    return lax.while_loop(lambda x: abs(x * x - a) > 1e-6 * a, lambda x: (x + a / x) / 2, a + 1)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_second_derivatives_through_a_loop_in_a_scan(outer, inner):
    def twice(a):
        return lax.scan(lambda x, _: (bx.nested(root)(x), None), a, length=2)[0]

    np.testing.assert_allclose(outer(inner(twice))(5.0), -3 / 16 * 5**-1.75, 1e-4)


def test_reverse_mode_stores_only_the_jacobian():
    def iterate(w):
        return lax.fori_loop(0, 10_000, lambda _, x: jnp.tanh(w * x + 1), jnp.ones(3))

    _, pull = jax.vjp(bx.nested(iterate), 0.5)
    assert sum(x.size for x in jax.tree.leaves(pull)) == 3
    assert_close(pull(jnp.ones(3))[0], jax.jacfwd(iterate)(0.5).sum())


def test_only_differentiated_values_count():
    table, unused = normal(0, 5000), normal(1, 5000)

    @jax.jit
    def loss(a, table, unused, count):
        def inner(unused):
            jnp.sin(unused)
            return lax.fori_loop(0, count, lambda i, x: x * a + table[i], 0.0)

        return bx.nested(inner, max_jacobian_size=2)(unused)

    to_a, to_unused = jax.grad(loss, (0, 2))(2.0, table, unused, 3)
    assert_close(to_a, 4 * table[0] + table[1])
    assert not to_unused.any()
    with pytest.raises(ValueError, match=r"1 numbers in 5,000.*max_jacobian_size is 2\. Raise"):
        jax.grad(loss, 1)(2.0, table, unused, 3)


def test_any_pytree_in_and_out():
    def fun(x, *, name, key):
        z = x["z"] * x["z"].conj() * x["r"][0] + x["z"] ** 2
        return {
            "z": z,
            "count": (x["r"] > 0).sum(),
            "name": name,
            "key": jax.random.fold_in(key, 1),
        }

    def loss(x, wrap):
        out = wrap(fun)(x, name="text", key=jax.random.key(0))
        assert out["name"] == "text"
        return abs(out["z"]).sum() * out["count"] + jax.random.normal(out["key"])

    x = {"z": jnp.array([1 + 2j, 3 - 1j]), "r": jnp.array([0.5, -1.0]), "empty": jnp.zeros(0)}
    assert_close(jax.value_and_grad(loss)(x, bx.nested), jax.value_and_grad(loss)(x, lambda f: f))


@pytest.mark.parametrize("vmap", [jax.vmap, bx.vmap])
def test_a_batch_has_a_jacobian_for_each_lane(vmap):
    xs = jnp.linspace(1, 50, 200).reshape(2, 100)

    def loss(w, xs, root):
        return vmap(vmap(lambda x: root(w * x)), 1)(xs).sum()

    small = bx.nested(root, max_jacobian_size=2)
    expected = jax.grad(loss, (0, 1))(2.0, xs, jnp.sqrt)
    assert_close(jax.jit(jax.grad(loss, (0, 1)), static_argnums=2)(2.0, xs, small), expected, 1e-4)
    assert_close(vmap(jax.grad(small))(xs[0]), 0.5 / jnp.sqrt(xs[0]), 1e-4)


def test_shared_parameters_under_shard_map():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    xs = jnp.array([1.0, 2.0, 300.0, 4000.0])

    def loss(w):
        def shard(w, xs):
            return jax.vmap(bx.nested(lambda x: root(w * x)))(xs)

        return jax.shard_map(shard, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))(
            w, xs
        ).sum()

    total = jnp.sqrt(xs).sum()
    assert_close(jax.jit(jax.grad(loss))(4.0), total / 4, 1e-4)
    assert_close(jax.jit(jax.grad(jax.grad(loss)))(4.0), -total / 32, 1e-4)


def test_explicit_sharding_and_strict_checks():
    def loss(w, xs, wrap):
        ys = wrap(lambda: jnp.sin(w * xs))()
        assert jax.typeof(ys).sharding.spec == P("x")
        return jax.vmap(wrap(lambda y: w * y))(ys).sum()

    gradient = jax.jit(jax.grad(loss, (0, 1)), static_argnums=2)
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh), jax.numpy_rank_promotion("raise"), jax.checking_leaks():
        xs = jax.device_put(jnp.arange(4.0), P("x"))
        assert_close(gradient(2.0, xs, bx.nested), gradient(2.0, xs, lambda f: f))


def test_an_inner_gradient_leaves_the_outer_one_alone():
    def outer(x):
        return x * jax.grad(bx.nested(lambda y: x * y + x + y))(1.0)

    assert jax.grad(outer)(3.0) == 7


def test_an_inner_custom_vjp_is_refused_only_if_it_is_differentiated():
    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))
    fun = bx.nested(lambda a, b: a * jax.jit(double)(b))
    assert jax.grad(fun)(1.0, jnp.array(3.0)) == 6
    with pytest.raises(TypeError, match=r"nested differentiates in forward mode.*custom_jvp"):
        jax.grad(fun, 1)(1.0, 3.0)


def test_a_collective_is_refused():
    with pytest.raises(ValueError, match=r"collective `psum` at .*test_nested\.py"):
        jax.vmap(bx.nested(lambda x: lax.psum(x, "i")), axis_name="i")(jnp.ones(2))
    inside = bx.nested(jax.vmap(lambda x: x * lax.psum(x, "i"), axis_name="i"))
    assert_close(jax.jacrev(inside)(jnp.ones(2)), jnp.array([[3.0, 1], [1, 3]]))


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_an_infinite_slope_stays_with_its_own_input(mode):
    def fun(v):
        looped = lax.fori_loop(0, 1, lambda _, x: jax.jit(jnp.sqrt)(x), v[0])
        steep = jnp.array([-jnp.inf, 0, 5]) @ (v + 1)
        return jnp.stack([looped + 3 * v[1], jnp.log(v[0]) + v[2], v[1] * v[2], steep])

    expected = [[np.inf, 3, 0], [np.inf, 0, 1], [0, 2, 1], [-np.inf, 0, 5]]
    assert jax.jit(mode(bx.nested(fun)))(jnp.array([0.0, 1, 2])).tolist() == expected


def test_a_tangent_that_is_zero_still_has_a_derivative():
    def fun(v):
        return jnp.sin(v[0] * v[0]) + jnp.sqrt(v[1])

    hessian = jax.jit(jax.hessian(bx.nested(fun)))(jnp.zeros(2))
    assert hessian.tolist() == [[2, 0], [0, -np.inf]]


def test_a_divisor_whose_reciprocal_is_out_of_range():
    np.testing.assert_allclose(jax.grad(bx.nested(lambda x: jnp.log(jnp.exp(x))))(88.0), 1, 1e-6)
    slope = jax.grad(bx.nested(lambda x: jnp.log(x * 2**-10)))(jnp.float16(2**-7))
    assert slope == 2**7


def test_a_fixed_point_by_custom_root():
    def cube_root(a):
        def newton(residual, x):
            step = lambda x: x - residual(x) / (3 * x * x)  # noqa: E731
            return lax.while_loop(lambda x: abs(residual(x)) > 1e-6 * a, step, x)

        return lax.custom_root(lambda x: x**3 - a, 1.0, newton, lambda g, y: y / g(1.0))

    a = jnp.array([1.0, 8.0])  # At 1, the loop does not run at all.
    slope = jax.grad(bx.nested(cube_root))
    first, second = jax.jit(jax.vmap(jax.value_and_grad(slope)))(a)
    assert_close((first, second), (a ** (-2 / 3) / 3, -2 / 9 * a ** (-5 / 3)))


def test_bad_arguments():
    with pytest.raises(TypeError, match="fun must be a function"):
        bx.nested(3)
    with pytest.raises(ValueError, match="max_jacobian_size must be at least 0"):
        bx.nested(root, max_jacobian_size=-1)


@pytest.mark.parametrize("strategy", ["compact", "select"])
def test_an_infinite_slope_in_a_branch_spoils_no_other_input(strategy):
    def total(x):
        switched = bx.batched_cond(x < 5, jnp.sqrt, jnp.square, x, strategy=strategy)
        lane = lambda x: lax.cond(x < 5, jnp.sqrt, jnp.square, x)  # noqa: E731
        return jnp.sum(switched + bx.vmap(lane, strategy=strategy)(x))

    slopes = jax.jit(jax.grad(bx.nested(total)))(jnp.array([0.0, 1.0, 4.0, 9.0]))
    assert slopes.tolist() == [jnp.inf, 1, 0.5, 36]


def test_a_batch_and_its_jacobians_are_one_kernel():
    gradient, x = jax.vmap(jax.value_and_grad(bx.nested(root))), jnp.linspace(1, 50, 1000)
    (step,) = bx.explain(gradient, x)
    assert (step.kind, step.action) == ("nested", "one kernel")
    assert_close(jax.jit(gradient)(x), (jnp.sqrt(x), 0.5 / jnp.sqrt(x)), 1e-4)
    assert bx.explain(gradient, x[:2])[0].action == "no kernel"


def test_an_infinite_slope_stays_apart_in_a_kernel_of_vmap():
    def total(v):
        return bx.vmap(lambda x: root(x * v[1]) + jnp.sqrt(v[0] * x))(jnp.ones(4000)).mean()

    v = jnp.array([0.0, 4.0])
    assert bx.explain(total, v)[0].kernel
    np.testing.assert_allclose(jax.jit(jax.grad(bx.nested(total)))(v), [np.inf, 0.25], 1e-3)


def test_a_switch_stays_compacted_in_the_derivative():
    x = normal(0, 16, 2)

    def total(v):
        branches = (lambda x: jnp.sqrt(v[0] * x**2)), (lambda x: v[1] * x)
        return bx.batched_cond(x[:, 0] > 0, *branches, x, strategy="compact").sum()

    gradient, v = jax.grad(bx.nested(total)), jnp.array([0.0, 1.0])
    assert any(s.compacted and "derivative" in s.kind for s in bx.explain(gradient, v))
    np.testing.assert_allclose(jax.jit(gradient)(v), [np.inf, x[x[:, 0] <= 0].sum()], 1e-5)


def test_an_output_that_a_vmap_does_not_reach_is_not_mapped():
    def program(w):
        own, shared = jax.vmap(bx.nested(lambda x: (x * w, w * w)), out_axes=(0, None))(jnp.ones(3))
        return own.sum() + shared

    assert jax.value_and_grad(program)(2.0) == (10, 7)
