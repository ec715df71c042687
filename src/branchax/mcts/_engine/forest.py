"""How all the lanes' trees are stored during a search.

Node `i` of lane `b` is row `i * B + b` of flat tables, so a simulation's new nodes are one
contiguous block. An edge's statistics are those of the node that it leads to, and are stored
there only. `layout.as_tree` rebuilds mctx's layout.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from branchax._lanes.rows import put_rows, take_rows
from branchax._tracing.sharding import vary, varying_axes
from branchax.mcts._rules.node import Node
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
    invalid: Bool[Array, "B A"] | None = None
    is_end: Bool[Array, "B"] | None = None
    shortlist: Int[Array, "B few"] | None = None


class Forest(Record):
    visits: Int[Array, "rows"]
    value: Float[Array, "rows"]
    raw_value: Float[Array, "rows"]
    # The edge into each node. A root is its own parent, by an edge that changes no return.
    parent: Int[Array, "rows"]
    action: Int[Array, "rows"]
    reward: Float[Array, "rows"]
    discount: Float[Array, "rows"]
    # The next simulation's choice, and the row that it leads to: the node's own if unexpanded.
    choice: Int[Array, "rows"]
    successor: Int[Array, "rows"]
    fans: tuple[Fan, ...]
    embedding: Any
    # None for a model that gives no masks, or no ends. No walk goes past an end.
    invalid: Bool[Array, "rows A"] | None
    is_end: Bool[Array, "rows"] | None
    invalid_actions: Array  # The roots', as they were given.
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
            discount=table(jnp.ones_like(root.value)),
            choice=jnp.zeros_like(rows),
            successor=rows,
            fans=(fan(widths[0], root.prior_logits), *map(fan, widths[1:])),
            embedding=jax.tree.map(table, root.embedding),
            invalid=table(jnp.asarray(invalid_actions) != 0),
            is_end=jnp.zeros(num_rows, bool),
            invalid_actions=invalid_actions,
            extra_data=extra_data,
            edges=None,
            shortlist=None,
        )

    @property
    def num_lanes(self) -> int:
        return len(self.invalid_actions)

    @property
    def num_nodes(self) -> int:
        return len(self.visits) // self.num_lanes

    @property
    def is_afterstate(self) -> Array:
        is_after_action = (self.action >= 0) & (self.action < self.invalid_actions.shape[1])
        return is_after_action & (len(self.fans) > 1)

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

    def unless_end(self, nodes: Array, lanes: Array) -> Array:
        """Hides the nodes that a walk must stop before, so that it evaluates their edge again."""
        if self.is_end is None:
            return nodes
        return jnp.where(take_rows(self.is_end, self.row(nodes, lanes)), Tree.UNVISITED, nodes)

    def nodes(self, kind: int, rows: Array, actions: Array | None = None) -> Node:
        """Reads a batch of nodes: all of their edges, or for each node some `actions`."""

        def read(table: Array) -> Array:
            if actions is None:
                return take_rows(table, rows)
            return _take_cells(table, rows[:, None], actions)

        children, logits, priors = map(read, self.fans[kind])
        edges = self._edges_to(children, self.lane(rows)[:, None])
        return Node(
            visits=take_rows(self.visits, rows),
            value=take_rows(self.value, rows),
            raw_value=take_rows(self.raw_value, rows),
            logits=logits,
            priors=priors,
            child_visits=edges.visits,
            qvalues=edges.rewards + edges.discounts * edges.values,
            invalid=None if kind else jax.tree.map(read, self.invalid),
        )

    def _edges_to(self, children: Array, lanes: Array) -> Edges:
        rows = self.row(children, lanes)
        tables = self.visits, self.value, self.reward, self.discount
        return Edges(*(jnp.where(children < 0, 0, take_rows(table, rows)) for table in tables))

    def edges_below(self, num_rows: int, kind: int = 0) -> Edges:
        """Returns the statistics of the edges out of the first rows."""
        if self.edges is not None and kind == 0:
            return Edges(*(table[:num_rows] for table in self.edges))
        lanes = self.lane(jnp.arange(num_rows, dtype=jnp.int32))
        return self._edges_to(self.fans[kind].children[:num_rows], lanes[:, None])

    def embedding_at(self, rows: Array) -> Any:
        return jax.tree.map(lambda table: take_rows(table, rows), self.embedding)

    def expanded(
        self, leaf: Leaf, expansion: Expansion, node: Array, existing: Array | None
    ) -> tuple["Forest", Array]:
        """Stores each lane's leaf as `node`, and returns its row. The backup then counts it.

        A leaf that is an `existing` node, at an end or the depth limit, is overwritten where it is.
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
            invalid=jax.tree.map(write, self.invalid, expansion.invalid),
            is_end=jax.tree.map(write, self.is_end, expansion.is_end),
            shortlist=jax.tree.map(write, self.shortlist, expansion.shortlist),
        )
        return forest, rows


def varying_like(carry: Any, source: Any) -> Any:
    """Under `jax.shard_map`, a loop's carry must start out as varying as it will become."""
    axes = varying_axes(jax.tree.leaves(source))
    return jax.tree.map(lambda leaf: vary(leaf, axes), carry)


def _take_cells(table: Array, rows: Array, columns: Array) -> Array:
    return table.at[rows, columns].get(mode="clip", wrap_negative_indices=False)
