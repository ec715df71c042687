"""The proof must pass ordinary models, and nothing whose lanes can tell where they are."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import branchax as bx
from branchax import ode
from branchax._lanes.batch_function import BatchFunction
from branchax._lanes.independence import find_dependence
from tests.support import assert_close, integers, normal

LANES, KEY = 12, jax.random.key(0)
X, IDS, W = normal(0, LANES, 4, 6), integers(1, 4, LANES), normal(2, 6, 6)


def flax_model(module, **options):
    def apply(x, ids):
        with jax.ensure_compile_time_eval():
            if not variables:
                variables.update(module.init(KEY, X))
        return module.apply(variables, x, **options)

    variables = {}
    return apply


def equinox_model(make, call=lambda module, x: module(x)):
    module = make(key=KEY)
    return lambda x, ids: jax.vmap(lambda row: call(module, row))(x)


def counted_loop(x, ids):
    return lax.scan(lambda h, step: (jnp.tanh(h @ W + step), h), x[:, 0], x.swapaxes(0, 1))[0]


def decayed(x):
    return ode.solve(lambda t, y, rate: -rate * y, x[0], jnp.array([0.0, 1.0]), x[1] ** 2).ys


def rows(x):
    return jnp.arange(len(x))


INDEPENDENT = {
    "own row by position": lambda x, ids: x[rows(x), ids],
    "own row by NumPy's position": lambda x, ids: x[np.arange(len(x)), ids, 1:],
    "own entries": lambda x, ids: x[rows(x)[:, None], ids[:, None], jnp.arange(3)],
    "written to its own row": lambda x, ids: x.at[rows(x), ids].add(x[:, 0]),
    "our switch": lambda x, ids: bx.batched_switch(ids, [jnp.sin, lambda x: x @ W], x),
    "our vmap": bx.vmap(lambda x, i: lax.cond(i > 1, lambda: x @ W, lambda: x), strategy="compact"),
    "our recurrence": lambda x, ids: bx.linear_recurrence(0.5, x, initial=x[:, 0], axis=1),
    "our scan": lambda x, ids: bx.associative_scan(jnp.add, jnp.tile(x, 6), axis=2),
    "nested, in each lane": jax.vmap(bx.nested(lambda x, i: jnp.sin(x @ W) * i)),
    "nested, on the batch": bx.nested(lambda x, ids: jnp.sin(x @ W)),
    "our solve": lambda x, ids: jax.vmap(decayed)(x),
    "mlp": lambda x, ids: jax.nn.gelu(jax.nn.relu(x @ W) @ W).reshape(len(x), -1),
    "softmax": lambda x, ids: jax.nn.log_softmax(x) + jax.nn.logsumexp(x, -1, keepdims=True),
    "merged axes": lambda x, ids: (x.reshape(-1, 6) @ W).reshape(x.shape),
    "one hot": lambda x, ids: jnp.concatenate([x[:, 0], jax.nn.one_hot(ids, 4)], axis=1),
    "look-up": lambda x, ids: W[ids] + jnp.take(W, ids, axis=1).T + W[ids, ids][:, None],
    "own row": lambda x, ids: jnp.take_along_axis(x, ids[:, None, None], axis=1),
    "vmapped indexing": jax.vmap(lambda x, i: x.at[i].add(x[i - 1]).at[0, i].set(1.0)),
    "vmapped switch": jax.vmap(lambda x, i: lax.switch(i, [jnp.sin, jnp.cos, jnp.abs], x)),
    "per-lane keys": jax.vmap(lambda x, i: jax.random.normal(jax.random.fold_in(KEY, i), (3,))),
    "one draw for all": lambda x, ids: x + jax.random.normal(KEY, (6,)),
    "sorting": lambda x, ids: jnp.sort(x).cumsum(1) + jnp.argsort(x) + lax.top_k(x, 1)[0],
    "shapes": lambda x, ids: jnp.roll(jnp.pad(jnp.stack([x, x[..., ::-1]], 1), 0), 1, axis=2),
    "scan": counted_loop,
    "passed through": lambda x, ids: lax.optimization_barrier((jax.device_put(x), ids))[0],
    "attention": lambda x, ids: jax.nn.dot_product_attention(*[x.reshape(-1, 4, 2, 3)] * 3),
    "flax dense": flax_model(nn.Sequential([nn.Dense(5), nn.LayerNorm(), nn.silu, nn.RMSNorm()])),
    "flax conv": flax_model(
        nn.Sequential([nn.Conv(4, (3,)), nn.GroupNorm(2), lambda x: nn.max_pool(x, (2,))])
    ),
    "flax attention": flax_model(nn.MultiHeadDotProductAttention(2)),
    "flax frozen batch norm": flax_model(nn.BatchNorm(use_running_average=True)),
    "equinox mlp": equinox_model(lambda key: eqx.nn.MLP(6, 3, 8, 2, key=key), lambda m, x: m(x[0])),
    "equinox conv": equinox_model(lambda key: eqx.nn.Conv1d(4, 2, 3, key=key)),
    "equinox norm": equinox_model(lambda key: eqx.nn.LayerNorm((4, 6))),
    "equinox attention": equinox_model(
        lambda key: eqx.nn.MultiheadAttention(2, 6, key=key), lambda m, x: m(x, x, x)
    ),
    "equinox gru": equinox_model(lambda key: eqx.nn.GRUCell(6, 6, key=key), lambda m, x: m(*x[:2])),
}

DEPENDENT = {
    "position": lambda x, ids: rows(x),
    "position, as an index into a row": lambda x, ids: x[ids, rows(x)],
    "position, twice": lambda x, ids: x[rows(x), rows(x)],
    "the next row": lambda x, ids: x[rows(x) + 1, ids],
    "position in a loop": lambda x, ids: lax.fori_loop(0, 2, lambda _, i: i + ids, rows(x)),
    "written to other rows": lambda x, ids: x.at[ids, rows(x)].set(0),
    "a recurrence over lanes": lambda x, ids: bx.linear_recurrence(0.5, x),
    "a scan over lanes": lambda x, ids: bx.associative_scan(jnp.add, x),
    "a mean in our switch": lambda x, ids: bx.batched_switch(
        ids, [jnp.sin, lambda x: x - x.mean(0)], x, strategy="compact"
    ),
    "a mean in nested": bx.nested(lambda x, ids: x - x.mean(0)),
    "number of lanes, in nested": lambda x, ids: jax.vmap(bx.nested(lambda y: y / len(x)))(x),
    "number of lanes": lambda x, ids: x / x.shape[0],
    "number of lanes, in an array": lambda x, ids: x * np.full(6, len(x), np.float32),
    "number of lanes, as a power": lambda x, ids: x ** len(x),
    "number of lanes, as iterations": lambda x, ids: lax.fori_loop(
        0, len(x), lambda _, h: h / 2, x
    ),
    "number of lanes, in a jit": lambda x, ids: jax.jit(lambda y: y + len(y))(x),
    "other code": lambda x, ids: jnp.sin(x) if len(x) == LANES else jnp.cos(x),
    "batch mean": lambda x, ids: x - x.mean(axis=0),
    "batch maximum": lambda x, ids: x / x.max(),
    "flax batch norm": lambda x, ids: flax_model(nn.BatchNorm(False), mutable=True)(x, ids)[0],
    "noise": lambda x, ids: x + jax.random.normal(KEY, x.shape),
    "split key": lambda x, ids: jax.vmap(jax.random.normal)(jax.random.split(KEY, len(x))),
    "rbg keys": jax.vmap(lambda x, i: jax.random.normal(jax.random.key(i, impl="rbg"))),
    "table by position": lambda x, ids: X[jnp.arange(len(x)), ids],
    "sliced table": lambda x, ids: x + X[: len(x)],
    "fixed size": lambda x, ids: x + X,
    "first lane": lambda x, ids: x + x[0],
    "other lanes": lambda x, ids: x[ids],
    "reversed": lambda x, ids: x[::-1],
    "rolled": lambda x, ids: jnp.roll(x, 1, axis=0),
    "running sum": lambda x, ids: x.cumsum(axis=0),
    "sorted lanes": lambda x, ids: jnp.sort(x, axis=0),
    "scrambled": lambda x, ids: x.reshape(4, -1, 6).swapaxes(0, 1),
    "interleaved": lambda x, ids: x.swapaxes(0, 1).reshape(x.shape) + x,
    "attention over lanes": lambda x, ids: x[:, 0] @ x[:, 0].T @ x[:, 0],
    "scan over lanes": lambda x, ids: lax.scan(lambda total, row: (total + row,) * 2, x[0], x)[1],
    "scan over lanes from zero": lambda x, ids: lax.scan(lambda c, row: (c + 1, row + c), 0, x)[1],
    "written to one lane": lambda x, ids: x.at[0].set(0),
    "any lane": lambda x, ids: lax.cond(ids.any(), jnp.sin, jnp.cos, x),
    "callback": lambda x, ids: jax.pure_callback(np.flip, x, x),
}


def verdict(fun):
    return find_dependence(BatchFunction("model", fun, (X, IDS), LANES), [8, 2])


@pytest.mark.parametrize("name", INDEPENDENT)
def test_proved(name):
    fun, lanes = INDEPENDENT[name], np.array([7, 0, 3, 3, 11, 5, 1, 2])
    assert verdict(fun) is None
    assert_close(*jax.jit(lambda x, ids: (fun(x[lanes], ids[lanes]), fun(x, ids)[lanes]))(X, IDS))


@pytest.mark.parametrize("name", DEPENDENT)
def test_not_proved(name):
    assert verdict(DEPENDENT[name]) is not None


def test_the_reason_names_the_operation_and_its_line():
    reason = verdict(DEPENDENT["running sum"])
    assert "`cumsum`" in reason
    assert "test_independence.py" in reason
