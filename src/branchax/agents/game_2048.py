"""The rules of 2048, on a batch of boards, with the slide and the spawn apart.

A board is 16 exponents, row by row: 0 is an empty cell and `n` is the tile `2 ** n`. The actions
are left, up, right and down. Outcome `c` spawns a 2 in cell `c`, and outcome `16 + c` a 4.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from branchax import indicators
from branchax.agents.environment import Game

Boards = Int[Array, "B 16"]

# For each action, the cells in the order that makes it a slide to the left.
_VIEWS = np.stack([np.rot90(np.arange(16).reshape(4, 4), turns).ravel() for turns in range(4)])
_VIEWS_UNDONE = np.argsort(_VIEWS, axis=1)
_SPAWN_LOGITS = np.log([[[0.9], [0.1]]]).astype(np.float32)
# Finite, so that a softmax is defined on a full board too.
IMPOSSIBLE = -1e9

_SYMMETRIES = np.concatenate([_VIEWS, _VIEWS.reshape(4, 4, 4).swapaxes(1, 2).reshape(4, 16)])
# Two rows with a cell beside their end, and two blocks of 2 by 2 with a cell beside them.
_TUPLES = _SYMMETRIES[:, [[0, 1, 2, 3, 4], [4, 5, 6, 7, 8], [0, 1, 2, 4, 5], [4, 5, 6, 8, 9]]]


def new_boards(key: Array, count: int) -> Boards:
    boards = jnp.zeros((count, 16), jnp.int8)
    for spawn_key in jax.random.split(key):
        boards = spawn_at_random(spawn_key, boards)
    return boards


def slide(boards: Boards, actions: Int[Array, "B"]) -> tuple[Boards, Int[Array, "B"]]:
    """Returns the afterstates and the points scored. An illegal action changes nothing."""
    slid, points = _slide_left(jnp.take_along_axis(boards, jnp.asarray(_VIEWS)[actions], axis=1))
    return jnp.take_along_axis(slid, jnp.asarray(_VIEWS_UNDONE)[actions], axis=1), points


def slide_every_way(boards: Boards) -> tuple[Int[Array, "B 4 16"], Int[Array, "B 4"]]:
    slid, points = jax.vmap(_slide_left)(boards[:, _VIEWS])
    return slid[:, np.arange(4)[:, None], _VIEWS_UNDONE], points


def legal_actions(boards: Boards) -> Bool[Array, "B 4"]:
    return (slide_every_way(boards)[0] != boards[:, None]).any(axis=2)


def spawn_logits(afterstates: Boards) -> Float[Array, "B 32"]:
    return jnp.where(afterstates[:, None] == 0, _SPAWN_LOGITS, IMPOSSIBLE).reshape(-1, 32)


def spawn(afterstates: Boards, outcomes: Int[Array, "B"]) -> Boards:
    is_four, cell = jnp.divmod(outcomes[:, None], 16)
    tiles = 1 + is_four.astype(afterstates.dtype)
    return jnp.where(jnp.arange(16)[None] == cell, tiles, afterstates)


def spawn_at_random(key: Array, afterstates: Boards) -> Boards:
    return spawn(afterstates, jax.random.categorical(key, spawn_logits(afterstates)))


class Game2048(Game):
    num_actions, num_outcomes, num_patterns = 4, 32, 16**5
    settings: ClassVar[dict[str, Any]] = {"muzero": {"min_value": 0, "max_value": 4000}}

    def reset(self, key: Array, count: int) -> Boards:
        return new_boards(key, count)

    def legal_actions(self, states: Boards) -> Array:
        return legal_actions(states)

    def act(self, states: Boards, actions: Array) -> tuple[Boards, Array]:
        return slide(states, actions)

    def act_every_way(self, states: Boards) -> tuple[Array, Array]:
        return slide_every_way(states)

    def outcome_logits(self, afterstates: Boards) -> Array:
        return spawn_logits(afterstates)

    def resolve(self, afterstates: Boards, outcomes: Array) -> Boards:
        return spawn(afterstates, outcomes)

    def observe(self, states: Boards) -> Float[Array, "B 256"]:
        return indicators(jnp.minimum(states, 15), 16)

    def patterns(self, afterstates: Boards) -> Int[Array, "B 8 4"]:
        cells = jnp.minimum(afterstates, 15).astype(jnp.int32)
        return sum(cells[:, _TUPLES[..., i]] << 4 * i for i in range(5))  # type: ignore[return-value]


GAME_2048 = Game2048()


def _slide_left(boards: Boards) -> tuple[Boards, Array]:
    columns = list(jnp.unstack(boards.reshape(-1, 4, 4), axis=2))
    for place in (2, 1, 0):
        columns = _without(columns, place, columns[place] == 0)
    points = jnp.zeros(columns[0].shape, jnp.int32)
    for place in range(3):
        merges = (columns[place] > 0) & (columns[place] == columns[place + 1])
        columns = _without(columns, place + 1, merges)
        columns[place] += merges
        points += jnp.where(merges, 1 << columns[place].astype(jnp.int32), 0)
    return jnp.stack(columns, axis=2).reshape(-1, 16), points.sum(axis=1, dtype=jnp.int32)


def _without(columns: list[Array], place: int, removed: Array) -> list[Array]:
    """Takes the cell at `place` out of some rows, and moves the later cells up."""
    moved = zip(columns[place:], [*columns[place + 1 :], jnp.zeros_like(columns[0])])
    return columns[:place] + [jnp.where(removed, later, cell) for cell, later in moved]
