"""Finds out whether a search of a game's true states would know more than its players do.

Games in which the player to move has seen and done the same are in one information set. Unless
something is hidden, they must go on alike under the same actions and keys. This tries that in
random play, from the start and after each of the first few moves. It cannot see what is first
hidden later, or what seldom matters.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from branchax.agents.games.environment import Environment, States
from branchax.agents.games.match import is_key
from branchax.agents.games.true_model import step_by_keys

_GAMES = 256
_OPENING_MOVES = 4  # Each game makes these with its own keys, as when cards are dealt.
_COMPARED_MOVES = 32


class _View(NamedTuple):
    """What the player to move is told in each game."""

    shown: Float[Array, "B features"]  # The last reward, the legal actions and the observation.
    movers: Int[Array, "B"]
    is_live: Bool[Array, "B"]


def why_search_would_cheat(env: Environment) -> str | None:
    """Returns what a search would see that a player does not, or None if nothing is found."""
    if env.has_hidden_information:
        return "it has hidden information, which a search of its true states would see"
    if env.has_hidden_information is None and _hides_something(env):
        return (
            "games that look the same go on differently under the same actions and the same key "
            "for step, so its states hold hidden information or a random key, and a search would "
            "foresee what the player cannot (to allow that, set has_hidden_information = False)"
        )
    return None


@functools.lru_cache(maxsize=8)
def _hides_something(env: Environment) -> bool:
    states, view = _start(env)
    # What each player has seen and done in each game. Both are told every reward.
    histories: list[list[list[object]]] = [[[], []] for _ in range(_GAMES)]
    seeds = np.arange(_GAMES)
    for _ in range(1 + _OPENING_MOVES):
        shown, movers, _ = jax.device_get(view)
        for both, row, mover in zip(histories, shown, movers.tolist()):
            both[mover].append(row.tobytes())
            both[1 - mover].append(float(row[0]))
        recalled = [(mover, *both[mover]) for both, mover in zip(histories, movers.tolist())]
        first_alike: dict[tuple[object, ...], int] = {}
        alike = [first_alike.setdefault(history, game) for game, history in enumerate(recalled)]
        if _diverge(env, states, view, alike):
            return True
        seeds = seeds + _GAMES
        states, view, actions = _move(env, seeds, states, view.is_live)
        for both, action, mover in zip(histories, actions.tolist(), movers.tolist()):
            both[mover].append(action)
    return False


def _diverge(env: Environment, states: States, view: _View, alike: list[int]) -> bool:
    """Plays all games with the same keys. Returns whether any leaves the one that it is like."""
    for seed in range(_COMPARED_MOVES):
        if not (is_live := np.asarray(view.is_live)).any():
            break
        states, view, _ = _move(env, np.full(_GAMES, seed), states, view.is_live)
        shown = np.asarray(view.shown)
        if not np.allclose(shown[is_live], shown[alike][is_live], 1e-3, 1e-5, equal_nan=True):
            return True
    return False


@functools.partial(jax.jit, static_argnums=0)
def _start(env: Environment) -> tuple[States, _View]:
    states = env.reset(jax.random.key(0), _GAMES // 2)
    # Where no two starts look the same, each still has a copy with another lane's keys.
    states = jax.tree.map(lambda x: jnp.concatenate([x, _rolled_if_keys(x)]), states)
    return states, _view(env, states, jnp.zeros(_GAMES))


@functools.partial(jax.jit, static_argnums=0)
def _move(
    env: Environment, seeds: np.ndarray, states: States, is_live: Bool[Array, "B"]
) -> tuple[States, _View, Array]:
    """Makes a random move in each game, and also returns its action. Equal seeds draw the same."""
    action_keys, step_keys = jax.vmap(lambda x: tuple(jax.random.split(jax.random.key(x))))(seeds)
    ranks = jax.vmap(lambda key: jax.random.uniform(key, (env.num_actions,)))(action_keys)
    actions = jnp.where(env.legal_actions(states), ranks, -1).argmax(axis=1)
    step = step_by_keys(env, step_keys, states, actions)
    view = _view(env, step.states, step.rewards)
    return step.states, view._replace(is_live=view.is_live & is_live), actions


def _view(env: Environment, states: States, rewards: Array) -> _View:
    legal = env.legal_actions(states)
    is_live = legal.any(axis=1)
    seen = jnp.where(is_live[:, None], env.observe(states).reshape(len(legal), -1), 0)
    movers = jnp.where(is_live, env.current_player(states), 0).astype(int)
    return _View(jnp.column_stack([rewards, legal, seen]).astype(float), movers, is_live)


def _rolled_if_keys(leaf: Array) -> Array:
    may_be_raw_keys = leaf.dtype == jnp.uint32 and leaf.shape[1:] == (2,)
    if may_be_raw_keys or is_key(leaf):
        return jnp.concatenate([leaf[1:], leaf[:1]])
    return leaf
