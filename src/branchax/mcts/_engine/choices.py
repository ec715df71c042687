"""Keeps each node's next choice, so that walking down a tree is only following pointers."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from branchax._lanes.loops import largest
from branchax._lanes.rows import group_lanes, in_chunks, put_rows, take_rows
from branchax.mcts._engine.forest import Forest, Leaf
from branchax.mcts._rules.node import Node
from branchax.mcts._rules.selection import Context, NodeRule
from branchax.mcts._tuning import renewal_size, stride

# Most nodes have a child or two. Until all of its likeliest few actions have been tried, a rule
# that follows the prior chooses one of them, so the others need no score.
SHORTLIST = 4


def choose_at_roots(forest: Forest, rule: NodeRule, seed: Array) -> Leaf:
    roots = forest.roots
    nodes = forest.nodes(0, roots)
    noise = _tie_noise(seed, roots, nodes.visits, nodes.priors.shape[1])
    choice = jax.vmap(rule.choose)(nodes, Context(noise, forest.invalid_actions, forest.extra_data))
    return Leaf(roots, choice, jnp.ones_like(roots))


def follow_choices(forest: Forest, top: Leaf, max_depth: Array | None) -> Leaf:
    """Goes on from an edge out of each root, to one that is new, ends, or is at the limit."""

    def step(row: Array, successor: Array, depth: Array) -> tuple[Array, Array]:
        if max_depth is not None:
            successor = jnp.where(depth < max_depth, successor, row)
        return successor, depth + (successor != row)

    def turn(walk: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        row, depth, steps = walk
        for _ in range(stride()):
            row, depth = step(row, take_rows(forest.successor, row), depth)
        return row, depth, steps + stride()

    child = forest.unless_end(forest.child(0, top.parent, top.action), forest.roots)
    first = forest.row(child, forest.roots)
    start = *step(top.parent, first, top.depth), jnp.int32(1)
    # A lane that has moved at every step is one level deeper than the number of steps.
    row, depth, _ = lax.while_loop(lambda walk: largest(walk[1]) > walk[2], turn, start)
    return Leaf(row, jnp.where(depth == 1, top.action, take_rows(forest.choice, row)), depth)


def likeliest_actions(priors: Array, invalid: Array | None, seed: Array, node: Array) -> Array:
    """Returns the shortlist of each lane's new node. Equal priors are ranked at random."""
    num_lanes, width = priors.shape
    scores = priors + 1e-7 * _tie_noise(~seed, jnp.arange(num_lanes), node, width)
    return lax.top_k(scores if invalid is None else jnp.where(invalid, -1, scores), SHORTLIST)[1]


def shortlist_kept(forest: Forest, num_nodes: int, seed: Array) -> Array:
    """Returns the table of shortlists, filled in for the first nodes."""
    num_rows = num_nodes * forest.num_lanes
    fan, invalid = jax.tree.map(lambda table: table[:num_rows], (forest.fans[0], forest.invalid))
    # No child may be left out while a listed action is untried, so the children come first.
    lists = likeliest_actions(fan.priors + 2 * (fan.children >= 0), invalid, seed, jnp.int32(0))
    return jnp.pad(lists, ((0, len(forest.visits) - num_rows), (0, 0)))


def renew_choices(
    forest: Forest, rule: NodeRule, kind: int, queue: Array, span: Array, seed: Array
) -> Forest:
    """Applies a rule to the nodes at `queue[span[0] : span[1]]`, and keeps its choices."""

    def choose(rows: Array, nodes: Node) -> Array:
        noise = _tie_noise(seed, rows, nodes.visits, nodes.priors.shape[1])
        return jax.vmap(rule.choose)(nodes, Context(noise))

    def among_all(forest: Forest, rows: Array, real: Array) -> Forest:
        return _keep(forest, kind, rows, real, choose(rows, forest.nodes(kind, rows)))

    def among_shortlist(forest: Forest, rows: Array, real: Array) -> Forest:
        assert forest.shortlist is not None
        actions = take_rows(forest.shortlist, rows)
        nodes = forest.nodes(kind, rows, actions)
        forest = _keep(forest, kind, rows, real, jax.vmap(take_rows)(actions, choose(rows, nodes)))
        order, exhausted = group_lanes((real & (nodes.child_visits > 0).all(axis=1))[None])
        return in_chunks(among_all, forest, take_rows(rows, order), exhausted, -(-size // 4))[1]

    renew = among_shortlist if kind == 0 and forest.shortlist is not None else among_all
    size = renewal_size(forest.num_lanes, forest.num_nodes, len(forest.fans))
    return in_chunks(renew, forest, queue, span, size)[1]


def _keep(forest: Forest, kind: int, rows: Array, real: Array, choice: Array) -> Forest:
    child = forest.unless_end(forest.child(kind, rows, choice), forest.lane(rows))
    successor = jnp.where(child < 0, rows, forest.row(child, forest.lane(rows)))
    rows = jnp.where(real, rows, len(forest.visits))
    return forest.replace(
        choice=put_rows(forest.choice, rows, choice),
        successor=put_rows(forest.successor, rows, successor),
    )


def _tie_noise(seed: Array, rows: Array, visits: Array, width: int) -> Array:
    """Returns `[rows, width]` numbers on [0, 1) that are fresh for every node and visit.

    They only break ties, so a multiply-and-shift hash does, at a fraction of Threefry's cost.
    """

    def mix(bits: Array, counter: Array) -> Array:
        bits = (bits + counter.astype(jnp.uint32)) * jnp.uint32(0x9E3779B1)
        return (bits ^ (bits >> 15)) * jnp.uint32(0x85EBCA6B)

    bits = mix(mix(mix(seed, rows), visits)[:, None], jnp.arange(width)[None])
    return (bits >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24
