"""Plays 2048 by Stochastic MuZero's search on the true rules, with a hand-made evaluation."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from branchax import _checks, mcts
from branchax.agents import game_2048 as game
from branchax.agents.game_2048 import Boards

# A node holds three 4-byte numbers for each of its 36 edges, and a few more of its own.
_BYTES_PER_NODE = 800
_BYTES_PER_GAME = 4000
# Below this, dropping finished games from the batch saves less than compiling again costs.
_SMALLEST_BATCH = 64


class Games(NamedTuple):
    """A batch of games, on the host."""

    boards: np.ndarray  # [B, 16] exponents.
    scores: np.ndarray
    moves: np.ndarray
    finished: np.ndarray


def play_2048(num_games: int, num_simulations: int, seed: int = 0) -> Iterator[Games]:
    """Plays games side by side, and yields all of them after each move, until the last one ends."""
    num_games = _checks.check_count("num_games", num_games, minimum=1)
    num_simulations = _checks.check_count("num_simulations", num_simulations, minimum=1)
    key, start_key = jax.random.split(jax.random.key(seed))
    zeros = np.zeros(num_games, np.int32)
    games = Games(np.array(game.new_boards(start_key, num_games)), zeros, zeros, zeros > 0)
    batch = np.arange(num_games)
    while playing := int(np.count_nonzero(~games.finished)):
        if len(batch) // 2 >= max(playing, _SMALLEST_BATCH):
            batch = np.argsort(games.finished, kind="stable")[: len(batch) // 2]
        key, moved = _move(key, Games(*(field[batch] for field in games)), num_simulations)
        games = Games(*(field.copy() for field in games))
        for field, values in zip(games, moved):
            field[batch] = values
        yield games


def bytes_needed(num_games: int, num_simulations: int) -> int:
    """An upper estimate of the memory that `play_2048` takes."""
    return num_games * (_BYTES_PER_GAME + (num_simulations + 1) * _BYTES_PER_NODE)


@functools.partial(jax.jit, static_argnames="num_simulations")
def _move(key: Array, games: Any, num_simulations: int) -> tuple[Array, Any]:
    key, search_key, spawn_key = jax.random.split(key, 3)
    actions = _choose(search_key, games.boards, num_simulations)
    afterstates, points = game.slide(games.boards, actions)
    boards = jnp.where(
        games.finished[:, None], games.boards, game.spawn_at_random(spawn_key, afterstates)
    )
    finished = ~game.legal_actions(boards).any(axis=1)
    return key, (boards, games.scores + points, games.moves + ~games.finished, finished)


def _choose(key: Array, boards: Boards, num_simulations: int) -> Array:
    here = _arrive(boards)
    root = mcts.RootFnOutput(prior_logits=here.action_logits, value=here.value, embedding=boards)
    return mcts.stochastic_muzero_policy(
        None,
        key,
        root,
        _slide,
        _spawn,
        num_simulations,
        invalid_actions=~game.legal_actions(boards),
        dirichlet_fraction=0,
        temperature=0,
    ).action


def _slide(params: None, key: Array, actions: Array, boards: Boards) -> tuple[Any, Boards]:
    afterstates, _ = game.slide(boards, actions)
    output = mcts.DecisionRecurrentFnOutput(
        chance_logits=game.spawn_logits(afterstates), afterstate_value=evaluate(afterstates)
    )
    return output, afterstates


def _spawn(params: None, key: Array, outcomes: Array, afterstates: Boards) -> tuple[Any, Boards]:
    boards = game.spawn(afterstates, outcomes)
    return _arrive(boards), boards


def _arrive(boards: Boards) -> mcts.ChanceRecurrentFnOutput:
    """A board is worth its best afterstate. Nothing follows a dead one, so its discount is 0."""
    afterstates, _ = game.slide_every_way(boards)
    legal = (afterstates != boards[:, None]).any(axis=2)
    ratings = jnp.where(legal, jax.vmap(evaluate)(afterstates), 0)
    alive = legal.any(axis=1).astype(jnp.float32)
    return mcts.ChanceRecurrentFnOutput(
        action_logits=jnp.where(legal, 0.0, game.IMPOSSIBLE),
        value=alive * ratings.max(axis=1),
        reward=jnp.zeros_like(alive),
        discount=alive,
    )


def evaluate(boards: Boards) -> Float[Array, "B"]:
    """Rates how long a board can be kept alive, on a scale where a dead one is 0.

    It likes rows and columns that are sorted, tiles that can merge, and few tiles for their sum.
    """
    grid = boards.reshape(-1, 4, 4).astype(jnp.float32)
    lines = jnp.concatenate([grid, grid.swapaxes(1, 2)], axis=1)
    steps = jnp.diff(lines**3, axis=2)
    unsorted = jnp.minimum(jnp.maximum(steps, 0).sum(axis=2), jnp.maximum(-steps, 0).sum(axis=2))
    pairs = ((steps == 0) & (lines[..., 1:] > 0)).sum(axis=(1, 2))
    clutter = (grid**3 + 100 * (grid > 0)).sum(axis=(1, 2))
    return 30_000 + 30 * pairs - unsorted.sum(axis=1) - clutter
