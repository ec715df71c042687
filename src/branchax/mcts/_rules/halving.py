"""Sequential Halving (Karnin et al., 2013), as Gumbel MuZero runs it at the root.

The schedule is a visit count for each simulation: the best action that has exactly that count is
visited next. Actions that fall behind are thereby dropped.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from branchax.mcts._rules.node import Node


@functools.cache
def schedules(max_considered: int, num_simulations: int) -> np.ndarray:
    """Returns the schedule for each number of considered actions, from 0 to `max_considered`."""
    rows = [_schedule(considered, num_simulations) for considered in range(max_considered + 1)]
    return np.array(rows, np.int32)


def _schedule(considered: int, num_simulations: int) -> list[int]:
    if considered <= 1:
        return list(range(num_simulations))
    phases = (considered - 1).bit_length()
    widths: list[int] = []  # How many actions each round visits.
    while sum(widths) < num_simulations:
        widths += [considered] * max(1, num_simulations // (phases * considered))
        considered = max(2, considered // 2)
    return [count for count, width in enumerate(widths) for _ in range(width)][:num_simulations]


def own_visits(node: Node) -> Array:
    """The visits that this search has made to the root's actions."""
    kept = getattr(node.extra_data, "kept_visits", None)
    return node.child_visits if kept is None else node.child_visits - kept


def halving_scores(node: Node, completed: Array, count: Array) -> Array:
    """Scores the actions that have `count` visits, and gives the others minus infinity."""
    gumbel = node.extra_data.root_gumbel
    # The floor lets an action with a hopeless logit win when it is the only one left.
    scores = jnp.maximum(gumbel + (node.logits - node.logits.max()) + completed, -1e9)
    # Added, so that a NaN wins whatever its count, as in mctx.
    return scores + jnp.where(own_visits(node) == count, 0, -jnp.inf)
