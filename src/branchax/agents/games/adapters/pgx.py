"""pgx's games.

pgx shuffles the players' ids, and allows every action once a game is over. Here player 0 is the
one who moves first, and a finished game has no legal action.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from branchax.agents.games.adapters.common import Adapter
from branchax.agents.games.environment import Environment, Step

_HIDDEN = {"kuhn_poker", "leduc_holdem"}


class State(NamedTuple):
    game: Any  # pgx's state, without the observation, which a search would copy to every node.
    first_id: Array  # pgx's id of the player who moved first.


class Pgx(Adapter):
    def __init__(self, env: Any) -> None:
        self.env, self.name = env, f"pgx/{env.id}"
        if env.num_players > 2:
            raise ValueError(f"{self.name} has {env.num_players} players. Agents play one or two.")
        first = jax.eval_shape(env.init, jax.random.key(0))
        self._observation = first.observation
        self.num_actions, self.num_players = len(first.legal_action_mask), env.num_players
        self.has_hidden_information = env.id in _HIDDEN

    def reset(self, key: Array, count: int) -> State:
        games = jax.vmap(self.env.init)(jax.random.split(key, count))
        return State(games.replace(observation=None), games.current_player)

    def legal_actions(self, states: State) -> Array:
        games = states.game
        return games.legal_action_mask & ~(games.terminated | games.truncated)[:, None]

    def step(self, key: Array, states: State, actions: Array) -> Step:
        def step_one(key: Array, game: Any, action: Array) -> tuple[Any, Array]:
            blank = jnp.zeros_like(self._observation)
            moved = self.env.step(game.replace(observation=blank), action, key)
            return moved.replace(observation=None), moved.rewards[game.current_player]

        keys = jax.random.split(key, len(actions))
        games, rewards = jax.vmap(step_one)(keys, states.game, actions.astype(jnp.int32))
        return Step(states._replace(game=games), rewards)

    def observe(self, states: State) -> Array:
        return jax.vmap(self.env.observe)(states.game).astype(float)

    def current_player(self, states: State) -> Array:
        return (states.game.current_player != states.first_id).astype(jnp.int32)

    def is_truncated(self, states: State) -> Array:
        return states.game.truncated & ~states.game.terminated


class Stones(Pgx):
    """A game whose observation starts with two planes: the mover's stones, and the other's."""

    def render(self, state: State) -> str:
        """Player 0 has X. Rows have numbers and columns letters, unless an action is a column."""
        states = jax.tree.map(lambda x: jnp.asarray(x)[None], state)
        seen = np.asarray(self.observe(states)[0])
        own, other = "OX" if self.current_player(states)[0] else "XO"
        cells = np.where(seen[..., 0], own, np.where(seen[..., 1], other, "."))
        rows = [" ".join(row) for row in cells]
        if self.env.id == "connect_four":
            return "\n".join([*rows, " ".join(map(self.action_name, range(self.num_actions)))])
        slant = " " if self.env.id == "hex" else ""
        lines = [f"{slant * index}{index + 1:2} {row}" for index, row in enumerate(rows)]
        return "\n".join(["   " + " ".join(self._letters), *lines])

    def action_name(self, action: int) -> str:
        if self.env.id == "connect_four":
            return str(action + 1)
        row, column = divmod(int(action), len(self._letters))
        if row == self._observation.shape[0]:
            return "swap" if self.env.id == "hex" else "pass"
        return f"{self._letters[column]}{row + 1}"

    @functools.cached_property
    def _letters(self) -> str:
        return "abcdefghjklmnopqrst"[: self._observation.shape[1]]  # As in Go, there is no i.


_CLASSES: dict[str, type[Pgx]] = dict.fromkeys(
    ["tic_tac_toe", "connect_four", "othello", "hex", "go_9x9", "go_19x19"], Stones
)


def names() -> tuple[str, ...]:
    import pgx

    return pgx.available_envs()


def make(name: str, **options: Any) -> Environment:
    import pgx

    return _CLASSES.get(name, Pgx)(pgx.make(name, **options))
