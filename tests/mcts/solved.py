"""Small games in tables, with the exact value of every action."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from branchax import mcts

POLICIES = {
    "PUCT": functools.partial(mcts.muzero_policy, dirichlet_fraction=0, temperature=0),
    "Gumbel": functools.partial(mcts.gumbel_muzero_policy, gumbel_scale=0),
}
LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


class Table(NamedTuple):
    """A game for two who take turns. Values are those of the player to move."""

    next: np.ndarray  # [states, actions], or -1 where the action is invalid.
    reward: np.ndarray  # For the player who has moved into a state.
    is_over: np.ndarray
    logits: np.ndarray
    value: np.ndarray  # What the model says, and not the truth.

    def root(self, states):
        return mcts.RootFnOutput(
            prior_logits=self.logits[states], value=self.value[states], embedding=states
        )

    def qvalues(self):
        """Minimax, by value iteration. An invalid action's is minus infinity."""
        values = np.zeros(len(self.next))
        while True:
            q = np.where(self.next < 0, -np.inf, (self.reward - values)[self.next])
            old, values = values, np.where(self.is_over, 0, q.max(axis=1))
            if (old == values).all():
                return q

    def positions_that_matter(self):
        """Those in which some move is a blunder: it turns a win or a draw into something less."""
        q = self.qvalues()
        return np.int32(np.flatnonzero((np.isfinite(q) & (q < q.max(1, keepdims=True))).any(1)))

    def blunders(self, states, actions):
        q = self.qvalues()[states]
        return q[np.arange(len(states)), actions] < q.max(axis=1)


def search(policy, num_simulations, table, states, **options):
    root, invalid = table.root(states), table.next[states] < 0
    return policy(table, jax.random.key(0), root, step, num_simulations, invalid, **options)


def step(table, key, action, states):
    states = jnp.maximum(table.next[states, action], 0)
    output = mcts.RecurrentFnOutput(
        reward=table.reward[states],
        discount=-jnp.ones(len(states)),
        prior_logits=table.logits[states],
        value=table.value[states],
        terminal=table.is_over[states],
        invalid_actions=table.next[states] < 0,
    )
    return output, states


@functools.cache
def tic_tac_toe():
    """Every position that can arise, with uniform priors and values of 0."""
    boards, numbers, rows, rewards = [(0,) * 9], {}, [], []
    for board in boards:  # 1 is the player to move.
        rewards.append(any(all(board[i] == -1 for i in line) for line in LINES))
        rows.append([-1] * 9)
        for cell in range(9):
            if not rewards[-1] and not board[cell]:
                after = tuple(-1 if i == cell else -x for i, x in enumerate(board))
                if after not in numbers:
                    numbers[after] = len(boards)
                    boards.append(after)
                rows[-1][cell] = numbers[after]
    moves, zeros = np.array(rows, np.int32), np.zeros((len(rows), 9), np.float32)
    return Table(moves, np.float32(rewards), (moves < 0).all(axis=1), zeros, zeros[:, 0])


def random_tree(width, depth, noise, seed=0):
    """Each move gains a random amount, and who is ahead at the end wins.

    The model sees who is ahead, and the gains of the next moves, through some noise.
    """
    rng, size = np.random.default_rng(seed), (width ** (depth + 1) - 1) // (width - 1)
    children = width * np.arange(size)[:, None] + np.arange(1, width + 1)
    moves, gain, lead = (
        np.where(children < size, children, -1),
        rng.normal(size=size),
        np.zeros(size),
    )
    for _ in range(depth):
        lead[1:] = -(np.repeat(lead, width)[: size - 1] + gain[1:])
    is_over = moves[:, 0] < 0
    logits = 2 * (gain[moves] + noise * rng.normal(size=moves.shape))
    value = np.tanh((lead + 0.5 + noise * rng.normal(size=size)) / 2)
    reward = np.where(is_over, -np.sign(lead), 0)
    return Table(np.int32(moves), np.float32(reward), is_over, *map(np.float32, (logits, value)))
