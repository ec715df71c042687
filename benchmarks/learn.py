"""`branchax.learn` beside what one writes with JAX, Equinox and Optax alone.

These are timed as a Python program calls them: from NumPy input to a result on the host.
"""

import functools
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.harness import Table, figure, main, race_calls
from benchmarks.models import init_mlp, mlp
from branchax import learn

KEY = jax.random.key(0)


def rows(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def one_prediction():
    columns = "weights", "`jax.jit` us", "`eqx.filter_jit` us", "ours us", "ours / `jax.jit`"
    table, x = Table("One prediction of an MLP of 4, 64, 64, 2", *columns), rows(4)
    module = eqx.nn.MLP(4, 2, 64, 2, key=KEY)
    arrays, rest = eqx.partition(module, eqx.is_array)
    plain = init_mlp(KEY, [4, 64, 64, 2])
    for name, apply, params, bare in [
        ("a list of arrays", mlp, plain, (lambda w, x: mlp(w, x), plain)),
        (
            "an Equinox module",
            lambda m, x: m(x),
            module,
            (lambda w, x: eqx.combine(w, rest)(x), arrays),
        ),
    ]:
        calls = {
            "bare": (jax.jit(bare[0]), bare[1]),
            "filtered": (eqx.filter_jit(apply), params),
            "ours": (learn.Predictor(apply, x), params),
        }
        seconds = race_calls(
            {k: lambda f=f, w=w: np.asarray(f(w, x)) for k, (f, w) in calls.items()}
        )
        cells = (figure(1e6 * each) for each in seconds.values())
        table.row(name, *cells, figure(seconds["ours"] / seconds["bare"]) + "x")


def compare(workload, against, theirs, ours):
    table = Table("Predictions", "workload", "against", "theirs ms", "ours ms", "speed-up")
    cells = figure(1e3 * theirs), figure(1e3 * ours), figure(theirs / ours) + "x"
    table.row(workload, against, *cells)


def wide():
    weights, x = init_mlp(KEY, [1024] * 4), rows(1024)
    batched, predict = jax.jit(mlp), learn.Predictor(mlp, x)
    seconds = race_calls(
        {
            "repeated": lambda: np.asarray(batched(weights, np.tile(x, (32, 1))))[0],
            "ours": lambda: predict(weights, x),
        }
    )
    workload = "one prediction, 3 layers of 1024"
    compare(workload, "repeating it to 32 rows", *seconds.values())


def random_sizes():
    weights, x = init_mlp(KEY, [4, 64, 64, 2]), rows(1000, 4)
    seconds = []
    for predict in jax.jit(lambda w, x: mlp(w, x)), learn.Predictor(mlp, x[0]):
        start = time.perf_counter()
        for size in np.random.default_rng(0).integers(1, 1001, 1000):
            np.asarray(predict(weights, x[:size]))
        seconds.append(time.perf_counter() - start)
    workload = "1,000 calls of 1 to 1,000 rows, with compilation"
    compare(workload, "`jax.jit`", *seconds)


def masked_stepper(model, optimizer):
    """The usual step at its best: every head runs, a mask picks the targets, and all is donated."""
    arrays, rest = eqx.partition(model, eqx.is_array)
    state = jax.tree.map(jnp.copy, (arrays, optimizer.init(arrays)))

    def loss(arrays, x, targets):
        outputs, total = jax.vmap(eqx.combine(arrays, rest))(x), 0
        for name, target in targets.items():
            errors = (outputs[name] - jnp.nan_to_num(target)) ** 2
            seen = ~jnp.isnan(target)
            total += (errors * seen).sum() / jnp.maximum(seen.sum(), 1)
        return total

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, x, targets):
        value, gradient = jax.value_and_grad(loss)(state[0], x, targets)
        updates, moments = optimizer.update(gradient, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    return stepper(step, state)


def stepper(step, state):
    def run(*batch):
        nonlocal state
        state, _ = jax.block_until_ready(step(state, *batch))

    return run


def steps_of(width, num_present, size=128):
    keys, optimizer, x = jax.random.split(KEY, 9), optax.adam(1e-4), rows(size, 64)
    heads = {f"task {i}": eqx.nn.MLP(width // 4, 16, width, 2, key=keys[i]) for i in range(8)}
    model = learn.MultiHead(eqx.nn.Linear(64, width // 4, key=keys[8]), heads)
    targets = {
        name: rows(size, 16) * (1 if i < num_present else np.nan) for i, name in enumerate(heads)
    }
    learner = learn.Learner(model, optimizer, dict.fromkeys(heads, optax.squared_error), x[0])
    masked = masked_stepper(model, optimizer)
    pure = stepper(jax.jit(learner.update, donate_argnums=0), jax.tree.map(jnp.copy, learner.state))
    return race_calls(
        {
            "masked": lambda: masked(x, targets),
            "learner": lambda: jax.block_until_ready((learner.step(x, targets), learner.state)),
            "pure": lambda: pure(x, targets),
        }
    )


def steps():
    columns = "masked ms", "`Learner` ms", "speed-up", "jitted `Update` ms", "speed-up"
    table = Table("A step on 128 rows", "heads with targets", "width of a head", *columns)
    for width, num_present in (1024, 1), (1024, 3), (1024, 8), (64, 1), (64, 3), (64, 8):
        masked, *ours = steps_of(width, num_present).values()
        cells = [
            cell for each in ours for cell in (figure(1e3 * each), figure(masked / each) + "x")
        ]
        table.row(f"{num_present} of 8", width, figure(1e3 * masked), *cells)


if __name__ == "__main__":
    main(__doc__, [one_prediction, wide, random_sizes, steps])
