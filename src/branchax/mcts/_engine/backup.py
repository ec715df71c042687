"""Carries each leaf's value up to its root.

The lanes' paths differ in length, and only this cheap climb runs as long as the longest. It packs
the nodes that it passes into a queue, so that renewing their choices costs the mean length.
"""

import jax.numpy as jnp
from jax import Array, lax

from branchax._lanes.loops import largest
from branchax._lanes.rows import put_rows, take_rows
from branchax.mcts._engine.forest import Edges, Forest, varying_like
from branchax.mcts._tuning import stride, unfused

_Climb = tuple[Array, Array, Array, Forest, Array]


def empty_queue(forest: Forest) -> Array:
    """Scratch space for `back_up`, allocated once: a path can hold a whole tree."""
    return jnp.zeros_like(forest.parent)


def back_up(
    forest: Forest, queue: Array, leaves: Array, values: Array, depth: Array
) -> tuple[Forest, Array, Array]:
    """Counts a visit on each path, and queues the rows of its nodes below the root.

    Returns the forest, the queue and its bounds: kind `k` is `queue[bounds[k] : bounds[k + 1]]`.
    """
    odd = len(forest.fans) - 1  # With two kinds, afterstates are on the odd levels.
    counts = jnp.stack([(depth + kind) >> odd for kind in range(len(forest.fans))])
    ends = jnp.cumsum(counts.ravel(), dtype=jnp.int32).reshape(counts.shape)
    starts = ends - counts

    def turn(climb: _Climb) -> _Climb:
        climbed, row, value, forest, queue = climb
        path = []
        for _ in range(stride()):
            path.append((row, value))
            value = take_rows(forest.reward, row) + take_rows(forest.discount, row) * value
            row = take_rows(forest.parent, row)
        rows, returns = unfused(tuple(map(jnp.stack, zip(*path))))
        levels = depth[None] - climbed - jnp.arange(stride(), dtype=jnp.int32)[:, None]
        # A path that ends in this turn repeats its root, and each repeat writes the same numbers.
        forest = _count_visits(forest, rows, returns, levels == depth[None], levels[:1] >= 0)
        slots = jnp.where(levels & odd, starts[-1:], starts[:1]) + ((levels - 1) >> odd)
        # The last slot is spare. Dropping a write would cost a CPU a mispredicted branch.
        queue = put_rows(queue, unfused(jnp.where(levels > 0, slots, len(queue) - 1)), rows)
        return climbed + stride(), row, value, forest, queue

    deepest = largest(depth)
    leaves, values = varying_like((leaves, values.astype(forest.value.dtype)), forest.value)
    start = jnp.int32(0), leaves, values, forest, queue
    *_, forest, queue = lax.while_loop(lambda climb: climb[0] <= deepest, turn, start)
    return forest, queue, jnp.pad(ends[:, -1], (1, 0))


def _count_visits(
    forest: Forest, rows: Array, returns: Array, is_leaf: Array, real: Array
) -> Forest:
    visits, old = unfused((take_rows(forest.visits, rows), take_rows(forest.value, rows)))
    # A leaf that is evaluated again, at the depth limit, takes its new value outright.
    value = jnp.where(is_leaf, returns, (old * visits + returns) / (visits + 1.0))
    visits, value = unfused((jnp.where(real, visits + 1, visits), jnp.where(real, value, old)))
    forest = forest.replace(
        visits=put_rows(forest.visits, rows, visits), value=put_rows(forest.value, rows, value)
    )
    if forest.edges is None:
        return forest
    # An action of -1, into a root, or past the last, into an outcome, is dropped.
    edge = take_rows(forest.parent, rows), take_rows(forest.action, rows)
    stats = forest.visits, forest.value, forest.reward, forest.discount
    edges = (
        table.at[edge].set(take_rows(stat, rows), mode="drop", wrap_negative_indices=False)
        for table, stat in zip(forest.edges, stats)
    )
    return forest.replace(edges=Edges(*edges))
