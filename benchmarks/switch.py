"""`batched_switch` over three-layer MLPs on 1024 lanes, beside the ways that stock JAX offers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import branchax as bx
from benchmarks.harness import Table, compile_times, main, milliseconds, race, ratio
from benchmarks.models import init_mlp, mlp

LANES = 1024
WORKLOADS = [(2, 512), (8, 256), (2, 16)]


def branches(experts):
    return [functools.partial(mlp, layers) for layers in experts]


def ours(experts, index, x):
    return bx.batched_switch(index, branches(experts), x)


def one_branch(experts, index, x):
    return mlp(experts[0], x)


def select(experts, index, x):
    return lax.select_n(
        jnp.broadcast_to(index[:, None], x.shape), *(f(x) for f in branches(experts))
    )


def lane_by_lane(experts, index, x):
    return lax.map(lambda lane: lax.switch(lane[0], branches(experts), lane[1]), (index, x))


def vmapped(experts, index, x):
    return jax.vmap(lambda i, row: lax.switch(i, branches(experts), row))(index, x)


def inputs(count, width, shares=None, lanes=LANES):
    index_key, x_key, *keys = jax.random.split(jax.random.key(0), count + 2)
    index = jax.random.choice(index_key, count, (lanes,), p=shares)
    return (
        [init_mlp(key, [width] * 4) for key in keys],
        index,
        jax.random.normal(x_key, (lanes, width)),
    )


def compare(title, cases, others, transform=lambda fun: fun):
    names = [fun.__name__.replace("_", " ") for fun in others]
    table = Table(
        title,
        "MLPs",
        "ours",
        *names,
        "ours / one branch",
        "ours / select",
        "compile s, ours / select",
    )
    for label, args in cases:
        results = race({fun: transform(fun) for fun in (ours, *others)}, *args, seconds=8)
        for actual, expected in zip(*(jax.tree.leaves(results[f].output) for f in (ours, select))):
            np.testing.assert_allclose(actual, expected, atol=2e-2 * float(abs(expected).max()))
        table.row(
            label,
            *map(milliseconds, results.values()),
            ratio(results[ours], results[one_branch]),
            ratio(results[ours], results[select]),
            compile_times(results[ours], results[select]),
        )


def uniform_cases():
    return [(f"{count} of width {width}", inputs(count, width)) for count, width in WORKLOADS]


def forward():
    compare("Forward, ms", uniform_cases(), [one_branch, select, lane_by_lane, vmapped])


def differentiated(fun):
    return jax.grad(lambda *args: jnp.sum(fun(*args) ** 2))


def gradient():
    compare("Gradient in the weights, ms", uniform_cases(), [one_branch, select], differentiated)


def uneven():
    cases = [
        (f"2 of width 512, {share:.0%} in one", inputs(2, 512, jnp.array([share, 1 - share])))
        for share in (0.6, 0.7, 0.85, 1.0)
    ]
    compare("Forward with an uneven index, ms", cases, [one_branch, select])


if __name__ == "__main__":
    main(__doc__, [forward, gradient, uneven])
