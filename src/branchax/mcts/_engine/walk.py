"""Walks down the trees with a user's selection functions, called as mctx calls them."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from branchax._base import checks
from branchax._lanes.rows import take_rows
from branchax.mcts._engine.forest import Forest, Leaf, varying_like
from branchax.mcts._rules.selection import best_action
from branchax.mcts.tree import InteriorActionSelectionFn, RootActionSelectionFn, Tree

_Walk = tuple[Array, Leaf]


def ask_at_every_level(
    forest: Forest,
    trees: Tree,
    key: Array,
    root_fn: RootActionSelectionFn,
    interior_fn: InteriorActionSelectionFn,
    max_depth: Array | None,
) -> Leaf:
    """Each lane splits its own key once per level, at chance nodes too."""

    def walk(key: Array, tree: Tree, lane: Array) -> Leaf:
        def can_go_on(state: _Walk) -> Array:
            _, leaf = state
            child = forest.unless_end(forest.child_along(leaf), lane)
            return (child >= 0) & (max_depth is None or leaf.depth < max_depth)

        def descend(state: _Walk) -> _Walk:
            (key, choice_key), leaf = jax.random.split(state[0]), state[1]
            node = forest.child_along(leaf)
            row = forest.row(node, lane)
            depth = leaf.depth.astype(tree.children_prior_logits.dtype)
            action = _action("interior", interior_fn(choice_key, tree, node, depth))
            action = _valid(forest, row, action)
            is_chance = leaf.depth % len(forest.fans) > 0
            action = jnp.where(is_chance, take_rows(forest.choice, row), action)
            return key, Leaf(row, action, leaf.depth + 1)

        key, choice_key = jax.random.split(key)
        action = _action("root", root_fn(choice_key, tree, jnp.int32(Tree.ROOT_INDEX)))
        top = varying_like(Leaf(lane, action, jnp.ones_like(lane)), forest.visits)
        return lax.while_loop(can_go_on, descend, (key, top))[1]

    return jax.vmap(walk)(jax.random.split(key, forest.num_lanes), trees, forest.roots)


def _valid(forest: Forest, row: Array, action: Array) -> Array:
    """A function that ignores the model's masks gets the likeliest valid action instead."""
    if forest.invalid is None:
        return action
    invalid = take_rows(forest.invalid, row)
    likeliest = best_action(take_rows(forest.fans[0].priors, row), invalid)
    return jnp.where(invalid[action], likeliest, action)


def _action(level: str, action: Array) -> Array:
    action = jnp.asarray(action)
    name = f"The action from {level}_action_selection_fn"
    checks.check_shape(name, action, [])
    if not jnp.issubdtype(action.dtype, jnp.integer):
        raise TypeError(f"{name} must be an integer, got {action.dtype}.")
    return action.astype(jnp.int32)
