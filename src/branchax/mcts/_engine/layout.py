"""Rebuilds mctx's layout from a forest, at no cost under `jit` for the fields that nobody reads."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from branchax.mcts._engine.forest import Forest
from branchax.mcts.tree import ChanceEdges, Tree


def by_lane(forest: Forest, tables: Any, num_nodes: int) -> Any:
    """Turns each table's first nodes into `[B, num_nodes, ...]`."""

    def turned(table: Array) -> Array:
        rows = table[: num_nodes * forest.num_lanes]
        return rows.reshape(num_nodes, forest.num_lanes, *table.shape[1:]).swapaxes(0, 1)

    return jax.tree.map(turned, tables)


def as_tree(
    forest: Forest,
    show_embedding: Callable[[Any], Any],
    roots_only: bool = False,
    chance_edges: bool = False,
) -> Tree:
    num_nodes = 1 if roots_only else forest.num_nodes
    num_rows = num_nodes * forest.num_lanes
    tables = {
        "node_visits": forest.visits,
        "raw_values": forest.raw_value,
        "node_values": forest.value,
        "parents": jnp.where(forest.action < 0, -1, forest.parent // forest.num_lanes),
        "action_from_parent": forest.action,
        **_edge_tables(forest, 0, num_rows),
        "embeddings": show_embedding(forest.embedding),
        "children_invalid": forest.invalid,
        "is_end": forest.is_end,
        "chance_edges": ChanceEdges(**_edge_tables(forest, 1, num_rows)) if chance_edges else None,
    }
    return Tree(
        **by_lane(forest, tables, num_nodes),
        root_invalid_actions=forest.invalid_actions,
        extra_data=forest.extra_data,
    )


def _edge_tables(forest: Forest, kind: int, num_rows: int) -> dict[str, Array]:
    edges, logits = forest.edges_below(num_rows, kind), forest.fans[kind].logits
    if len(forest.fans) > 1:
        # A node has no edges of the other kind. Stored like this, its priors would be NaN.
        logits = jnp.where((forest.is_afterstate != kind)[:, None], -jnp.inf, logits)
    return {
        "children_index": forest.fans[kind].children,
        "children_prior_logits": logits,
        "children_visits": edges.visits,
        "children_rewards": edges.rewards,
        "children_discounts": edges.discounts,
        "children_values": edges.values,
    }
