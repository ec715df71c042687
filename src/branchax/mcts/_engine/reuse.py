"""Carries nodes from one search's forest into the next one's.

The kept nodes go first and the new ones after them, so every lane still writes a simulation's node
to the same slot, and a search never runs out of room.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from branchax._base import checks
from branchax._lanes.loops import largest
from branchax._lanes.rows import put_rows, take_rows, where_rows
from branchax.mcts._engine.forest import Fan, Forest
from branchax.mcts.subtree import Subtree

_STATISTICS = "visits", "value", "raw_value"
# At a root, these come from the new search's arguments, as the logits do.
_BELOW_ROOTS = "reward", "discount", "invalid", "is_end", "embedding"


def as_subtree(forest: Forest) -> Subtree:
    tables = {name: forest[name] for name in (*_STATISTICS, *_BELOW_ROOTS, "action")}
    tables["parent"] = forest.parent // forest.num_lanes
    tables["logits"] = tuple(fan.logits for fan in forest.fans)
    for name, like in ("invalid", forest.fans[0].children), ("is_end", forest.visits):
        if tables[name] is None:
            tables[name] = jnp.zeros_like(like, bool)
    # A root that was never searched may be a placeholder, whose value and samples must not last.
    root = -(forest.visits[: forest.num_lanes] <= 1).astype(jnp.int32)
    # XLA gathers rows in one pass, where it would transpose them in two.
    rows = jnp.arange(len(forest.visits), dtype=jnp.int32).reshape(-1, forest.num_lanes).T
    return Subtree(root=root, **jax.tree.map(lambda table: take_rows(table, rows), tables))


def grafted(forest: Forest, subtree: Subtree, count: int, max_depth: Any) -> Forest:
    """Copies each lane's `count` most visited nodes into a forest that has only roots."""
    _check_fits(subtree, jax.eval_shape(as_subtree, forest))
    lanes, size = subtree.visits.shape
    subtree = _pruned(subtree, forest.invalid_actions != 0, max_depth)
    # A node is younger than its parent and has fewer visits: so roots come first, and no orphans.
    is_chosen = _most_visited(subtree.visits, count)
    slots = jnp.where(is_chosen, _running_count(is_chosen) - 1, count)
    new_rows = (slots * lanes + forest.roots[:, None]).ravel()
    rows = jnp.arange(count * lanes, dtype=jnp.int32)
    sources = put_rows(jnp.full_like(rows, -1), new_rows, jnp.arange(lanes * size, dtype=jnp.int32))
    is_kept, sources = sources >= 0, jnp.maximum(sources, 0)

    def read(table: Array, part: slice = slice(lanes, None)) -> Array:
        return take_rows(lax.collapse(table, 0, 2), sources[part])

    def write(table: Array, values: Array, blank: Any = None) -> Array:
        blank = jnp.zeros((), values.dtype) if blank is None else blank  # A plain 0 is no PRNG key.
        values = where_rows(is_kept[lanes:], values, blank).astype(table.dtype)
        return lax.dynamic_update_slice_in_dim(table, values, lanes, axis=0)

    tables = {
        name: jax.tree.map(lambda table, old: write(table, read(old)), forest[name], subtree[name])
        for name in _STATISTICS + _BELOW_ROOTS
    }
    for name in _STATISTICS:
        roots = jnp.where(is_kept[:lanes], read(subtree[name], slice(lanes)), forest[name][:lanes])
        tables[name] = tables[name].at[:lanes].set(roots)

    parent = take_rows(new_rows, read(subtree.parent + size * forest.roots[:, None]))
    action = jnp.where(is_kept[lanes:], read(subtree.action), -1)

    def fan(old: Fan, logits: Array, first_action: int) -> Fan:
        link = old.children.at[parent, action - first_action]  # The other kind's are out of range.
        children = link.set(rows[lanes:] // lanes, mode="drop", wrap_negative_indices=False)
        return Fan(children, write(old.logits, logits), write(old.priors, jax.nn.softmax(logits)))

    fans = map(fan, forest.fans, map(read, subtree.logits), (0, subtree.invalid.shape[2]))
    return forest.replace(
        **tables,
        parent=write(forest.parent, parent, rows[lanes:]),
        action=write(forest.action, action, -1),
        fans=tuple(fans),
    )


def _most_visited(visits: Array, count: int) -> Array:
    """Marks up to `count` visited nodes a lane, the older among equals, faster than a sort."""

    def raise_bar(step: Array, bar: Array) -> Array:
        higher = bar | (1 << (bits - 1 - step))
        return jnp.where((visits >= higher).sum(axis=1, keepdims=True) >= count, higher, bar)

    bits = 32 - lax.clz(largest(visits))
    bar = lax.fori_loop(0, bits, raise_bar, jnp.zeros_like(visits[:, :1]))
    room = count - (visits > bar).sum(axis=1, keepdims=True)
    return (visits > bar) | ((visits == bar) & (bar > 0) & (_running_count(visits == bar) <= room))


def _running_count(marks: Array) -> Array:
    return jnp.cumsum(marks, axis=1, dtype=jnp.int32)


def _pruned(subtree: Subtree, invalid_actions: Array, max_depth: Any) -> Subtree:
    """Takes all visits from the nodes that a walk from the new root cannot reach.

    A learned model knows no rules, so a kept root may have children that are illegal. And a node
    at the depth limit is evaluated again, so any children would outlive its mask and its samples.
    """
    nodes, root = jnp.arange(subtree.visits.shape[1], dtype=jnp.int32)[None], subtree.root[:, None]
    is_root, is_child = nodes == root, (subtree.parent == root) & (subtree.action >= 0)
    is_cut = is_child & jnp.take_along_axis(invalid_actions, subtree.action, axis=1, mode="clip")
    top, depth = _tops(jnp.where(is_root | is_cut, nodes, subtree.parent))
    is_in_reach = max_depth is None or depth <= jnp.maximum(max_depth, 1)
    visits = jnp.where((top == root) & is_in_reach, subtree.visits, 0)

    # A root that has lost a child forgets the returns that came through it.
    counts = jnp.where(is_child, visits, 0)
    returns = jnp.where(counts > 0, counts * (subtree.reward + subtree.discount * subtree.value), 0)
    total = 1 + counts.sum(axis=1, keepdims=True, dtype=visits.dtype)
    mean = (subtree.raw_value + returns.sum(axis=1, keepdims=True)) / total
    has_lost = is_root & (is_cut & (subtree.visits > 0)).any(axis=1, keepdims=True)
    return subtree.replace(
        visits=jnp.where(has_lost, total, visits), value=jnp.where(has_lost, mean, subtree.value)
    )


def _tops(parents: Array) -> tuple[Array, Array]:
    """Returns each node's ancestor that is its own parent, and how far up that is, by doubling."""
    take, size = jax.vmap(take_rows), parents.shape[1]

    def jump(_: int, climb: tuple[Array, Array]) -> tuple[Array, Array]:
        above, steps = climb
        return take(above, above), steps + take(steps, above)

    steps = (parents != jnp.arange(size)[None]).astype(jnp.int32)
    return lax.fori_loop(0, size.bit_length(), jump, (parents, steps))


def _check_fits(subtree: Subtree, wanted: Subtree) -> None:
    def one_node(tree: Subtree) -> Any:
        shapes = lambda x: jax.ShapeDtypeStruct(x.shape[:1] + x.shape[2:], x.dtype)  # noqa: E731
        return jax.tree.map(shapes, tree.replace(sampled_actions=None))

    def sizes(tree: Subtree) -> str:
        widths = zip((logits.shape[-1] for logits in tree.logits), ("actions", "outcomes"))
        return ", ".join(f"{size} {name}" for size, name in [(len(tree.root), "lanes"), *widths])

    if len(subtree.logits) != len(wanted.logits):
        raise TypeError(
            "A subtree cannot pass between a stochastic search and a deterministic one."
        )
    if sizes(subtree) != sizes(wanted):
        raise ValueError(f"subtree has {sizes(subtree)}, but this search has {sizes(wanted)}.")
    checks.check_alike("subtree", one_node(subtree), "this search's subtree", one_node(wanted))
