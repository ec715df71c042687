"""One simulation in one lane's tree, in mctx's words: `simulate`, `expand` and `backward`.

A kernel compiles these as they stand. The plain path applies the same to all lanes at once, apart
from the two loops, which `batched.py` has for a whole batch.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from branchax._lanes.rows import put_rows, take_rows
from branchax.mcts._engine.choices import (
    Rules,
    likeliest_actions,
    renew_choices,
    root_action,
)
from branchax.mcts._engine.forest import Children, Expansion, Forest, Leaf, varying_like

_VECTOR = 8  # Narrow nodes are renewed this many at a time, to fill a SIMD register or a warp.


def simulate(tree: Forest, rules: Rules) -> Leaf:
    """Walks from the root to an edge that is new, leads to an end, or is at the depth limit."""
    root = jnp.int32(0)
    action = root_action(rules, tree.lane, tree.nodes(0, root), tree.num_nodes)
    child = tree.unless_end(tree.child(0, root, action))

    def goes_on(walk: tuple[Array, Array, Array]) -> Array:
        node, successor, depth = walk
        return (successor != node) & (rules.max_depth is None or depth < rules.max_depth)

    def descend(walk: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, node, depth = walk
        return node, take_rows(tree.successor, node), depth + 1

    start = varying_like((root, jnp.maximum(child, 0), jnp.int32(1)), tree.visits)
    node, _, depth = lax.while_loop(goes_on, descend, start)
    return Leaf(node, jnp.where(depth == 1, action, take_rows(tree.choice, node)), depth)


def expand(
    tree: Forest, rules: Rules, leaf: Leaf, expansion: Expansion, node: Array
) -> tuple[Forest, Array]:
    """Stores a leaf as `node`, and returns its row. The backup then counts it.

    A leaf that exists already, at an end or the depth limit, is overwritten where it is. Given a
    flattened forest, this stores a leaf for each lane.
    """
    root, node = tree.root_rows, jnp.broadcast_to(node, leaf.depth.shape)
    if rules.max_depth is not None or tree.is_end is not None:
        existing = tree.child_along(root + leaf.parent, leaf.action, leaf.depth)
        node = jnp.where(existing < 0, node, existing)
    parent_kind = (leaf.depth - 1) & (tree.num_kinds - 1)

    def write(table: Array, values: Array) -> Array:
        return put_rows(table, root + node, values.astype(table.dtype))

    logits = [x.astype(table.logits.dtype) for x, table in zip(expansion.logits, tree.children)]
    priors = list(map(jax.nn.softmax, logits))

    def grown(kind: int, children: Children) -> Children:
        link = children.nodes.at[
            jnp.where(parent_kind == kind, root + leaf.parent, -1), leaf.action
        ]
        nodes = link.set(node, mode="drop", wrap_negative_indices=False)
        return Children(
            nodes, write(children.logits, logits[kind]), write(children.priors, priors[kind])
        )

    if tree.shortlist is not None:
        shortlist = likeliest_actions(tree, node, priors[0], expansion.invalid, rules.seed)
        tree = tree._replace(shortlist=write(tree.shortlist, shortlist))
    tree = tree._replace(
        raw_value=write(tree.raw_value, expansion.value),
        parent=write(tree.parent, leaf.parent),
        action=write(tree.action, leaf.action + parent_kind * tree.num_actions),
        reward=write(tree.reward, expansion.reward),
        discount=write(tree.discount, expansion.discount),
        children=tuple(map(grown, range(tree.num_kinds), tree.children)),
        embedding=jax.tree.map(write, tree.embedding, expansion.embedding),
        invalid=jax.tree.map(write, tree.invalid, expansion.invalid),
        is_end=jax.tree.map(write, tree.is_end, expansion.is_end),
    )
    return tree, root + node


def backward(tree: Forest, node: Array, value: Array, depth: Array) -> tuple[Forest, Array]:
    """Counts a visit at each node from a leaf up to the root, and queues those below the root.

    Returns the tree, and the bounds of each kind of node in its queue.
    """
    counts = nodes_by_kind(depth, tree.num_kinds)
    bounds = jnp.pad(jnp.cumsum(counts, dtype=jnp.int32), (1, 0))

    def climb(state: tuple[Forest, Array, Array, Array]) -> tuple[Forest, Array, Array, Array]:
        tree, node, value, level = state
        tree = tree.with_visits(node, *counted(tree, node, value, level == depth))
        tree = tree._replace(queue=put_rows(tree.queue, queue_slot(tree, bounds[:-1], level), node))
        return tree, take_rows(tree.parent, node), discounted(tree, node, value), level - 1

    start = varying_like((tree, node, value.astype(tree.value.dtype), depth), tree.visits)
    return lax.while_loop(lambda state: state[-1] >= 0, climb, start)[0], bounds


def renew(tree: Forest, rules: Rules, bounds: Array) -> Forest:
    """Renews the queued choices. A wide node fills a vector by itself."""
    return renew_choices(tree, rules, bounds, lambda width: _VECTOR if width < _VECTOR else 1)


# The rest serves one node, or an array of them, and `batched.backward` shares it.


def counted(forest: Forest, rows: Array, returns: Array, is_leaf: Array) -> tuple[Array, Array]:
    """Returns the visits and the mean value of nodes, after one more return through each."""
    visits, old = take_rows(forest.visits, rows), take_rows(forest.value, rows)
    # A leaf that is evaluated again takes its new value outright.
    return visits + 1, jnp.where(is_leaf, returns, (old * visits + returns) / (visits + 1.0))


def discounted(forest: Forest, rows: Array, returns: Array) -> Array:
    """Returns what the nodes' returns are worth to their parents."""
    return take_rows(forest.reward, rows) + take_rows(forest.discount, rows) * returns


def nodes_by_kind(depth: Array, num_kinds: int) -> Array:
    """Counts a path's nodes below the root. With two kinds, afterstates are on the odd levels."""
    return jnp.stack([(depth + kind) >> (num_kinds - 1) for kind in range(num_kinds)])


def queue_slot(forest: Forest, starts: Array, level: Array) -> Array:
    """Returns where a node is queued, given where each kind starts. A root's slot is spare."""
    alternates = forest.num_kinds - 1
    slot = jnp.where(level & alternates, starts[-1], starts[0]) + ((level - 1) >> alternates)
    return jnp.where(level > 0, slot, len(forest.queue) - 1)
