"""The search loop: walk down, evaluate the leaf, back its value up."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from branchax import _checks
from branchax.mcts.backup import Paths, back_up, climb
from branchax.mcts.choices import follow_choices
from branchax.mcts.forest import Forest
from branchax.mcts.model import DeterministicModel, Model, checked_root
from branchax.mcts.records import LoopFn, RecurrentFn, RootFnOutput
from branchax.mcts.selection import chance_selection, node_rule
from branchax.mcts.tree import InteriorActionSelectionFn, RootActionSelectionFn, Tree
from branchax.mcts.walk import ask_at_every_level


def search(
    params: Any,
    rng_key: Array,
    *,
    root: RootFnOutput,
    recurrent_fn: RecurrentFn,
    root_action_selection_fn: RootActionSelectionFn,
    interior_action_selection_fn: InteriorActionSelectionFn,
    num_simulations: int,
    max_depth: int | None = None,
    invalid_actions: Array | None = None,
    extra_data: Any = None,
    loop_fn: LoopFn = jax.lax.fori_loop,
) -> Tree:
    """Searches with the given selection functions, and returns the trees.

    Built-in selection functions and qtransforms, and keyword `functools.partial`s of them, take
    the fast path. Any other callable runs at every level of every simulation.

    Args:
        root_action_selection_fn: `(key, tree, node) -> action`, on one lane's tree.
        interior_action_selection_fn: `(key, tree, node, depth) -> action`, likewise.
        extra_data: A pytree of `[B, ...]` that those functions find in `tree.extra_data`.

    The other arguments are as in `muzero_policy`.
    """
    model = DeterministicModel(params, checked_root(root, invalid_actions), recurrent_fn)
    return run_search(
        model,
        rng_key,
        (root_action_selection_fn, interior_action_selection_fn),
        num_simulations,
        max_depth,
        invalid_actions,
        loop_fn,
        extra_data,
    ).tree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SearchState:
    """What `loop_fn` carries beside the key. It reads as a `Tree`, for a loop that stops early."""

    forest: Forest
    paths: Paths
    show_embedding: Callable[[Any], Any] = field(metadata={"static": True})

    @property
    def tree(self) -> Tree:
        return self.forest.tree(self.show_embedding)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.tree, name)


def run_search(
    model: Model,
    key: Array,
    selection_fns: tuple[RootActionSelectionFn, InteriorActionSelectionFn],
    num_simulations: int,
    max_depth: Any,
    invalid_actions: Array | None,
    loop_fn: LoopFn,
    extra_data: Any = None,
) -> SearchState:
    num_simulations = _checks.check_count("num_simulations", num_simulations)
    limit = _depth_limit(max_depth, num_simulations)
    _checks.check_lanes("extra_data", extra_data, len(model.root.value))
    if invalid_actions is None:
        invalid_actions = jnp.zeros_like(model.root.prior_logits)
    forest = Forest.plant(model.root, num_simulations + 1, model.widths, invalid_actions, extra_data)

    root_rule = node_rule(selection_fns[0], at_root=True)
    interior_rule = node_rule(selection_fns[1], at_root=False)
    if root_rule is None or interior_rule is None:
        root_rule = interior_rule = None
        forest = forest.replace(edges=forest.all_edges())
    rules = (interior_rule, chance_selection)[: len(model.widths)]
    # Drawn once, so that a model which ignores its key leaves the chain of keys as dead code.
    seed = jax.random.bits(jax.random.fold_in(key, 3), dtype=jnp.uint32)

    def simulate(index: Array, carry: tuple[Array, SearchState]) -> tuple[Array, SearchState]:
        key, state = carry
        key, walk_key, model_key = jax.random.split(key, 3)
        if root_rule is None:
            leaf = ask_at_every_level(state.forest, state.tree, walk_key, *selection_fns, limit)
        else:
            leaf = follow_choices(state.forest, root_rule, seed, limit)
        expansion = model.expand(model_key, state.forest, leaf)
        node = jnp.asarray(index + 1, jnp.int32)
        forest, rows = state.forest.expanded(leaf, expansion, node, may_exist=limit is not None)
        paths = climb(forest, state.paths, rows, expansion.value, leaf.depth)
        forest = back_up(forest, paths, leaf.depth, rules, seed)
        return key, SearchState(forest, paths, state.show_embedding)

    state = SearchState(forest, Paths.allocate(forest, num_simulations), model.show)
    return loop_fn(0, num_simulations, simulate, (key, state))[1] if num_simulations else state


def _depth_limit(max_depth: Any, num_simulations: int) -> Any:
    """Returns the limit, or None if no simulation can reach it."""
    if isinstance(max_depth, jax.core.Tracer):
        _checks.check_shape("max_depth", max_depth, [])
        return max_depth
    if max_depth is None or _checks.check_count("max_depth", max_depth) >= num_simulations:
        return None
    return max_depth
