"""One lane of a batched function gets what it gets in the batch, or the function is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from branchax._kernels.program import Unsupported
from branchax._lanes.one_lane import TracedBatch
from tests.support import assert_close, normal

W, TABLE = (
    normal(0, 4, 4),
    normal(1, 4, 4, 4),
)  # As many lanes as features, so axes can be confused.
KEY = jax.random.key(0)


def halve(x):
    return lax.while_loop(lambda s: s[0].sum() > 0.3, lambda s: (s[0] / 2, s[1] + 1), (abs(x), 0))


def double(x, times):
    return lax.while_loop(lambda s: s[0] < times, lambda s: (s[0] + 1, 2 * s[1]), (0, x))[1]


SEPARATE = {
    "network": lambda key, x: jax.nn.softmax(jax.nn.relu(x @ W + W[0])),
    "position": lambda key, x: x + W + jnp.arange(4)[:, None] / len(x),
    "noise": lambda key, x: x * jax.random.normal(key, x.shape),
    "keys": lambda key, x: jax.vmap(jax.random.uniform)(
        jax.vmap(jax.random.fold_in)(jax.random.split(key, 4), x.argmax(1))
    ),
    "no operand": lambda key, x: W,
    "lanes last": lambda key, x: (W @ x.T + W).T,
    "own weights": lambda key, x: jnp.einsum("bi,bij->bj", x, TABLE),
    "merged axes": lambda key, x: (
        (x[:, :, None] * W).reshape(16, 4) @ W + TABLE.reshape(16, 4)
    ).reshape(4, 16),
    "look-ups": lambda key, x: (
        W[x.argmax(1)],
        jnp.take_along_axis(W, x.argsort(1), 1),
        x[:, [2, 0]],
    ),
    "updates": lambda key, x: (
        jax.vmap(lambda w, x: w.at[x.argmax()].add(x[0]))(W, x).at[:, 1].set(0)
    ),
    "own row": lambda key, x: x[jnp.arange(4), x.argmax(1)] + (x * 2)[np.arange(4), 1],
    "reshaped with lanes last": lambda key, x: jax.vmap(lambda x: (W @ x).reshape(2, 2), 1)(x.T),
    "weights by rows": lambda key, x: jax.vmap(lambda x: W @ (W / W.sum() @ x) @ W.T)(x),
    "joined": lambda key, x: jnp.concatenate([x, W, jnp.ones((4, 1))], 1)[:, 2::2].cumsum(1),
    "convolution": lambda key, x: lax.conv(x[:, None], TABLE[:, :1], (1,), "SAME"),
    "scan": lambda key, x: jax.vmap(lambda x: lax.scan(lambda c, y: (c @ W + y, c), W[0], x))(x),
    "while": lambda key, x: jax.vmap(halve)(x),
    "shared loop": lambda key, x: lax.while_loop(
        lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * x), (0, W)
    )[1],
}
MIXING = {
    "mean": lambda key, x: x - x.mean(0),
    "gram": lambda key, x: x @ x.T,
    "transposed": lambda key, x: x.T,
    "symmetric": lambda key, x: x + x.T,
    "reversed": lambda key, x: x[::-1],
    "first lane": lambda key, x: x * x[:1],
    "other rows": lambda key, x: x[x.argmax(1)],
    "next row": lambda key, x: x[(jnp.arange(4) + 1) % 4, x.argmax(1)],
    "interleaved": lambda key, x: x.T.reshape(2, 8).reshape(4, 4),
    "scan over lanes": lambda key, x: lax.scan(lambda c, y: (c + y, c), W[0], x)[1],
    "shared condition": lambda key, x: halve(x)[0],
    "loop for each feature": lambda key, x: jax.vmap(double, (1, 0), 1)(x, jnp.arange(4)),
    "callback": lambda key, x: jax.pure_callback(np.sin, x, x),
}


@pytest.mark.parametrize("name", SEPARATE)
def test_each_lane_gets_its_own_result(name):
    fun, x = SEPARATE[name], normal(2, 4, 4)
    step = TracedBatch(fun, KEY, x).one_lane()
    actual = jax.jit(
        lambda: lax.map(lambda pair: step(pair[0], KEY, pair[1]), (jnp.arange(4), x))
    )()
    assert_close(actual, jax.jit(fun)(KEY, x))


@pytest.mark.parametrize("name", MIXING)
def test_what_mixes_lanes_is_refused(name):
    with pytest.raises(Unsupported):
        TracedBatch(MIXING[name], KEY, normal(2, 4, 4)).one_lane()


def test_a_loop_leaks_no_tracer():
    with jax.checking_leaks():
        TracedBatch(SEPARATE["shared loop"], KEY, normal(2, 4, 4)).one_lane()


def test_a_lane_finds_its_own_row_in_a_shard():
    mesh, lanes = jax.make_mesh((2,), ("lanes",)), jax.P("lanes")

    @jax.shard_map(mesh=mesh, in_specs=lanes, out_specs=lanes)
    def by_lane(x):
        step = TracedBatch(SEPARATE["own row"], KEY, x).one_lane()
        numbers = lax.pcast(jnp.arange(4), "lanes", to="varying")
        return lax.map(lambda pair: step(pair[0], KEY, pair[1]), (numbers, x))

    x = np.asarray(normal(2, 8, 4))
    actual = jax.jit(by_lane)(jax.device_put(x, jax.NamedSharding(mesh, lanes)))
    assert_close(np.asarray(actual), x.max(1) + 2 * x[:, 1])
