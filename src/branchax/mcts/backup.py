"""Carries each leaf's value up to its root, and renews the choices along the way.

The lanes' paths differ in length. Only the cheap climb runs as long as the longest; it records the
paths, whose nodes are then packed end to end and updated in chunks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from branchax._lanes.loops import largest
from branchax._lanes.rows import put_rows, take_rows
from branchax.mcts.choices import STRIDE, rechoose
from branchax.mcts.forest import Edges, Forest
from branchax.mcts.selection import NodeRule


class Paths(NamedTuple):
    """Scratch space, allocated once. Level 0 is each lane's leaf, and level 1 its parent."""

    rows: Int[Array, "levels B"]
    returns: Float[Array, "levels B"]

    @classmethod
    def allocate(cls, forest: Forest, max_depth: int) -> "Paths":
        shape = (max_depth + STRIDE, forest.num_lanes)
        return cls(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, forest.value.dtype))


def climb(forest: Forest, paths: Paths, leaves: Array, values: Array, depth: Array) -> Paths:
    """Records each node from a leaf up to its root, with the discounted return from there."""

    def turn(state: tuple[Array, Array, Array, Paths]) -> tuple[Array, Array, Array, Paths]:
        level, row, value, paths = state
        rows, returns = [], []
        for _ in range(STRIDE):
            rows.append(row)
            returns.append(value)
            value = take_rows(forest.reward, row) + take_rows(forest.discount, row) * value
            row = take_rows(forest.parent, row)
        recorded = (
            lax.dynamic_update_slice_in_dim(
                table, jnp.stack(new), level, 0, allow_negative_indices=False
            )
            for table, new in zip(paths, (rows, returns))
        )
        return level + STRIDE, row, value, Paths(*recorded)

    deepest = largest(depth)
    start = jnp.int32(0), leaves, values.astype(forest.value.dtype), paths
    return lax.while_loop(lambda state: state[0] <= deepest, turn, start)[-1]


def back_up(
    forest: Forest, paths: Paths, depth: Array, rules: Sequence[NodeRule | None], seed: Array
) -> Forest:
    """Updates the recorded paths. `rules` has one entry per kind of node, None if not kept."""
    # A slot of the packed list is one node of each kind. A lane's slots run from its leaf to its
    # root, so children are never updated later than their parent chooses among them.
    period = len(rules)
    ends = jnp.cumsum(depth // period + 1, dtype=jnp.int32)
    size = _chunk_size(forest)

    def turn(state: tuple[Array, Forest]) -> tuple[Array, Forest]:
        start, forest = state
        slots = start + jnp.arange(size, dtype=jnp.int32)
        lanes = jnp.searchsorted(ends[:-1], slots, side="right", method="scan_unrolled")
        from_root = take_rows(ends, lanes) - 1 - slots
        node_depth = period * from_root + jnp.arange(period, dtype=jnp.int32)[:, None]
        level = take_rows(depth, lanes) - node_depth
        real = (from_root >= 0) & (level >= 0)
        where = jnp.where(real, level, 0) * forest.num_lanes + lanes
        rows, returns = (take_rows(table.ravel(), where) for table in paths)
        forest = _count_visit(forest, rows, returns, level == 0, real)
        for kind, rule in enumerate(rules):
            if rule is not None:
                below_root = real[kind] & (node_depth[kind] > 0)
                forest = rechoose(forest, rule, kind, rows[kind], lanes, below_root, seed)
        return start + size, forest

    total = largest(ends[-1])
    return lax.while_loop(lambda state: state[0] < total, turn, (jnp.int32(0), forest))[1]


def _chunk_size(forest: Forest) -> int:
    import os
    return int(float(os.environ.get("CH", 2)) * forest.num_lanes)


def _count_visit(forest: Forest, rows: Array, returns: Array, is_leaf: Array, real: Array) -> Forest:
    visits = take_rows(forest.visits, rows)
    mean = (take_rows(forest.value, rows) * visits + returns) / (visits + 1.0)
    # A leaf that is evaluated again, at the depth limit, takes its new value outright.
    value = jnp.where(is_leaf, returns, mean)
    targets = jnp.where(real, rows, len(forest.visits))
    forest = forest.replace(
        visits=put_rows(forest.visits, targets, visits + 1),
        value=put_rows(forest.value, targets, value),
    )
    if forest.edges is None:
        return forest
    # An action of -1, into a root, or past the last, into an outcome, is dropped.
    edge = take_rows(forest.parent, rows), jnp.where(real, take_rows(forest.action, rows), -1)
    stats = forest.visits, forest.value, forest.reward, forest.discount
    edges = (
        table.at[edge].set(take_rows(stat, rows), mode="drop", wrap_negative_indices=False)
        for table, stat in zip(forest.edges, stats)
    )
    return forest.replace(edges=Edges(*edges))
