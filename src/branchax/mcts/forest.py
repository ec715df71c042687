"""How all the lanes' trees are stored during a search.

Node `i` of lane `b` is row `i * B + b` of flat tables, so a simulation's new nodes are one
contiguous block. An edge's statistics are those of the node that it leads to, and are stored
there only. `Forest.tree` rebuilds mctx's layout, at no cost for the fields that nobody reads.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from branchax._lanes.rows import put_rows, take_rows
from branchax._lanes.varying import vary, varying_axes
from branchax.mcts.node import Node
from branchax.mcts.records import Record, RootFnOutput
from branchax.mcts.tree import Tree


class Fan(NamedTuple):
    """The edges out of one kind of node. Kinds take turns by depth: actions, then outcomes."""

    children: Int[Array, "rows width"]  # Node numbers within the lane.
    logits: Float[Array, "rows width"]
    priors: Float[Array, "rows width"]


class Edges(NamedTuple):
    """Statistics by parent and action."""

    visits: Int[Array, "rows A"]
    values: Float[Array, "rows A"]
    rewards: Float[Array, "rows A"]
    discounts: Float[Array, "rows A"]


class Leaf(NamedTuple):
    """Where a walk ended: the edge to evaluate, and the depth of the node that it leads to."""

    parent: Int[Array, "B"]
    action: Int[Array, "B"]  # Counted within the parent's own fan.
    depth: Int[Array, "B"]


class Expansion(NamedTuple):
    """What the model says about each lane's leaf."""

    reward: Float[Array, "B"]
    discount: Float[Array, "B"]
    value: Float[Array, "B"]
    logits: tuple[Array, ...]  # [B, width] for each fan.
    embedding: Any
    shortlist: Int[Array, "B few"] | None = None


class Forest(Record):
    visits: Int[Array, "rows"]
    value: Float[Array, "rows"]
    raw_value: Float[Array, "rows"]
    # The edge into each node. A root is its own parent.
    parent: Int[Array, "rows"]
    action: Int[Array, "rows"]
    reward: Float[Array, "rows"]
    discount: Float[Array, "rows"]
    # The next simulation's choice, and the row that it leads to: the node's own if unexpanded.
    choice: Int[Array, "rows"]
    successor: Int[Array, "rows"]
    fans: tuple[Fan, ...]
    embedding: Any
    invalid_actions: Array
    extra_data: Any
    # Kept current only for a user's rule, which may read any of them at every level.
    edges: Edges | None
    # The likeliest few actions of each node, where a rule can make do with them.
    shortlist: Int[Array, "rows few"] | None

    @classmethod
    def plant(
        cls,
        root: RootFnOutput,
        num_nodes: int,
        widths: tuple[int, ...],
        invalid_actions: Array,
        extra_data: Any,
    ) -> "Forest":
        num_lanes = len(root.value)
        num_rows = num_lanes * num_nodes

        def table(roots: Array) -> Array:
            empty = jnp.zeros((num_rows, *roots.shape[1:]), roots.dtype)
            return lax.dynamic_update_slice_in_dim(empty, roots, 0, axis=0)

        def fan(width: int, logits: Array | None = None) -> Fan:
            children = jnp.full((num_rows, width), Tree.UNVISITED, jnp.int32)
            if logits is None:
                return Fan(children, *[jnp.zeros(children.shape, root.prior_logits.dtype)] * 2)
            return Fan(children, table(logits), table(jax.nn.softmax(logits)))

        rows = jnp.arange(num_rows, dtype=jnp.int32)
        return cls(
            visits=table(jnp.ones(num_lanes, jnp.int32)),
            value=table(root.value),
            raw_value=table(root.value),
            parent=rows,
            action=jnp.full_like(rows, Tree.NO_PARENT),
            reward=jnp.zeros(num_rows, root.value.dtype),
            discount=jnp.zeros(num_rows, root.value.dtype),
            choice=jnp.zeros_like(rows),
            successor=rows,
            fans=(fan(widths[0], root.prior_logits), *map(fan, widths[1:])),
            embedding=jax.tree.map(table, root.embedding),
            invalid_actions=invalid_actions,
            extra_data=extra_data,
            edges=None,
            shortlist=None,
        )

    @property
    def num_lanes(self) -> int:
        return len(self.invalid_actions)

    @property
    def roots(self) -> Array:
        return jnp.arange(self.num_lanes, dtype=jnp.int32)

    def row(self, nodes: Array, lanes: Array) -> Array:
        """Returns the rows of nodes. A missing node maps to the root, so that it can be read."""
        return jnp.maximum(nodes, 0) * self.num_lanes + lanes

    def lane(self, rows: Array) -> Array:
        return lax.rem(rows, jnp.int32(self.num_lanes))

    def child(self, kind: int, rows: Array, actions: Array) -> Array:
        return _take_cells(self.fans[kind].children, rows, actions)

    def child_along(self, edge: Leaf) -> Array:
        """Like `child`, for parents whose kind follows from their depth."""
        children = [self.child(kind, edge.parent, edge.action) for kind in range(len(self.fans))]
        return lax.select_n((edge.depth - 1) % len(self.fans), *children)

    def nodes(self, kind: int, rows: Array, actions: Array | None = None) -> Node:
        """Reads a batch of nodes: all of their edges, or for each node some `actions`."""
        children, logits, priors = (
            take_rows(table, rows)
            if actions is None
            else _take_cells(table, rows[:, None], actions)
            for table in self.fans[kind]
        )
        edges = self._edges_to(children, self.lane(rows)[:, None])
        return Node(
            visits=take_rows(self.visits, rows),
            value=take_rows(self.value, rows),
            raw_value=take_rows(self.raw_value, rows),
            logits=logits,
            priors=priors,
            child_visits=edges.visits,
            qvalues=edges.rewards + edges.discounts * edges.values,
        )

    def _edges_to(self, children: Array, lanes: Array) -> Edges:
        rows = self.row(children, lanes)
        tables = self.visits, self.value, self.reward, self.discount
        return Edges(*(jnp.where(children < 0, 0, take_rows(table, rows)) for table in tables))

    def edges_below(self, num_rows: int) -> Edges:
        """Returns the statistics of the edges out of the first rows."""
        if self.edges is not None:
            return Edges(*(table[:num_rows] for table in self.edges))
        lanes = self.lane(jnp.arange(num_rows, dtype=jnp.int32))
        return self._edges_to(self.fans[0].children[:num_rows], lanes[:, None])

    def embedding_at(self, rows: Array) -> Any:
        return jax.tree.map(lambda table: take_rows(table, rows), self.embedding)

    def expanded(
        self, leaf: Leaf, expansion: Expansion, node: Array, existing: Array | None
    ) -> tuple["Forest", Array]:
        """Stores each lane's leaf as `node`, and returns its row. The backup then counts it.

        Under a depth limit, a leaf that is an `existing` node is overwritten where it is.
        """
        nodes = jnp.full(self.num_lanes, node, jnp.int32)
        if existing is not None:
            nodes = jnp.where(existing < 0, nodes, existing)
        rows = self.row(nodes, self.roots)

        def write(table: Array, values: Array) -> Array:
            values = values.astype(table.dtype)
            if existing is not None:
                return put_rows(table, rows, values)
            return lax.dynamic_update_slice_in_dim(
                table, values, node * self.num_lanes, 0, allow_negative_indices=False
            )

        parent_kind = (leaf.depth - 1) % len(self.fans)

        def grown(kind: int, fan: Fan, logits: Array) -> Fan:
            parent = jnp.where(parent_kind == kind, leaf.parent, len(self.visits))
            link = fan.children.at[parent, leaf.action]
            logits = logits.astype(fan.logits.dtype)
            return Fan(
                link.set(nodes, mode="drop", wrap_negative_indices=False),
                write(fan.logits, logits),
                write(fan.priors, jax.nn.softmax(logits)),
            )

        # As in mctx, outcomes are numbered after the actions.
        action = leaf.action + parent_kind * self.fans[0].children.shape[1]
        forest = self.replace(
            raw_value=write(self.raw_value, expansion.value),
            parent=write(self.parent, leaf.parent),
            action=write(self.action, action),
            reward=write(self.reward, expansion.reward),
            discount=write(self.discount, expansion.discount),
            fans=tuple(map(grown, range(len(self.fans)), self.fans, expansion.logits)),
            embedding=jax.tree.map(write, self.embedding, expansion.embedding),
            shortlist=jax.tree.map(write, self.shortlist, expansion.shortlist),
        )
        return forest, rows

    def tree(self, show_embedding: Callable[[Any], Any], roots_only: bool = False) -> Tree:
        """Returns the trees in mctx's layout."""
        num_nodes = 1 if roots_only else len(self.visits) // self.num_lanes
        num_rows = num_nodes * self.num_lanes

        def by_lane(table: Array) -> Array:
            nodes = table[:num_rows].reshape(num_nodes, self.num_lanes, *table.shape[1:])
            return nodes.swapaxes(0, 1)

        edges, logits = self.edges_below(num_rows), self.fans[0].logits
        if len(self.fans) > 1:
            # An afterstate has no actions. Stored like this, its priors would be NaN.
            is_afterstate = (self.action >= 0) & (self.action < logits.shape[1])
            logits = jnp.where(is_afterstate[:, None], -jnp.inf, logits)
        return Tree(
            node_visits=by_lane(self.visits),
            raw_values=by_lane(self.raw_value),
            node_values=by_lane(self.value),
            parents=by_lane(jnp.where(self.action < 0, -1, self.parent // self.num_lanes)),
            action_from_parent=by_lane(self.action),
            children_index=by_lane(self.fans[0].children),
            children_prior_logits=by_lane(logits),
            children_visits=by_lane(edges.visits),
            children_rewards=by_lane(edges.rewards),
            children_discounts=by_lane(edges.discounts),
            children_values=by_lane(edges.values),
            embeddings=jax.tree.map(by_lane, show_embedding(self.embedding)),
            root_invalid_actions=self.invalid_actions,
            extra_data=self.extra_data,
        )


def varying_like(carry: Any, source: Any) -> Any:
    """Under `jax.shard_map`, a loop's carry must start out as varying as it will become."""
    axes = varying_axes(jax.tree.leaves(source))
    return jax.tree.map(lambda leaf: vary(leaf, axes), carry)


def _take_cells(table: Array, rows: Array, columns: Array) -> Array:
    return table.at[rows, columns].get(mode="clip", wrap_negative_indices=False)
