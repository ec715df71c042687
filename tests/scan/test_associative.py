import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import PartitionSpec as P

import branchax as bx
from branchax._scan.plan import SCHEDULES, choose_plan
from branchax._scan.products import expand_small_products
from tests.scan.oracles import affine
from tests.support import Spy, assert_close, count_control_flow, integers, normal, stablehlo

# "auto" is "sequential" on a CPU, with more to go wrong.
every_schedule = pytest.mark.parametrize("schedule", [s for s in SCHEDULES if s != "sequential"])
# Compiling is most of these tests' time.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def scan(fn, elems, *args, **options):
    return jit(lambda xs: bx.associative_scan(fn, xs, *args, **options))(elems)


def loop(fn, elems, reverse=False, axis=0, xp=jnp):
    """The oracle: a Python loop over slices of length one."""
    length = jax.tree.leaves(elems)[0].shape[axis]
    rows = [
        jax.tree.map(lambda x, t=t: xp.take(x, np.array([t]), axis), elems) for t in range(length)
    ]
    order = slice(None, None, -1 if reverse else 1)
    results = rows[order][:1]
    for row in rows[order][1:]:
        results.append(fn(results[-1], row))
    return jax.tree.map(lambda *ys: xp.concatenate(ys, axis), *results[order]) if rows else elems


def squares(tree):
    return sum(jnp.sum(x**2) for x in jax.tree.leaves(tree))


@every_schedule
@settings(max_examples=3)
@given(st.integers(2, 24), st.booleans(), st.integers(-2, 1), st.integers(0, 99))
def test_matches_a_loop_on_a_noncommutative_operator(schedule, length, reverse, axis, seed):
    shape = (length, 2) if axis % 2 == 0 else (2, length)
    gates, values = np.random.default_rng(seed).integers(50, size=(2, *shape), dtype=np.uint32)
    elems = 2 * gates + 1, values  # Odd gates never wrap to zero, so every element counts.
    expected = loop(affine, elems, reverse, axis, np)
    assert_close(scan(affine, elems, reverse, axis, schedule=schedule), expected)


@every_schedule
def test_cases_that_jax_gets_wrong(schedule):
    run = functools.partial(scan, schedule=schedule)
    table = jnp.array([[1, 2, 3], [4, 5, 6]])
    assert run(jnp.add, table, reverse=True, axis=-1).tolist() == [[6, 5, 3], [15, 11, 6]]
    add = functools.partial(jax.tree.map, jnp.add)
    vector, matrix = run(add, (jnp.ones(4), jnp.ones((2, 4))), axis=-1)
    assert (vector.tolist(), matrix.tolist()) == ([1, 2, 3, 4], [[1, 2, 3, 4]] * 2)
    assert np.signbit(run(jnp.multiply, jnp.array([-0.0, 1, 1, 1, 1]))).all()


@every_schedule
@pytest.mark.parametrize("length", [0, 1])
def test_shortest_scans_return_their_input(schedule, length):
    x = normal(0, length, 3)
    assert_close(bx.associative_scan(jnp.add, x, schedule=schedule), x)


def test_reverse_has_the_operand_order_of_jax_outside_jit():
    x = normal(0, 4, 2, 2)
    expected = jax.jit(lambda x: lax.associative_scan(jnp.matmul, x, reverse=True))(x)
    assert_close(bx.associative_scan(jnp.matmul, x, reverse=True), expected)


@every_schedule
def test_booleans_complex_numbers_and_keys(schedule):
    def combine(a, b):
        return {
            "seen": a["seen"] | b["seen"],
            "phase": a["phase"] * b["phase"],
            "key": jnp.where(b["seen"], b["key"], a["key"]),
        }

    seen = jnp.array([0, 0, 1, 0, 0, 1, 0], bool)
    keys, angles = jax.random.split(jax.random.key(0), 7), normal(0, 7)
    elems = {"seen": seen, "phase": jnp.exp(1j * angles), "key": keys}
    expected = {
        "seen": jnp.arange(7) >= 2,
        "phase": jnp.exp(1j * jnp.cumsum(angles)),
        "key": keys[np.array([0, 0, 2, 2, 2, 5, 5])],
    }
    assert_close(scan(combine, elems, schedule=schedule), expected)


@every_schedule
def test_operator_gets_the_scanned_axis_in_place(schedule):
    shapes = set()

    def add(a, b):
        shapes.update([a.shape, b.shape])
        return a + b

    jax.eval_shape(
        lambda x: bx.associative_scan(add, x, axis=1, schedule=schedule), np.ones((2, 11, 3))
    )
    assert {(first, last) for first, _, last in shapes} == {(2, 3)}


@pytest.mark.parametrize("schedule", SCHEDULES[1:])
def test_depth_and_work(schedule):
    spy, n, levels = Spy(), 27, 5
    depths = scan(lambda a, b: spy(jnp.maximum(a, b) + 1), jnp.zeros(n, int), schedule=schedule)
    depth, steps, work = depths.max(), len(spy.batches), len(spy.rows)
    assert levels <= depth <= steps
    if schedule == "sequential":
        assert (depth, work) == (n - 1, n - 1)
    elif schedule == "hillis_steele":
        assert (steps, work) == (levels, n * levels - 2**levels + 1)
    elif schedule == "sklansky":
        assert (steps, work) == (levels, sum(i.bit_count() for i in range(n)))
    else:
        assert steps < (2 * levels if schedule == "brent_kung" else 3 * math.sqrt(n))
        assert work < 2 * n


@pytest.mark.parametrize(("schedule", "reverse"), list(zip(SCHEDULES, [True, False] * 3)))
def test_derivatives_in_elements_and_closed_over_values(schedule, reverse):
    def derivatives(run, x, weight):
        def products(x, weight):
            return run(lambda a, b: a @ weight @ b, x, reverse)

        gradients = jax.grad(lambda *args: squares(products(*args)), (0, 1))(x, weight)
        return gradients, jax.jvp(products, (x, weight), (x[::-1], weight.T))

    args = normal(0, 5, 2, 2) / 2, normal(1, 2, 2)
    ours = functools.partial(bx.associative_scan, schedule=schedule)
    assert_close(*(jit(derivatives, static_argnums=0)(run, *args) for run in (ours, loop)))


def test_second_derivatives_inside_a_scan():
    def hessian(cumprod, x):
        def total(x):
            return lax.scan(lambda y, _: (jnp.sin(cumprod(y)), None), x, length=2)[0].sum()

        return jit(lambda x: [outer(jax.grad(total))(x) for outer in (jax.jacfwd, jax.jacrev)])(x)

    x = normal(0, 3)
    ours, expected = (functools.partial(run, jnp.multiply) for run in (bx.associative_scan, loop))
    assert_close(hessian(ours, x), hessian(expected, x))


@pytest.mark.parametrize("moved", [0, 1])
def test_tangents_reach_only_the_leaves_that_they_should(moved):
    def combine(a, b):
        # The norm has an infinite slope at zero, where nothing perturbs it.
        return (*affine(a, b), jnp.sqrt(a[2] ** 2 + b[2] ** 2), a[3] + b[3])

    def derivatives(run, elems):
        def outputs(x):
            return run(combine, (*elems[:moved], x, *elems[moved + 1 :]))[:3]

        x = elems[moved]
        return jax.jvp(outputs, (x,), (x,))[1], jax.grad(lambda x: squares(outputs(x)))(x)

    elems = normal(0, 5), normal(1, 5), jnp.zeros(5), integers(2, 9, 5)
    ours = bx.associative_scan
    assert_close(*(jit(derivatives, static_argnums=0)(run, elems) for run in (ours, loop)))


@every_schedule
def test_operator_never_meets_made_up_operands_in_a_gradient(schedule):
    def norm(a, b):
        return jnp.sqrt(a**2 + b**2)  # Its slope is NaN if the first element meets itself.

    x = jnp.array([0.0, 3, 4, 12, 84])
    gradient = jit(jax.grad(lambda x: bx.associative_scan(norm, x, schedule=schedule)[-1]))(x)
    assert_close(gradient, x / 85)


def test_infinite_slope_in_the_second_element_spares_the_first():
    def total(x):
        return bx.associative_scan(lambda a, b: (a**0.5 + b**0.5) ** 2, x).sum()

    assert_close(jit(jax.grad(total))(jnp.array([1.0, 0, 4])), jnp.array([5, np.inf, 1.5]))


def test_a_sum_can_be_transposed():
    sums = functools.partial(bx.associative_scan, jnp.add)
    assert jax.linear_transpose(sums, jnp.ones(3))(jnp.ones(3))[0].tolist() == [3, 2, 1]


def test_vmap_leaves_a_shared_prefix_unbatched():
    run = jax.vmap(lambda b: bx.associative_scan(affine, (jnp.full(3, 2), b)), out_axes=(None, 0))
    gates, states = run(jnp.eye(2, 3, dtype=int))
    assert (gates.tolist(), states.tolist()) == ([2, 4, 8], [[1, 2, 4], [0, 1, 2]])


def test_a_custom_rule_may_close_over_a_value_that_is_not_differentiated():
    def slopes(x, shift):
        add = jax.custom_jvp(lambda a, b: a + b + shift)
        add.defjvp(lambda xs, dxs: (xs[0] + xs[1] + shift, dxs[0] + dxs[1]))
        return jax.grad(lambda x: bx.associative_scan(add, x).sum())(x)

    assert jit(slopes)(jnp.ones(3), 2.0).tolist() == [3, 2, 1]


def test_half_precision_sum_does_not_stall():
    assert scan(jnp.add, jnp.full(4, 1, jnp.bfloat16).at[0].set(256))[-1] == 258


def test_calls_outside_jit_compile_once_yet_see_changed_closures(caplog):
    def last(shift):
        return bx.associative_scan(lambda a, b: a + b + shift, x).tolist()[-1]

    x, shifts = jnp.ones(3), [jnp.ones(1), jnp.zeros(1)]
    assert last(shifts[0]) == 5
    with jax.log_compiles():
        assert last(shifts[1]) == 3
    assert "Compiling" not in caplog.text


def test_symbolic_batch_size():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("4, batch"), jnp.float32)
    both = jax.jit(lambda x: bx.linear_recurrence(x, bx.associative_scan(jnp.add, x)))
    assert jax.export.export(both)(x).call(np.ones((4, 1), np.float32))[-1] == 10


@every_schedule
def test_vmap_and_float64(schedule):
    def scaled_sums(x, shift):
        return bx.associative_scan(lambda a, b: a + b + shift, x, schedule=schedule)

    with jax.enable_x64():
        x, shifts = normal(0, 7, 3), normal(1, 3)
        expected = np.cumsum(x, 0) + np.arange(7)[:, None] * np.asarray(shifts)
        assert_close(jit(jax.vmap(scaled_sums, (1, 0), 1))(x, shifts), expected, 1e-13)


@every_schedule
def test_shard_map_keeps_a_replicated_leaf_replicated(schedule):
    def combine(earlier, later):
        return later[0] @ earlier[0], later[0] @ earlier[1] + later[1]

    def loss(run, elems):
        return squares(run(elems))

    mesh = jax.make_mesh((2,), ("shards",), (jax.sharding.AxisType.Auto,))
    specs = P(), P(None, None, "shards")
    ours = functools.partial(bx.associative_scan, combine, schedule=schedule)
    sharded = jax.shard_map(ours, mesh=mesh, in_specs=(specs,), out_specs=specs)
    run = jit(jax.value_and_grad(loss, 1), static_argnums=0)
    elems = normal(0, 4, 2, 2) / 2, normal(1, 4, 2, 4)
    assert_close(run(sharded, elems), run(functools.partial(loop, combine), elems))


def test_shard_map_with_a_sharded_closure():
    def sums(shift):
        return bx.associative_scan(lambda a, b: a + b + shift, jnp.ones(3))

    mesh = jax.make_mesh((2,), ("shards",), (jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(sums, mesh=mesh, in_specs=P("shards"), out_specs=P("shards"))
    assert jax.jit(sharded)(jnp.array([0.0, 1.0])).tolist() == [1, 2, 3, 1, 3, 5]


@bx.kernels("never")
def test_without_kernels_auto_follows_the_platform_and_the_size():
    def lowered(shape, platform, dtype=jnp.float32):
        x = jax.ShapeDtypeStruct(shape, dtype)
        text = stablehlo(functools.partial(bx.associative_scan, jnp.matmul), x, platform=platform)
        return text.count("stablehlo.while"), text.count("stablehlo.dot_general")

    assert lowered((500, 3, 3), "cpu") == (1, 0)  # One loop, with the product written out.
    assert lowered((30, 64, 64), "cpu") == (1, 1)
    assert lowered((500, 3, 3), "cuda") == (0, 16)


def test_auto_batches_library_calls_on_a_cpu():
    def in_parallel(a, b):
        return jnp.linalg.inv(jnp.linalg.inv(a) + jnp.linalg.inv(b))

    x = np.tile(np.eye(2, dtype=np.float32), (100, 1, 1))
    step = jax.make_jaxpr(in_parallel)(x[:1], x[:1])
    assert choose_plan("auto", step, 100, "cpu").schedule == "brent_kung"
    assert_close(scan(in_parallel, x), x / np.arange(1, 101, dtype=np.float32)[:, None, None])


@bx.kernels("never")
def test_code_for_a_cpu_does_not_grow_with_the_length():
    def cumsum(x):
        return bx.associative_scan(jnp.add, x)

    short, long = (stablehlo(cumsum, jnp.ones(n)).count("\n") for n in (101, 100_001))
    assert short == long
    assert count_control_flow(cumsum, jnp.ones(101)) >= 1


@pytest.mark.parametrize(
    ("spec", "shapes"),
    [
        ("nij,njk->nik", [(5, 2, 3), (5, 3, 4)]),
        ("jni,kjn->nki", [(3, 5, 2), (4, 3, 5)]),
        ("ijk,kjl->il", [(2, 3, 4), (4, 3, 2)]),
        ("ni,ni->n", [(5, 3), (5, 3)]),
        ("i,j->ij", [(2,), (3,)]),
    ],
)
def test_expanded_products_equal_numpy(spec, shapes):
    x, y = (normal(seed, *shape) * (1 + 2j) for seed, shape in enumerate(shapes))
    expanded = expand_small_products(lambda a, b: [jnp.einsum(spec, *a, *b)])
    assert "dot_general" not in stablehlo(expanded, [x], [y])
    assert_close(jax.jit(expanded)([x], [y]), [np.einsum(spec, x, y)])


def test_half_precision_products_are_left_alone():
    x = jnp.ones((5, 2, 2), jnp.bfloat16)
    assert "dot_general" in stablehlo(functools.partial(bx.associative_scan, jnp.matmul), x)


def test_operator_may_return_a_tuple_for_a_list():
    result = bx.associative_scan(affine, [jnp.full(3, 2), jnp.ones(3, int)])
    assert isinstance(result, list)
    assert result[1].tolist() == [1, 3, 7]


@pytest.mark.parametrize(
    ("error", "message", "fn", "elems", "options"),
    [
        (TypeError, "fn must be a function", 3, np.ones(3), {}),
        (ValueError, "schedule must be one of.*'fast'", jnp.add, np.ones(3), {"schedule": "fast"}),
        (ValueError, "at least one array", jnp.add, {}, {}),
        (ValueError, r"axis=1 is out of range for elems,.*\[3\]", jnp.add, np.ones(3), {"axis": 1}),
        (TypeError, "axis must be a Python integer", jnp.add, np.ones(3), {"axis": 0.5}),
        (ValueError, r"elems\[0\], whose shape is \[\]", jnp.add, [1, 2], {}),
        (
            ValueError,
            r"elems\['a'\] has 3, elems\['b'\] has 4",
            jnp.add,
            {"a": np.ones(3), "b": np.ones(4)},
            {},
        ),
        (TypeError, "float32.* but a is int32", jnp.divide, np.arange(3), {}),
        (TypeError, "same shape", jnp.outer, np.ones((3, 2, 2)), {}),
        (TypeError, "same structure", lambda a, b: a[0], (np.ones(3), np.ones(3)), {}),
        (TypeError, "same structure", lambda a, b: {"y": a["x"]}, {"x": np.ones(3)}, {}),
    ],
)
def test_bad_input(error, message, fn, elems, options):
    with pytest.raises(error, match=message):
        bx.associative_scan(fn, elems, **options)
