"""`batched_switch`, compiled for an H100. Each loop or conditional is a trip to the host."""

import jax
import jax.numpy as jnp
import pytest

import branchax as bx
from benchmarks.gpu_compiler import compile_for_h100, list_control_flow


def experts(weights, index, x):
    return bx.batched_switch(index, [lambda x, w=w: jnp.tanh(x @ w) for w in weights], x)


def gradient(*args):
    return jax.grad(lambda *args: experts(*args).sum())(*args)


@pytest.mark.parametrize(
    ("fun", "num_branches", "width", "expected"),
    [
        (experts, 5, 64, []),
        (experts, 5, 1024, ["conditional"]),
        (gradient, 3, 1024, ["conditional"]),
    ],
)
def test_at_most_one_trip_and_none_where_a_select_is_cheaper(fun, num_branches, width, expected):
    weights = [jax.ShapeDtypeStruct((width, width), jnp.float32)] * num_branches
    x = jax.ShapeDtypeStruct((4096, width), jnp.float32)
    text = compile_for_h100(fun, weights, jnp.zeros(4096, jnp.int32), x).as_text()
    assert list_control_flow(text) == expected
