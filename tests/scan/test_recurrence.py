import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import PartitionSpec as P

import branchax as bx
from branchax._scan.plan import SCHEDULES
from tests.scan.oracles import looped_recurrence as stock
from tests.support import assert_close, count_control_flow, normal

every_schedule = pytest.mark.parametrize("schedule", SCHEDULES)
# The rest of what is parallel is tested through `associative_scan`.
loop_and_tree = pytest.mark.parametrize("schedule", ["auto", "brent_kung"])


def numpy_loop(a, b, initial, reverse, axis):
    a, b = (np.moveaxis(x, axis, 0) for x in np.broadcast_arrays(a, b))
    h, state = np.empty(b.shape, np.result_type(a, b)), initial
    for t in range(len(b))[:: -1 if reverse else 1]:
        h[t] = state = a[t] * state + b[t]
    return np.moveaxis(h, 0, axis)


def ours(a, b, initial, **options):
    return bx.linear_recurrence(a, b, initial=initial, **options)


def energy(run):
    return lambda *args: jnp.sum(abs(run(*args)) ** 2)


@every_schedule
def test_worked_example(schedule):
    run = functools.partial(bx.linear_recurrence, [1, 1.5, 0.8, 2], [1, -1, 0.5, 2])
    assert_close(run(schedule=schedule), jnp.array([1, 0.5, 0.9, 3.8]))
    assert_close(run(schedule=schedule, reverse=True), jnp.array([3.15, 2.15, 2.1, 2]))


@loop_and_tree
@settings(max_examples=8)
@given(
    length=st.integers(0, 20),
    axis=st.integers(-2, 1),
    reverse=st.booleans(),
    shared=st.tuples(st.booleans(), st.booleans()),
    phase=st.sampled_from([1, 1j]),
)
def test_matches_a_numpy_loop(schedule, length, axis, reverse, shared, phase):
    shape = (length, 3) if axis % 2 == 0 else (3, length)
    a = np.asarray(normal(0, *np.where(shared, 1, shape)))
    a, b, initial = np.where(abs(a) < 0.12, 0, a * phase / 2), normal(1, *shape), normal(2, 3)
    result = ours(a, b, initial, reverse=reverse, axis=axis, schedule=schedule)
    assert_close(result, numpy_loop(a, b, np.asarray(initial), reverse, axis))


@loop_and_tree
@pytest.mark.parametrize("length", [0, 1])
def test_shortest_recurrences(schedule, length):
    result = ours(2.0, jnp.ones(length), 3.0, schedule=schedule)
    assert result.tolist() == [7.0] * length


def test_dtypes_promote():
    running = jnp.array([True, True, False, True])
    assert_close(bx.linear_recurrence(running, 1), jnp.array([1, 2, 1, 2]))
    assert_close(ours(running, 1, 0.5), jnp.array([1.5, 2.5, 1, 2]))
    assert bx.linear_recurrence(0.5, jnp.ones(3, jnp.bfloat16)).dtype == jnp.bfloat16
    with jax.enable_x64():
        assert_close(bx.linear_recurrence(0.1, np.eye(9)[0]), 0.1 ** np.arange(9), 1e-15)
        assert bx.linear_recurrence(0.5, jnp.ones(3, jnp.float32)).dtype == jnp.float32


def test_half_precision_state_does_not_stall():
    ones = jnp.ones(1000, jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        total, slopes = jax.jit(jax.value_and_grad(lambda b: bx.linear_recurrence(1, b).sum()))(
            ones
        )
    assert (round(float(total), -4), slopes[0]) == (500_000, 1000)


@pytest.mark.parametrize(("schedule", "reverse"), list(zip(SCHEDULES, [True, False] * 3)))
def test_derivatives_with_complex_and_zero_gates(schedule, reverse):
    def derivatives(run, *args):
        return jax.grad(energy(run), (0, 1, 2))(*args), jax.jvp(run, args, args)

    a = (normal(0, 6, 1) + 1j * normal(1, 6, 1)).at[3].set(0) / 2
    args = a, normal(2, 6, 2) + 0j, normal(3, 2) + 0j
    runs = functools.partial(ours, schedule=schedule), stock
    compiled = jax.jit(derivatives, static_argnums=0)
    assert_close(*(compiled(functools.partial(run, reverse=reverse), *args) for run in runs))


@pytest.mark.parametrize(
    ("outer", "reverse", "schedule"), [(jax.jacrev, False, "auto"), (jax.jacfwd, True, "sklansky")]
)
def test_second_derivatives(outer, reverse, schedule):
    def hessian(run):
        loss = energy(functools.partial(run, reverse=reverse))
        return jax.jit(outer(jax.grad(loss, (0, 1, 2)), (0, 1, 2)))(normal(0, 4), normal(1, 4), 0.5)

    assert_close(hessian(functools.partial(ours, schedule=schedule)), hessian(stock))


@bx.kernels("never")
def test_gradient_is_one_more_recurrence():
    gradient = jax.grad(energy(bx.linear_recurrence), (0, 1))
    x = jnp.ones(64)
    assert count_control_flow(gradient, x, x) == 2
    assert count_control_flow(gradient, x, x, platform="cuda") == 4  # Loops, if trees overflow.


@pytest.mark.parametrize("axes", [(0, None, None), (None, 1, None), (None, None, 0), (1, 0, 0)])
def test_vmap(axes):
    def batched(seed, shape, axis):
        return normal(seed, *(shape if axis is None else np.insert(shape, axis, 3)))

    args = list(map(batched, range(3), [(5, 2), (5, 2), (2,)], axes))
    assert_close(*(jax.jit(jax.vmap(run, axes))(*args) for run in (ours, stock)))


@loop_and_tree
def test_shard_map_with_replicated_gates(schedule):
    mesh = jax.make_mesh((2,), ("shards",), (jax.sharding.AxisType.Auto,))
    lanes = P(None, "shards")
    run = functools.partial(ours, schedule=schedule)
    sharded = jax.shard_map(run, mesh=mesh, in_specs=(P(), lanes, P()), out_specs=lanes)
    args = normal(0, 6, 1), normal(1, 6, 4), 0.5
    assert_close(
        *(jax.jit(jax.value_and_grad(energy(f), (0, 1, 2)))(*args) for f in (sharded, stock))
    )


@pytest.mark.parametrize("run", [ours, jax.vmap(ours, (1, None, None))], ids=["plain", "vmap"])
def test_explicitly_sharded_gates(run):
    a = normal(0, 6, 4)
    expected = jax.jit(jax.value_and_grad(energy(stock)))(a, 1.0, 0.5)
    with jax.set_mesh(jax.make_mesh((2,), ("shards",), (jax.sharding.AxisType.Explicit,))):
        sharded = jax.device_put(a, P(None, "shards"))
        assert_close(jax.jit(jax.value_and_grad(energy(run)))(sharded, 1.0, 0.5), expected)


def test_in_a_compacted_branch():
    def total(vmap, a):
        def lane(a):
            return lax.cond(a[0] > 0, lambda: bx.linear_recurrence(a, a), lambda: a)

        return jnp.sum(vmap(lane)(a) ** 2)

    gradient = jax.jit(jax.value_and_grad(total, 1), static_argnums=0)
    a, compact = normal(0, 6, 3), functools.partial(bx.vmap, strategy="compact")
    assert_close(gradient(compact, a), gradient(jax.vmap, a))


def test_runs_with_jit_disabled():
    with jax.disable_jit():
        assert bx.linear_recurrence(2, jnp.ones(3, int)).tolist() == [1, 3, 7]


@pytest.mark.parametrize(
    ("message", "a", "b", "options"),
    [
        (r"a and b must broadcast.*\[3\] and \[3, 2\]", np.ones(3), np.ones((3, 2)), {}),
        (r"axis=0 is out of range", 1.0, 2.0, {}),
        (r"initial must broadcast to \[2\].*\[3\]", 1, np.ones((3, 2)), {"initial": np.ones(3)}),
        (r"initial must broadcast to \[\].*\[2\]", 1, np.ones(3), {"initial": np.ones(2)}),
        ("schedule must be one of", 1, np.ones(3), {"schedule": "fast"}),
    ],
)
def test_bad_input(message, a, b, options):
    with pytest.raises(ValueError, match=message):
        bx.linear_recurrence(a, b, **options)
