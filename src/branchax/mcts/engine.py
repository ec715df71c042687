"""The search loop: walk down, evaluate the leaf, back its value up."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from branchax import _checks
from branchax._lanes.notes import Step, note
from branchax.mcts.backup import back_up, empty_queue
from branchax.mcts.choices import (
    SHORTLIST,
    choose_at_roots,
    follow_choices,
    likeliest_actions,
    renew_choices,
)
from branchax.mcts.forest import Forest, Leaf, varying_like
from branchax.mcts.model import DeterministicModel, Model, checked_root
from branchax.mcts.records import LoopFn, RecurrentFn, RootFnOutput
from branchax.mcts.selection import CHANCE_RULE, node_rule
from branchax.mcts.tree import InteriorActionSelectionFn, RootActionSelectionFn, Tree
from branchax.mcts.walk import ask_at_every_level

_SELECTION_NOTES = {
    True: ("each node keeps its choice", "the rules are built in"),
    False: ("runs at every level", "a selection function or qtransform is not one of branchax's"),
}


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


class Pending(NamedTuple):
    """The next simulation's leaf, with all that evaluating it has to read from the forest.

    It is read at the end of a turn of the loop. Reading a table and then writing to it in one
    turn would leave the two unordered for some models, and XLA would copy the whole table.
    """

    leaf: Leaf
    existing: Array | None  # The node that the edge already leads to, under a depth limit.
    # The parent's embedding, and a spare row. That makes refilling it an update in place, which
    # XLA runs on one thread. A plain gather from a large table wakes a second, at 10x the cost.
    staged: Any

    @property
    def embedding(self) -> Any:
        return jax.tree.map(lambda buffer: buffer[:-1], self.staged)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SearchState:
    """What `loop_fn` carries beside the key. It reads as a `Tree`, for a loop that stops early."""

    forest: Forest
    queue: Array
    pending: Pending
    show_embedding: Callable[[Any], Any] = field(metadata={"static": True})

    @property
    def tree(self) -> Tree:
        return self.forest.tree(self.show_embedding)

    @property
    def tree_for_root_queries(self) -> Tree:
        """Only the roots, unless a user's function is to be called on it."""
        return self.forest.tree(self.show_embedding, roots_only=self.forest.edges is None)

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
    _checks.check_lanes("extra_data", extra_data, len(model.root.value))
    if invalid_actions is None:
        invalid_actions = jnp.zeros_like(model.root.prior_logits)
    forest = Forest.plant(
        model.root, num_simulations + 1, model.widths, invalid_actions, extra_data
    )
    engine = _Engine(model, key, selection_fns, _depth_limit(max_depth, num_simulations))
    state = engine.start(key, forest)
    if num_simulations == 0:
        return state  # The tables have no room for a simulation, so it cannot even be traced.
    return loop_fn(0, num_simulations, engine.simulate, (key, state))[1]


class _Engine:
    """What stays the same throughout a search."""

    def __init__(
        self, model: Model, key: Array, selection_fns: tuple[Any, Any], limit: Any
    ) -> None:
        self._model, self._selection_fns, self._limit = model, selection_fns, limit
        root_rule = node_rule(selection_fns[0], at_root=True)
        interior_rule = node_rule(selection_fns[1], at_root=False)
        self._root_rule = root_rule if interior_rule else None
        self._interior_rule = interior_rule if root_rule else None
        # Drawn once, so that a model which ignores its key leaves the chain of keys as dead code.
        self._seed = jax.random.bits(jax.random.fold_in(key, 3), dtype=jnp.uint32)

    def start(self, key: Array, forest: Forest) -> SearchState:
        num_rows = len(forest.visits)
        is_kept = self._interior_rule is not None
        note(Step("search's selection", forest.num_lanes, is_kept, *_SELECTION_NOTES[is_kept]))
        if self._interior_rule is None:
            forest = forest.replace(edges=forest.edges_below(num_rows))
        elif self._interior_rule.follows_prior and self._model.widths[0] > 4 * SHORTLIST:
            forest = forest.replace(shortlist=jnp.zeros((num_rows, SHORTLIST), jnp.int32))
        forest = varying_like(forest, (forest, key, self._limit))
        pending = varying_like(self._find_leaf(key, forest, None), forest)
        return SearchState(forest, empty_queue(forest), pending, self._model.show)

    def simulate(self, index: Array, carry: tuple[Array, SearchState]) -> tuple[Array, SearchState]:
        key, state = carry
        key, _, model_key = jax.random.split(key, 3)
        (leaf, existing, _), node = state.pending, jnp.asarray(index + 1, jnp.int32)
        expansion = self._model.expand(model_key, leaf, state.pending.embedding)
        if state.forest.shortlist is not None:
            shortlist = likeliest_actions(expansion.logits[0], self._seed, node)
            expansion = expansion._replace(shortlist=shortlist)

        forest, rows = state.forest.expanded(leaf, expansion, node, existing)
        forest, queue, bounds = back_up(forest, state.queue, rows, expansion.value, leaf.depth)
        # No walk follows the last simulation, so it leaves no choice to renew.
        bounds = jnp.where(node + 1 < len(forest.visits) // forest.num_lanes, bounds, 0)
        for kind, rule in enumerate((self._interior_rule, CHANCE_RULE)[: len(forest.fans)]):
            if rule is not None:
                span = bounds[kind : kind + 2]
                forest = renew_choices(forest, rule, kind, queue, span, self._seed)
        pending = self._find_leaf(key, forest, state.pending)
        return key, SearchState(forest, queue, pending, state.show_embedding)

    def _find_leaf(self, key: Array, forest: Forest, previous: Pending | None) -> Pending:
        if self._root_rule is None:
            trees = forest.tree(self._model.show)
            walk_key = jax.random.split(key, 3)[1]
            leaf = ask_at_every_level(forest, trees, walk_key, *self._selection_fns, self._limit)
        else:
            leaf = choose_at_roots(forest, self._root_rule, self._seed)
            leaf = leaf if previous is None else follow_choices(forest, leaf, self._limit)
        existing = None if self._limit is None else forest.child_along(leaf)
        if previous is None:
            return Pending(leaf, existing, forest.embedding_at(jnp.pad(leaf.parent, (0, 1))))
        refill = functools.partial(lax.dynamic_update_slice_in_dim, start_index=0, axis=0)
        staged = jax.tree.map(refill, previous.staged, forest.embedding_at(leaf.parent))
        return Pending(leaf, existing, staged)


def _depth_limit(max_depth: Any, num_simulations: int) -> Any:
    """Returns the limit, or None if no simulation can reach it."""
    if isinstance(max_depth, jax.core.Tracer):
        _checks.check_shape("max_depth", max_depth, [])
        return max_depth
    if max_depth is None or _checks.check_count("max_depth", max_depth) >= num_simulations:
        return None
    return max_depth
