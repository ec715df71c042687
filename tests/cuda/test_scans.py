"""What the scans compile to on an H100. There is no card, so nothing is run."""

import functools

import jax
import jax.numpy as jnp
import pytest

import branchax as bx
from benchmarks.gpu_compiler import compile_for_h100, count_kernels, count_launches
from benchmarks.scan import states

products = functools.partial(bx.associative_scan, jnp.matmul)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


@pytest.mark.parametrize(
    ("fun", "args", "launches"),
    [
        (products, [floats(500, 3, 3)], 2),
        (bx.linear_recurrence, [floats(4096, 8192)] * 2, 1),
        (jax.vmap(bx.linear_recurrence, (None, 0)), [floats(512), floats(16, 4096, 512)], 1),
        (functools.partial(states, bx.associative_scan), [(floats(4096, 8192),) * 2], 1),
    ],
)
def test_a_scan_is_kernels_and_nothing_else(fun, args, launches):
    compiled = compile_for_h100(fun, *args)
    assert count_kernels(compiled.as_text()) == count_launches(compiled.as_text()) == launches
    assert compiled.memory_analysis().temp_size_in_bytes < 1 << 20


def test_a_short_gradient_under_vmap_is_one_launch_each_way():
    def gradient(x, cotangents):
        return jax.vjp(jax.vmap(products), x)[1](cotangents)

    text = compile_for_h100(gradient, *[floats(64, 20, 8, 8)] * 2).as_text()
    assert count_kernels(text) == count_launches(text) == 2
