"""Finds out whether a search of a game's true states would know more than its players do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from branchax.agents.games.environment import Environment, States
from branchax.agents.games.match import is_key
from branchax.agents.games.true_model import step_by_keys

_GAMES = 128
_MOVES = 32


def why_search_would_cheat(env: Environment) -> str | None:
    """Returns what a search would see that a player does not, or None if nothing is found."""
    if env.has_hidden_information:
        return "it has hidden information, which a search of its true states would see"
    if _look_alikes_diverge(env):
        return (
            "games that look the same go on differently under the same actions and the same key "
            "for step, so its states hold hidden information or a random key, and a search would "
            "foresee what the player cannot"
        )
    return None


@functools.lru_cache(maxsize=8)
def _look_alikes_diverge(env: Environment) -> bool:
    """Plays many starts with the same luck, and compares those that showed the player the same."""

    @jax.jit
    def start(key: Array) -> tuple[States, Array]:
        states = env.reset(key, _GAMES)
        # Where no two starts look the same, each still has a twin with another lane's keys.
        states = jax.tree.map(lambda x: jnp.concatenate([x, _rolled_if_keys(x)]), states)
        return states, _shown(env, states, jnp.zeros(2 * _GAMES))

    @jax.jit
    def move(key: Array, states: States) -> tuple[Array, States, Array, Array]:
        key, action_key, step_key = jax.random.split(key, 3)
        legal = env.legal_actions(states)
        ranks = jax.random.uniform(action_key, (1, env.num_actions))
        keys = jnp.broadcast_to(step_key, len(legal))
        step = step_by_keys(env, keys, states, jnp.where(legal, ranks, -1).argmax(axis=1))
        return key, step.states, _shown(env, step.states, step.rewards), legal.any(axis=1)

    key, start_key = jax.random.split(jax.random.key(0))
    states, shown = start(start_key)
    first_alike: dict[bytes, int] = {}
    twins = [first_alike.setdefault(row.tobytes(), i) for i, row in enumerate(np.asarray(shown))]
    is_live = np.ones(len(twins), bool)
    for _ in range(_MOVES):
        key, states, shown, had_a_move = move(key, states)
        is_live &= np.asarray(had_a_move)
        rows = np.asarray(shown)
        if not np.allclose(rows[is_live], rows[twins][is_live], 1e-3, 1e-5, equal_nan=True):
            return True
    return False


def _shown(env: Environment, states: States, rewards: Array) -> Array:
    """All that the player to move is told, as a row a lane. An end shows nothing more."""
    legal = env.legal_actions(states)
    seen = env.observe(states).reshape(len(legal), -1)
    return jnp.column_stack([rewards, legal, jnp.where(legal.any(axis=1)[:, None], seen, 0)])


def _rolled_if_keys(leaf: Array) -> Array:
    may_be_raw_keys = leaf.dtype == jnp.uint32 and leaf.shape[1:] == (2,)
    if may_be_raw_keys or is_key(leaf):
        return jnp.concatenate([leaf[1:], leaf[:1]])
    return leaf
