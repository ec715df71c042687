"""Small programs with branches and loops, and their check against `jax.vmap`."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

import branchax as bx
from tests.support import assert_close, normal

compact = functools.partial(bx.vmap, strategy="compact")
X, W = normal(0, 19, 3), normal(1, 3, 3) / 2


def branchy(w, x):
    index = (x[0] > 0) + 1 * (x[1] > 0)
    return lax.switch(index, [lambda: jnp.tanh(x @ w), lambda: x * w[0], lambda: w[1]])


def loopy(w, x):
    def iterate(state):
        return state[0] + 1, jnp.sin(state[1] @ w) + x

    return lax.while_loop(lambda state: state[0] < 6 * x[0], iterate, (0, jnp.ones_like(x)))[1]


def both(w, x):
    return loopy(w, branchy(w, x))


def by_where(pred, true_fun, false_fun, x):
    """The oracle of `batched_cond` for functions that need the whole batch."""
    return jnp.where(pred[:, None], true_fun(x), false_fun(x))


def check(program, *args):
    """`program` takes a vmap, then the arguments. Ours must compact something, and agree."""
    ours = functools.partial(program, compact)
    assert any(step.compacted for step in bx.explain(ours, *args))
    assert_close(jax.jit(ours)(*args), jax.jit(functools.partial(program, jax.vmap))(*args), 1e-4)


def over_x(fun):
    return lambda vmap, w, x: vmap(fun, (None, 0))(w, x)


def total(fun):
    return lambda *args: jnp.sum(jnp.sin(fun(*args)))
