"""Random programs of nested control flow, against a run of one lane at a time."""

import functools
import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import branchax as bx
from tests.support import assert_close, normal

DEPTH = 3
LEAVES = [
    lambda w, x: jnp.tanh(x @ w),
    lambda w, x: jnp.sin(2 * x) * w[0],
    lambda w, x: jnp.roll(x, 1) - 0.3,
    lambda w, x: w[1],
    lambda w, x: x,
]


def random_program(rng, depth, kinds):
    """Returns a function of shared weights and one lane's vector."""
    if depth == 0:
        return rng.choice(LEAVES)
    is_top = depth == DEPTH  # At least this one must depend on the lane.
    kind, cell = rng.choice(kinds[2:] if is_top else kinds), rng.randrange(3)
    is_shared = not is_top and rng.random() < 0.2
    parts = [random_program(rng, rng.choice([depth - 1] * 2 + [0]), kinds) for _ in range(3)]

    def program(w, x):
        number = (3 * (w[cell, 0] if is_shared else x[cell]) + 1).astype(int)
        first, second = (functools.partial(part, w) for part in parts[:2])
        match kind:
            case "cond":
                return lax.cond(number > 0, first, second, x)
            case "switch":
                return lax.switch(number, parts, w, x)
            case "while":
                return lax.fori_loop(0, number, lambda i, h: first(h) + x / (2 + i), x)
            case "scan":
                return lax.scan(lambda h, row: (first(h + row / 4), None), x, w[:2])[0]
            case "jit":
                return jax.jit(second)(first(x))

    return program


@pytest.mark.parametrize("seed", range(10))
def test_values_and_derivatives(seed):
    # JAX has no reverse derivative of a while loop, so programs with one are checked forward.
    has_loops = seed % 2
    kinds = ["scan", "jit", "cond", "switch"] + ["while"] * 2 * has_loops
    program = random_program(random.Random(seed), DEPTH, kinds)

    def with_derivatives(fun, w, x):
        if has_loops:
            return jax.jvp(fun, (w, x), (w.T, x[::-1]))
        y, pull_back = jax.vjp(fun, w, x)
        return y, pull_back(jnp.cos(y))

    def lane_by_lane(w, x):
        return lax.map(functools.partial(program, w), x)

    ours = bx.vmap(program, (None, 0), strategy="compact")
    with jax.enable_x64():  # Rounding must not flip a branch.
        args = normal(seed, 3, 3), normal(seed + 99, 5 + 4 * seed, 3)
        assert any(step.compacted for step in bx.explain(ours, *args))
        actual, expected = (
            jax.jit(functools.partial(with_derivatives, fun))(*args) for fun in (ours, lane_by_lane)
        )
        assert_close(actual, expected, 1e-8)
