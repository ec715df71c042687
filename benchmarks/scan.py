"""`associative_scan` and `linear_recurrence`, beside `lax.scan` and `lax.associative_scan`.

`lax.scan` is at its best: it starts from the operator's identity, which the others are not given,
and for a recurrence it carries the state alone.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import branchax as bx
from benchmarks.harness import Table, compile_times, figure, main, race, ratio

SCHEDULES = ["auto", "sequential", "hillis_steele", "brent_kung", "sklansky", "blocked"]


def products(scan, matrices):
    return scan(jnp.matmul, matrices)


def looped_products(matrices):
    return lax.scan(lambda y, x: (y @ x,) * 2, jnp.eye(matrices.shape[-1]), matrices)[1]


def states(scan, gates_and_values):
    return scan(lambda x, y: (y[0] * x[0], y[0] * x[1] + y[1]), gates_and_values)[1]


def looped_states(gates_and_values):
    start = jnp.zeros_like(gates_and_values[1][0])
    return lax.scan(lambda h, x: (x[0] * h + x[1],) * 2, start, gates_and_values)[1]


def rotations(length, size):
    """Their products neither vanish nor overflow."""
    return jnp.asarray(np.linalg.qr(np.random.default_rng(0).normal(size=(length, size, size)))[0])


def product_case(length, size):
    contenders = {
        "ours": functools.partial(products, bx.associative_scan),
        "loop": looped_products,
        "stock": functools.partial(products, lax.associative_scan),
    }
    return f"{length:,} products of {size}x{size}", contenders, rotations(length, size)


def recurrence_case(*shape):
    contenders = {
        "ours": functools.partial(states, bx.associative_scan),
        "loop": looped_states,
        "stock": functools.partial(states, lax.associative_scan),
        "recurrence": lambda gates_and_values: bx.linear_recurrence(*gates_and_values),
    }
    random = np.random.default_rng(0)
    elems = jnp.asarray(random.uniform(0.5, 1, shape)), jnp.asarray(random.normal(size=shape))
    return "affine, " + " x ".join(f"{size:,}" for size in shape), contenders, elems


def log_sum_case(length):
    contenders = {
        "ours": functools.partial(bx.associative_scan, jnp.logaddexp),
        "loop": lambda xs: lax.scan(lambda y, x: (jnp.logaddexp(y, x),) * 2, -jnp.inf, xs)[1],
        "stock": functools.partial(lax.associative_scan, jnp.logaddexp),
    }
    elems = jnp.asarray(np.random.default_rng(0).normal(size=length))
    return f"logaddexp, {length:,}", contenders, elems


def under_vmap(case, size=64):
    label, contenders, elems = case
    stacked = jax.tree.map(lambda x: jnp.stack([x] * size), elems)
    return f"{size} x ({label})", {name: jax.vmap(f) for name, f in contenders.items()}, stacked


def standard_cases():
    yield from (product_case(length, 3) for length in (500, 100_000))
    yield from (recurrence_case(*shape) for shape in ((1000,), (1_000_000,), (4096, 256)))
    yield from map(log_sum_case, (1000, 1_000_000))


def microseconds(result):
    return figure(1e6 * result.seconds)


def compare(title, cases, transform=lambda fun: fun):
    table = Table(
        title,
        "scan",
        "associative_scan",
        "linear_recurrence",
        "lax.scan",
        "lax.associative_scan",
        "ours / the better",
        "lax.associative_scan / ours",
        "compile s, ours / lax.scan / lax.associative_scan",
    )
    for label, contenders, elems in cases:
        results = race({name: transform(fun) for name, fun in contenders.items()}, elems, seconds=3)
        ours, loop, stock = results["ours"], results["loop"], results["stock"]
        for result in results.values():
            for actual, expected in zip(*map(jax.tree.leaves, (result.output, loop.output))):
                np.testing.assert_allclose(actual, expected, atol=1e-2 * float(abs(expected).max()))
        table.row(
            label,
            microseconds(ours),
            microseconds(results["recurrence"]) if "recurrence" in results else "",
            microseconds(loop),
            microseconds(stock),
            ratio(ours, min(loop, stock, key=lambda result: result.seconds)),
            ratio(stock, ours),
            compile_times(ours, loop, stock),
        )


def differentiated(fun):
    return jax.grad(lambda elems: jnp.sum(fun(elems) ** 2))


def values():
    compare("Values, µs", standard_cases())


def gradients():
    compare("Gradients, µs", standard_cases(), differentiated)


def both_outputs():
    """XLA drops the product of the gates unless it is read, and compiles another loop."""

    def affine(x, y):
        return y[0] * x[0], y[0] * x[1] + y[1]

    def case(length):
        label, _, elems = recurrence_case(length)
        contenders = {
            "ours": functools.partial(bx.associative_scan, affine),
            "loop": lambda xs: lax.scan(lambda y, x: (affine(y, x),) * 2, (1.0, 0.0), xs)[1],
            "stock": functools.partial(lax.associative_scan, affine),
        }
        return label, contenders, elems

    compare("Both outputs read, values, µs", map(case, (10_000, 100_000, 1_000_000)))


def matrices():
    cases = [product_case(4000, size) for size in (4, 8, 16)]
    compare("Larger matrices, values, µs", cases)
    compare("Larger matrices, gradients, µs", cases, differentiated)


def batches():
    cases = [product_case(500, 3), product_case(500, 8), recurrence_case(1000)]
    cases = list(map(under_vmap, cases))
    compare("Under a vmap of 64, values, µs", cases)
    compare("Under a vmap of 64, gradients, µs", cases, differentiated)


def schedules():
    table = Table("Each schedule, values, µs", "scan", *SCHEDULES)
    scans = [functools.partial(bx.associative_scan, schedule=name) for name in SCHEDULES]
    for fun, (label, _, elems) in (
        (products, product_case(500, 3)),
        (states, recurrence_case(4096, 256)),
    ):
        results = race({scan: functools.partial(fun, scan) for scan in scans}, elems, seconds=2)
        table.row(label, *map(microseconds, results.values()))


if __name__ == "__main__":
    main(__doc__, [values, gradients, both_outputs, matrices, batches, schedules])
