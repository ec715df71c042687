"""Steps a batch of environments that build a new world whenever an episode ends.

Under `jax.vmap`, every lane builds a world at every step, and all but a few throw it away.
"""

import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import branchax as bx

SIDE, EPISODE = 16, 100


class State(NamedTuple):
    terrain: jax.Array
    position: jax.Array
    age: jax.Array
    key: jax.Array


def reset(key):
    key, terrain_key = jax.random.split(key)
    terrain = jax.random.permutation(terrain_key, SIDE * SIDE).reshape(SIDE, SIDE)
    return State(terrain, jnp.zeros(2, jnp.int32), jnp.int32(0), key)


def step(state):
    key, move_key = jax.random.split(state.key)
    position = (state.position + jax.random.randint(move_key, (2,), -1, 2)) % SIDE
    reward = state.terrain[*position]
    state = State(state.terrain, position, state.age + 1, key)
    return lax.cond(state.age >= EPISODE, lambda: reset(key), lambda: state), reward


def total_reward(vmap, states):
    return lax.scan(lambda states, _: vmap(step)(states), states, length=20)[1].sum()


if __name__ == "__main__":
    states = jax.jit(jax.vmap(reset))(jax.random.split(jax.random.key(0), 256))
    states = states._replace(age=jnp.arange(256) % EPISODE)
    print(bx.explain(bx.vmap(step), states))

    totals = []
    for name, vmap in [("jax.vmap", jax.vmap), ("bx.vmap", bx.vmap)]:
        rollout = jax.jit(total_reward, static_argnums=0).lower(vmap, states).compile()
        start = time.perf_counter()
        totals.append(int(rollout(states)))
        print(f"{name}: reward {totals[-1]:,} in {1e3 * (time.perf_counter() - start):.1f} ms")
    assert totals[0] == totals[1]
