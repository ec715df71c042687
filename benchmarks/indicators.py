"""Indicators of 60,000 rows of 10 variables with 200 values, beside the ways that JAX offers.

Every cell is observed, because the baselines know no other kind.
"""

import jax
import jax.numpy as jnp
import numpy as np

import branchax as bx
from benchmarks.harness import Table, figure, main, milliseconds, race, ratio

ROWS, VARIABLES, VALUES, OUTPUTS = 60_000, 10, 200, 32


def one_hot(x):
    return jax.nn.one_hot(x, VALUES).reshape(len(x), -1)


def dense_product(x, weights):
    return one_hot(x) @ weights.reshape(-1, OUTPUTS)


def one_gather(x, weights):
    return weights[jnp.arange(VARIABLES), x].sum(axis=1)


def inputs(values=VALUES):
    x = jax.random.randint(jax.random.key(0), (ROWS, VARIABLES), 0, values)
    return x, jax.random.normal(jax.random.key(1), (VARIABLES, values, OUTPUTS))


def megabytes(result):
    return figure(result.peak_bytes / 1e6)


def dense():
    forms = {
        "filling the array": lambda x: jnp.full((ROWS, VARIABLES * VALUES), x[0, 0], float),
        "indicators": lambda x: bx.indicators(x, VALUES),
        "one_hot": one_hot,
        "gather from an identity": lambda x: jnp.eye(VALUES)[x].reshape(ROWS, -1),
        "indicators, log=True": lambda x: bx.indicators(x, VALUES, log=True),
        "log of one_hot": lambda x: jnp.log(one_hot(x)),
    }
    results = race(forms, inputs()[0], seconds=20)
    for ours, stock in (("indicators", "one_hot"), ("indicators, log=True", "log of one_hot")):
        assert jnp.array_equal(results[ours].output, results[stock].output)
    table = Table("Building the indicators", "form", "ms", "form / filling")
    for name, result in results.items():
        table.row(name, milliseconds(result), ratio(result, results["filling the array"]))


def compare_products(title, transform):
    forms = [bx.indicator_dot, dense_product, one_gather]
    results = race({form.__name__: transform(form) for form in forms}, *inputs(), seconds=6)
    ours = results["indicator_dot"]
    table = Table(title, "form", "ms", "form / ours", "peak MB", "compile s")
    for name, result in results.items():
        np.testing.assert_allclose(result.output, ours.output, rtol=1e-3, atol=1e-2)
        times = milliseconds(result), ratio(result, ours)
        table.row(name, *times, megabytes(result), f"{result.compile_seconds:.2f}")


def differentiated(form):
    return jax.grad(lambda x, weights: jnp.sum(form(x, weights) ** 2), argnums=1)


def dot():
    compare_products("Indicators times weights with 32 outputs", lambda form: form)
    compare_products("The gradient in the weights", differentiated)


def values():
    columns = "values", "table MB", "ms", "peak MB", "gradient ms", "gradient peak MB"
    table = Table("indicator_dot as the number of values grows", *columns)
    for count in (2, 200, 20_000):
        x, weights = inputs(count)
        forms = {"value": bx.indicator_dot, "gradient": differentiated(bx.indicator_dot)}
        results = race(forms, x, weights, seconds=1).values()
        cells = [show(result) for result in results for show in (milliseconds, megabytes)]
        table.row(f"{count:,}", figure(weights.nbytes / 1e6), *cells)


if __name__ == "__main__":
    main(__doc__, [dense, dot, values])
