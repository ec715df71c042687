"""The rules of 2048, on a batch of boards, with the slide and the spawn apart.

A board is 16 exponents, row by row: 0 is an empty cell and `n` is the tile `2 ** n`. The actions
are left, up, right and down. Outcome `c` spawns a 2 in cell `c`, and outcome `16 + c` a 4.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import optimization_barrier
from jaxtyping import Bool, Float, Int

from branchax import indicators
from branchax.agents.games.game import Game

__all__ = [
    "Game2048",
    "legal_actions",
    "new_boards",
    "slide",
    "slide_every_way",
    "spawn",
    "spawn_at_random",
    "spawn_logits",
]

Boards = Int[Array, "B 16"]

# For each action, the cells in the order that makes it a slide to the left.
_VIEWS = np.stack([np.rot90(np.arange(16).reshape(4, 4), turns).ravel() for turns in range(4)])
_LINES = _VIEWS.reshape(16, 4).T  # By column, and then by action and row.
_LINES_UNDONE = np.argsort((_LINES + 16 * (np.arange(16) // 4)).ravel()).reshape(4, 16)
_SPAWN_LOGITS = np.log([[[0.9], [0.1]]]).astype(np.float32)
# Finite, so that a softmax is defined on a full board too.
IMPOSSIBLE = -1e9

_SYMMETRIES = np.concatenate([_VIEWS, _VIEWS.reshape(4, 4, 4).swapaxes(1, 2).reshape(4, 16)])
# Those of Yeh et al. (2016): two rows with two cells beside their end, and two blocks of 2 by 3.
_TUPLES = [[0, 1, 2, 3, 4, 5], [4, 5, 6, 7, 8, 9], [0, 1, 2, 4, 5, 6], [4, 5, 6, 8, 9, 10]]
# A pattern has a tuple's cells as its hexadecimal digits, and float32 holds six of those exactly.
_DIGITS = (16 ** np.arange(6) @ np.eye(16)[_SYMMETRIES[:, _TUPLES].reshape(32, 6)]).T.astype("f4")


def new_boards(key: Array, count: int) -> Boards:
    """Returns the first boards of `count` games, `[count, 16]`, with two random tiles each."""
    boards = jnp.zeros((count, 16), jnp.int8)
    for spawn_key in jax.random.split(key):
        boards = spawn_at_random(spawn_key, boards)
    return boards


def slide(boards: Boards, actions: Int[Array, "B"]) -> tuple[Boards, Int[Array, "B"]]:
    """Returns the afterstates and the points scored. An illegal action changes nothing."""
    afterstates, points = slide_every_way(boards)
    afterstate = jnp.take_along_axis(afterstates, actions[:, None, None], axis=1)
    return afterstate[:, 0], jnp.take_along_axis(points, actions[:, None], axis=1)[:, 0]


def slide_every_way(boards: Boards) -> tuple[Int[Array, "B 4 16"], Int[Array, "B 4"]]:
    """Returns the afterstates `[B, 4, 16]` and the points `[B, 4]` of all four actions."""
    # With the lanes last, a CPU vectorises this. The barriers stop XLA from redoing a stage.
    columns = list(optimization_barrier(_rows(boards.T, _LINES)))
    for place in (2, 1, 0):
        columns = _without(columns, place, columns[place] == 0)
    columns, points = _merged(list(optimization_barrier(jnp.stack(columns))))
    cells = _rows(optimization_barrier(jnp.stack(columns)).reshape(64, -1), _LINES_UNDONE)
    return cells.transpose(2, 0, 1), points.reshape(4, 4, -1).sum(axis=1, dtype=jnp.int32).T


def legal_actions(boards: Boards) -> Bool[Array, "B 4"]:
    """Returns whether each action would move a tile, `[B, 4]`."""
    columns = optimization_barrier(_rows(boards.T, _LINES))
    ahead, tiles = columns[:-1], columns[1:]
    can_move = (tiles > 0) & ((ahead == 0) | (ahead == tiles))
    return (can_move[0] | can_move[1] | can_move[2]).reshape(4, 4, -1).any(axis=1).T


def spawn_logits(afterstates: Boards) -> Float[Array, "B 32"]:
    """Returns the logits of the outcomes, `[B, 32]`. Only an empty cell can get a tile."""
    return jnp.where(afterstates[:, None] == 0, _SPAWN_LOGITS, IMPOSSIBLE).reshape(-1, 32)


def spawn(afterstates: Boards, outcomes: Int[Array, "B"]) -> Boards:
    """Returns the boards with the tile that each of the outcomes, `[B]`, stands for."""
    is_four, cell = jnp.divmod(outcomes[:, None], 16)
    tiles = 1 + is_four.astype(afterstates.dtype)
    return jnp.where(jnp.arange(16)[None] == cell, tiles, afterstates)


def spawn_at_random(key: Array, afterstates: Boards) -> Boards:
    """Returns the boards with one new tile each, drawn from `spawn_logits`."""
    return spawn(afterstates, jax.random.categorical(key, spawn_logits(afterstates)))


class Game2048(Game):
    num_actions = 4
    num_outcomes = 32
    num_patterns = 16**6
    has_hidden_information = False
    # The spawns explore enough, and a random move can ruin a board.
    settings: ClassVar[dict[str, dict[str, object]]] = {
        "n-tuple": {
            "exploration": 0,
            "lanes": 512,
            "moves": 2048,
            "learning_rate": 1,
            "total_rate": 2,  # Boards that share one weight differ in most of their others.
            "decay_steps": 10**8,
            "trace": 0.7,
        },
        "muzero": {
            "lanes": 512,
            "moves": 16,
            "exploration": 0,
            "trace": 0.8,
            "batch": 1024,
            "steps": 8,
            "learning_rate": 5e-3,
        },
    }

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

    def draw(self, key: Array, afterstates: Boards) -> tuple[Boards, Array]:
        """Counts empty cells, which is quicker than the general way."""
        which, size = jax.random.uniform(key, (2, len(afterstates)))
        empties = (afterstates == 0) @ np.triu(np.ones((16, 16), np.float32))
        cells = (empties < ((1 - which) * empties[:, -1])[:, None]).sum(axis=1)
        outcomes = cells + 16 * (size < 0.1)
        return spawn(afterstates, outcomes), outcomes

    def observe(self, states: Boards) -> Float[Array, "B 256"]:
        return indicators(jnp.minimum(states, 15), 16)

    def patterns(self, afterstates: Boards) -> Int[Array, "B 8 4"]:
        codes = jnp.dot(
            jnp.minimum(afterstates, 15).astype(jnp.float32), _DIGITS, precision="highest"
        )
        return codes.astype(jnp.int32).reshape(-1, 8, 4)


GAME_2048 = Game2048()


def _merged(columns: list[Array]) -> tuple[list[Array], Array]:
    points = jnp.zeros(columns[0].shape, jnp.int32)
    for place in range(3):
        merges = (columns[place] > 0) & (columns[place] == columns[place + 1])
        columns = _without(columns, place + 1, merges)
        columns[place] += merges
        points += jnp.where(merges, 1 << columns[place].astype(jnp.int32), 0)
    return columns, points


def _without(columns: list[Array], place: int, removed: Array) -> list[Array]:
    """Takes the cell at `place` out of some rows, and moves the later cells up."""
    moved = zip(columns[place:], [*columns[place + 1 :], jnp.zeros_like(columns[0])])
    return columns[:place] + [jnp.where(removed, later, cell) for cell, later in moved]


def _rows(array: Array, rows: np.ndarray) -> Array:
    """Returns `array[rows]`, without the work of wrapping negative indices."""
    return jnp.asarray(array).at[rows].get(wrap_negative_indices=False)
