"""Keeps each node's next choice, so that walking down a tree is only following pointers."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from branchax._lanes.loops import largest
from branchax._lanes.rows import put_rows, take_rows
from branchax.mcts.forest import Forest, Leaf
from branchax.mcts.node import Node
from branchax.mcts.selection import Context, NodeRule

# Levels walked per loop turn. A turn costs more than a step, most of all on an accelerator.
STRIDE = 4


def rechoose(
    forest: Forest,
    rule: NodeRule,
    kind: int,
    rows: Array,
    lanes: Array,
    real: Array,
    seed: Array,
) -> Forest:
    """Applies a rule to the nodes at the `real` ones among `rows`, and keeps its choices."""
    nodes = forest.nodes(kind, rows, lanes)
    choice = jax.vmap(rule)(nodes, Context(_tie_noise(seed, rows, nodes)))
    child = forest.child(kind, rows, choice)
    successor = jnp.where(child < 0, rows, forest.row(child, lanes))
    rows = jnp.where(real, rows, len(forest.visits))
    return forest.replace(
        choice=put_rows(forest.choice, rows, choice),
        successor=put_rows(forest.successor, rows, successor),
    )


def follow_choices(forest: Forest, root_rule: NodeRule, seed: Array, max_depth: Array | None) -> Leaf:
    """Chooses at each root, then follows the kept choices to an edge that is not expanded."""
    roots = forest.roots
    nodes = forest.nodes(0, roots, roots)
    context = Context(_tie_noise(seed, roots, nodes), forest.invalid_actions, forest.extra_data)
    root_choice = jax.vmap(root_rule)(nodes, context)

    def step(row: Array, successor: Array, depth: Array) -> tuple[Array, Array]:
        if max_depth is not None:
            successor = jnp.where(depth < max_depth, successor, row)
        return successor, depth + (successor != row)

    def turn(walk: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        row, depth, steps = walk
        for _ in range(STRIDE):
            row, depth = step(row, take_rows(forest.successor, row), depth)
        return row, depth, steps + STRIDE

    first = forest.row(forest.child(0, roots, root_choice), roots)
    start = *step(roots, first, jnp.ones_like(roots)), jnp.int32(1)
    # A lane that moved at every step so far is one level deeper than the number of steps.
    row, depth, _ = lax.while_loop(lambda walk: largest(walk[1]) > walk[2], turn, start)
    return Leaf(row, jnp.where(depth == 1, root_choice, take_rows(forest.choice, row)), depth)


def _tie_noise(seed: Array, rows: Array, nodes: Node) -> Array:
    """Returns noise on [0, 1) that is fresh for every node, visit and action.

    It only breaks ties, so a multiply-and-shift hash does, at a fraction of Threefry's cost.
    """

    def mix(bits: Array, counter: Array) -> Array:
        bits = (bits + counter.astype(jnp.uint32)) * jnp.uint32(0x9E3779B1)
        return (bits ^ (bits >> 15)) * jnp.uint32(0x85EBCA6B)

    per_node = mix(mix(seed, rows), nodes.visits)
    bits = mix(per_node[:, None], jnp.arange(nodes.priors.shape[1]))
    return (bits >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24
