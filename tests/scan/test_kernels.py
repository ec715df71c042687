"""Scans as kernels, against `lax.scan`. In these contexts, a fall back to plain JAX is an error."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import branchax as bx
from benchmarks.scan import rotations
from tests.scan.oracles import affine, looped_recurrence, looped_scan, with_gradient
from tests.scan.targets import as_on_a_gpu
from tests.support import assert_close, normal

on_a_cpu = functools.partial(bx.kernels, "always")


def check(target, program, *args):
    """Compares `program(scan, *args)`."""
    with target():
        actual = jax.jit(functools.partial(program, bx.associative_scan))(*args)
    assert_close(actual, jax.jit(functools.partial(program, looped_scan))(*args), 1e-3)


def actions(fun, *args):
    return [(step.lanes, step.action, step.reason) for step in bx.explain(fun, *args)]


def test_time_between_two_axes_of_channels_on_a_gpu():
    def program(scan, *elems):
        return with_gradient(lambda *elems: scan(affine, elems, True, 1)[1], *elems)

    check(as_on_a_gpu, program, jnp.tanh(normal(0, 2, 131, 3)), normal(1, 2, 131, 3))


@pytest.mark.parametrize(("target", "length", "size"), [(on_a_cpu, 1030, 2), (as_on_a_gpu, 37, 6)])
def test_matrices_and_a_closed_over_weight_under_vmap(target, length, size):
    def program(scan, x, weight):
        products = lambda x, weight: scan(lambda a, b: a @ weight @ b, x)  # noqa: E731
        return with_gradient(jax.vmap(products, (1, None)), x, weight)

    x = rotations(2 * length + 1, size)
    check(target, program, x[1:].reshape(length, 2, size, size), x[0])


def test_tangents_of_a_segmented_sum_with_a_shift_for_each_channel():
    def program(scan, x, starts, shift):
        def sums(x, shift):
            combine = lambda a, b: (jnp.where(b[1], b[0], a[0] + b[0] + shift), a[1] | b[1])  # noqa: E731
            return scan(combine, (x, starts))[0]

        return jax.jvp(sums, (x, shift), (x**2, shift**2))

    check(as_on_a_gpu, program, normal(0, 21, 3), normal(1, 21, 3) > 1, normal(2, 3))


def test_a_complex_recurrence_with_shared_gates_on_a_gpu():
    def program(recur, *args):
        return with_gradient(functools.partial(recur, reverse=True), *args)

    args = jnp.exp(1j * normal(0, 3)), normal(1, 19, 3) + 1j, normal(2, 3) * 1j
    ours = lambda a, b, initial, reverse: bx.linear_recurrence(  # noqa: E731
        a, b, initial=initial, reverse=reverse
    )
    with as_on_a_gpu():
        actual = jax.jit(functools.partial(program, ours))(*args)
    assert_close(actual, jax.jit(functools.partial(program, looped_recurrence))(*args), 1e-4)


def test_half_precision_on_a_gpu_does_not_stall():
    ones = jnp.ones(5, jnp.bfloat16)
    with as_on_a_gpu():
        assert bx.linear_recurrence(1, ones, initial=256)[3] == 260
        assert bx.associative_scan(affine, (ones, ones.at[0].set(256)))[1][4] == 260


@pytest.mark.parametrize("shape", [(4100,), (1030, 2, 2)], ids=["numbers", "matrices"])
def test_ties_share_out_a_gradient_once(shape):
    """Shifting the first of equal elements, or all of them, shifts the last result as much."""

    def max_plus(a, b):
        return (a[..., None] + b[..., None, :, :]).max(-2)

    def last(x):
        return bx.associative_scan(max_plus if x.ndim > 1 else jnp.maximum, x)[-1].mean()

    gradient = jax.jit(jax.grad(last))(jnp.zeros(shape))
    assert_close((gradient[0] if len(shape) > 1 else gradient).sum(), jnp.float32(1), 1e-4)


def test_each_shard_runs_a_kernel():
    mesh = jax.make_mesh((2,), ("shards",), (jax.sharding.AxisType.Auto,))
    lanes = P(None, "shards")

    def program(scan, x, weight):
        products = lambda x, weight: scan(lambda a, b: a * b * weight, x)  # noqa: E731
        if scan is bx.associative_scan:
            products = jax.shard_map(products, mesh=mesh, in_specs=(lanes, P()), out_specs=lanes)
        return with_gradient(products, x, weight)

    check(on_a_cpu, program, normal(0, 5, 4), jnp.float32(0.5))


def test_eager_derivatives_tell_custom_rules_apart():
    def slopes(factor):
        add = jax.custom_jvp(lambda a, b: a + b)
        add.defjvp(lambda xs, dxs: (xs[0] + xs[1], dxs[0] + factor * dxs[1]))
        return jax.grad(lambda x: bx.associative_scan(add, x)[-1])(jnp.ones(2)).tolist()

    assert [slopes(2), slopes(3)] == [[1, 2], [1, 3]]


def test_explain_shows_how_a_gpu_shares_out_the_work():
    def steps(fn, *shape):
        x = jax.ShapeDtypeStruct(shape, jnp.int32)
        with as_on_a_gpu():
            return actions(functools.partial(bx.associative_scan, fn), x)

    thread, warp = (f"built for a GPU, with a {team} for each lane" for team in ("thread", "warp"))
    assert steps(jnp.maximum, 300, 2, 4096) == [(8192, "one kernel", thread)]
    assert steps(jnp.maximum, 300) == [(18, "kernel 1 of 2", thread), (19, "kernel 2 of 2", thread)]
    assert steps(jnp.matmul, 9, 5, 8, 8) == [(5, "one kernel", warp)]


@pytest.mark.parametrize(
    ("scan", "shape", "reason"),
    [
        (functools.partial(bx.associative_scan, jnp.add), (100,), "so small a scan"),
        (functools.partial(bx.associative_scan, jnp.matmul), (99, 17, 17), "289 numbers at once"),
        (functools.partial(bx.associative_scan, jnp.add, schedule="blocked"), (9,), "is named"),
        (lambda x: bx.associative_scan(jnp.add, x + 0j), (5000,), "complex"),
        (lambda x: bx.associative_scan(jnp.logaddexp, x.astype("float16")), (5000,), "half"),
        (lambda x: bx.linear_recurrence(x, x), (5000, 2), "vectorises over the channels"),
    ],
)
def test_explain_says_why_there_is_no_kernel(scan, shape, reason):
    ((_, action, why),) = actions(scan, np.zeros(shape, np.float32))
    assert action == "no kernel"
    assert reason in why


def test_always_raises_with_the_reason():
    x = jnp.ones((3, 17, 17))
    with on_a_cpu(), pytest.raises(ValueError, match=r"associative_scan cannot be a kernel.*289"):
        bx.associative_scan(jnp.matmul, x)
