"""Kernels against XLA. Under `kernels("always")`, a fall back to plain JAX is an error.

XLA's CPU gives the exact results: on a GPU it approximates even a division.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import branchax as bx
from branchax import circuits
from branchax._kernels import cuda
from tests.kernels.fuzz import PACK, pack_at
from tests.kernels.test_elementwise import ROUNDED
from tests.support import assert_close, normal

NUM_PACKS = 1 if jax.default_backend() == "cpu" else 12


def on_the_cpu():
    return jax.default_device(jax.devices("cpu")[0])


@pytest.fixture(params=["thread", "warp"])
def each_team(request, monkeypatch):
    """Gives every lane a thread, or a warp, whatever its width."""
    if request.param == "warp" and jax.default_backend() == "cpu":
        pytest.skip("A CPU has no warps.")
    monkeypatch.setattr(cuda, "_WIDE", math.inf if request.param == "thread" else 0)


def check(program, *args):
    """Compares `program(vmap, *args)` on kernels with the same in JAX."""
    with bx.kernels("always"):
        actual = jax.jit(lambda *args: program(bx.vmap, *args))(*args)
    with on_the_cpu():
        expected = jax.jit(lambda *args: program(jax.vmap, *args))(*jax.device_get(args))
    assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize("first", range(0, NUM_PACKS * PACK, PACK))
def test_random_programs(first, each_team):
    with jax.enable_x64():
        with on_the_cpu():
            pack = pack_at(first)
            assert pack.expected
        pack.check("cpu")  # That target is the default device's own back end.


def test_functions_that_round(each_team):
    def lane(x, y):
        return {name: fun(x, y) for name, fun in ROUNDED.items()}

    pairs = np.random.default_rng(0).uniform(0.05, 0.95, (2, 70, 40)).astype(np.float32)
    check(lambda vmap, x, y: vmap(lane)(x, y), *pairs)


def test_products_and_random_numbers(each_team):
    def lane(weights, x, seed):
        key = jax.random.key(seed)
        return jax.nn.softmax(x @ weights), jax.random.normal(key, (5,)), jnp.sort(x)

    args = normal(0, 40, 70) / 6, normal(1, 70, 40), np.arange(70, dtype=np.int32)
    check(lambda vmap, *args: vmap(lane, (None, 0, 0))(*args), *args)


def test_many_lanes_update_their_tables_in_place_in_a_loop(each_team):
    """XLA may replay the loop's body as a CUDA graph. The lanes do not fill the last block."""

    def walk(table, depth):
        return lax.fori_loop(0, depth, lambda i, t: t.at[i].add(t.sum() % 7), table)

    def walks(vmap, tables, depths):
        return tables, lax.fori_loop(0, 20, lambda k, t: vmap(walk)(t, (depths + k) % 9), tables)

    depths = np.arange(10_001, dtype=np.int32)
    check(walks, (depths[:, None] + depths[:40]) % 5, depths)


def test_gradients(each_team):
    def loss(vmap, weights, x):
        lane = lambda x: lax.cond(x[0] > 0, lambda: jnp.tanh(x @ weights), lambda: x)  # noqa: E731
        return jnp.sum(vmap(lane)(x) ** 2)

    check(jax.grad(loss, (1, 2)), normal(0, 40, 40) / 6, normal(1, 9, 40))


def test_a_circuit_keeps_its_precision_by_default():
    """It holds no kernel, but the benchmark has no peer to compare it with."""
    x = np.random.default_rng(0).integers(2, size=(256, 8))
    with on_the_cpu():
        circuit = jax.device_get(circuits.hidden_chow_liu(x, key=jax.random.key(0)))
        expected = jax.jit(circuits.Circuit.log_prob)(circuit, x)
    with jax.default_matmul_precision("default"):
        assert_close(jax.jit(circuits.Circuit.log_prob)(circuit, x), expected)
