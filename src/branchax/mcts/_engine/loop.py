"""The search loop: walk down, evaluate the leaf, back its value up."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from branchax._base import checks
from branchax._lanes.notes import Step, note
from branchax._lanes.rows import group_lanes
from branchax.mcts._engine.backup import back_up, empty_queue
from branchax.mcts._engine.choices import (
    SHORTLIST,
    choose_at_roots,
    follow_choices,
    likeliest_actions,
    renew_choices,
    shortlist_kept,
)
from branchax.mcts._engine.forest import Forest, Leaf, varying_like
from branchax.mcts._engine.layout import as_tree
from branchax.mcts._engine.request import Request
from branchax.mcts._engine.walk import ask_at_every_level
from branchax.mcts._models.deterministic import DeterministicModel, checked_root
from branchax.mcts._rules.selection import CHANCE_RULE, node_rule
from branchax.mcts.records import LoopFn, RecurrentFn, RootFnOutput
from branchax.mcts.tree import InteriorActionSelectionFn, RootActionSelectionFn, Tree

_MARKS = "invalid", "is_end"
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

    Built-in selection functions and qtransforms, and keyword partials of them, take
    the fast path. Any other callable runs at every level of every simulation.

    Args:
        root_action_selection_fn: `(key, tree, node) -> action`, on one lane's tree.
        interior_action_selection_fn: `(key, tree, node, depth) -> action`, likewise.
        extra_data: A pytree of `[B, ...]` that those functions find in `tree.extra_data`.

    The other arguments are as in `muzero_policy`.
    """
    checks.check_key("rng_key", rng_key)
    model = DeterministicModel(params, checked_root(root, invalid_actions), recurrent_fn)
    request = Request(model, invalid_actions, num_simulations, max_depth, loop_fn)
    rules = root_action_selection_fn, interior_action_selection_fn
    return run_search(request, request.plant(extra_data), rng_key, rules).tree


class Pending(NamedTuple):
    """The next simulation's leaf, with all that evaluating it has to read from the forest.

    It is read at the end of a turn of the loop. Reading a table and then writing to it in one
    turn would leave the two unordered for some models, and XLA would copy the whole table.
    """

    leaf: Leaf
    existing: Array  # The node that the edge already leads to, at an end or the depth limit.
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
        return as_tree(self.forest, self.show_embedding)

    @property
    def tree_for_root_queries(self) -> Tree:
        """Only the roots, unless a user's function is to be called on it."""
        return as_tree(self.forest, self.show_embedding, roots_only=self.forest.edges is None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.tree, name)


def run_search(request: Request, forest: Forest, key: Array, selection_fns: Any) -> SearchState:
    """Grows a planted forest, given the root's selection function and the interior's."""
    engine = _Engine(request, key, selection_fns)
    state = engine.start(key, forest)
    if request.num_simulations:  # Else the tables have no room for one, so it cannot be traced.
        _, state = request.loop_fn(0, request.num_simulations, engine.simulate, (key, state))
    return replace(state, forest=engine.in_use(state.forest))


class _Engine:
    """What stays the same throughout a search."""

    def __init__(self, request: Request, key: Array, selection_fns: tuple[Any, Any]) -> None:
        self._model, self._selection_fns = request.model, selection_fns
        self._limit, self._num_kept = request.depth_limit, request.num_kept
        self._is_reused = request.subtree is not None
        root_rule = node_rule(selection_fns[0], at_root=True)
        interior_rule = node_rule(selection_fns[1], at_root=False)
        self._root_rule = root_rule if interior_rule else None
        self._interior_rule = interior_rule if root_rule else None
        # Drawn once, so that a model which ignores its key leaves the chain of keys as dead code.
        self._seed = jax.random.bits(jax.random.fold_in(key, 3), dtype=jnp.uint32)
        # Only a trace of the model shows which marks it gives, and a second trace would upset a
        # model with state. So the loop carries them all, and XLA drops those that go untouched.
        self._idle_marks = [] if self._is_reused else list(_MARKS)

    def in_use(self, forest: Forest) -> Forest:
        return forest.replace(**dict.fromkeys(self._idle_marks))

    def start(self, key: Array, forest: Forest) -> SearchState:
        is_kept = self._interior_rule is not None
        note(Step("search's selection", forest.num_lanes, is_kept, *_SELECTION_NOTES[is_kept]))
        if self._interior_rule is None:
            forest = forest.replace(edges=forest.edges_below(len(forest.visits)))
        elif self._interior_rule.follows_prior and self._model.widths[0] > 4 * SHORTLIST:
            lists = shortlist_kept(forest, self._num_kept * self._is_reused, self._seed)
            forest = forest.replace(shortlist=lists)
        forest = varying_like(forest, (forest, key, self._limit))
        if self._is_reused:
            kinds = jnp.stack([~forest.is_afterstate, forest.is_afterstate][: len(forest.fans)])
            forest = self._renew(forest, *group_lanes(kinds & (forest.action >= 0)[None]))
        pending = varying_like(self._find_leaf(key, self.in_use(forest), None), forest)
        return SearchState(forest, empty_queue(forest), pending, self._model.show)

    def simulate(self, index: Array, carry: tuple[Array, SearchState]) -> tuple[Array, SearchState]:
        key, state = carry
        key, _, model_key = jax.random.split(key, 3)
        (leaf, existing, _), node = state.pending, jnp.asarray(index + self._num_kept, jnp.int32)
        expansion = self._model.expand(model_key, leaf, state.pending.embedding)
        self._idle_marks = [name for name in _MARKS if getattr(expansion, name) is None]
        forest = self.in_use(state.forest)
        if forest.shortlist is not None:
            priors = jax.nn.softmax(expansion.logits[0])
            shortlist = likeliest_actions(priors, expansion.invalid, self._seed, node)
            expansion = expansion._replace(shortlist=shortlist)

        is_always_new = self._limit is None and forest.is_end is None
        forest, rows = forest.expanded(leaf, expansion, node, None if is_always_new else existing)
        forest, queue, bounds = back_up(forest, state.queue, rows, expansion.value, leaf.depth)
        # No walk follows the last simulation, so it leaves no choice to renew.
        forest = self._renew(forest, queue, jnp.where(node + 1 < forest.num_nodes, bounds, 0))
        pending = self._find_leaf(key, forest, state.pending)
        forest = forest.replace(**{name: state.forest[name] for name in self._idle_marks})
        return key, SearchState(forest, queue, pending, state.show_embedding)

    def _renew(self, forest: Forest, queue: Array, bounds: Array) -> Forest:
        for kind, rule in enumerate((self._interior_rule, CHANCE_RULE)[: len(forest.fans)]):
            if rule is not None:
                span = bounds[kind : kind + 2]
                forest = renew_choices(forest, rule, kind, queue, span, self._seed)
        return forest

    def _find_leaf(self, key: Array, forest: Forest, previous: Pending | None) -> Pending:
        if self._root_rule is None:
            trees = as_tree(forest, self._model.show)
            walk_key = jax.random.split(key, 3)[1]
            leaf = ask_at_every_level(forest, trees, walk_key, *self._selection_fns, self._limit)
        else:
            leaf = choose_at_roots(forest, self._root_rule, self._seed)
            if previous is not None or self._is_reused:
                leaf = follow_choices(forest, leaf, self._limit)
        existing = forest.child_along(leaf)
        if previous is None:
            return Pending(leaf, existing, forest.embedding_at(jnp.pad(leaf.parent, (0, 1))))
        refill = functools.partial(lax.dynamic_update_slice_in_dim, start_index=0, axis=0)
        staged = jax.tree.map(refill, previous.staged, forest.embedding_at(leaf.parent))
        return Pending(leaf, existing, staged)
