"""The scans' kernels against loops on XLA's CPU. A fall back to plain JAX is an error."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import branchax as bx
from benchmarks.scan import rotations
from tests.scan.oracles import affine, looped_scan, with_gradient
from tests.support import assert_close, normal

# Each way of sharing out the work: a thread or a warp, for a whole channel or for a span of one.
AFFINE = [(9, 3), (1100, 4100), (500, 7), (20_000,)]
PRODUCTS = [(100, 3), (500, 3), (100, 8), (2000, 8)]
if jax.default_backend() == "cpu":
    AFFINE, PRODUCTS = [], [(9, 2)]


def check(fn, elems, reverse):
    def run(scan, elems):
        return with_gradient(lambda elems: scan(fn, elems, reverse), elems)

    with bx.kernels("always"):
        actual = jax.jit(functools.partial(run, bx.associative_scan))(elems)
    on_the_cpu = jax.device_put(elems, jax.devices("cpu")[0])
    expected = jax.jit(functools.partial(run, looped_scan))(on_the_cpu)
    assert_close(*jax.device_get((actual, expected)), 1e-3)


def test_affine_maps_and_products():
    for number, shape in enumerate(AFFINE):
        check(affine, (jnp.tanh(normal(0, *shape)), normal(1, *shape)), reverse=number % 2 == 0)
    for number, (length, size) in enumerate(PRODUCTS):
        check(jnp.matmul, rotations(length, size), reverse=number % 2 == 0)


@pytest.mark.parametrize("shape", [(1_000_000, 1), (10_000, 4096)])
def test_a_long_recurrence_is_accurate(shape):
    if jax.default_backend() == "cpu" and shape[1] > 1:
        pytest.skip("A CPU treats many channels as it does one.")
    with bx.kernels("always"):
        sums = bx.linear_recurrence(1, jnp.full(shape, 0.1))
    np.testing.assert_allclose(sums[:, -1], 0.1 * np.arange(1, shape[0] + 1), 5e-6)
