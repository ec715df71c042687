"""The search loop: walk down, evaluate the leaf, back its value up.

It runs in the first of three ways that it can. With a small model, each lane's whole search is one
kernel. Otherwise XLA runs the model on the batch, and one kernel does all that lies between two of
its calls. Where no kernel can be built, that part is plain JAX too. All three give the same tree.

`parallel.py` has what lies between the model's calls if each of them evaluates several leaves.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from branchax._base import checks
from branchax._lanes.kernel_choice import KernelRequest, current_mode
from branchax._lanes.lane_function import in_place_of, lane_map
from branchax._lanes.notes import Step, note
from branchax._lanes.rows import take_rows
from branchax.mcts._engine import batched, lane, parallel, proofs, reuse
from branchax.mcts._engine.choices import Rules, queue_kept_nodes, with_offsets, with_shortlists
from branchax.mcts._engine.forest import (
    MARKS,
    Expansion,
    Forest,
    Lane,
    Leaf,
    unmarked_by,
    varying_like,
)
from branchax.mcts._engine.layout import as_tree, as_trees
from branchax.mcts._engine.request import Request
from branchax.mcts._engine.small_model import LaneModel, as_lane_model
from branchax.mcts._engine.walk import ask_at_every_level
from branchax.mcts._rules.selection import SelectionFn
from branchax.mcts.records import RootFnOutput
from branchax.mcts.subtree import Subtree

_SELECTION_NOTES = {
    True: ("each node keeps its choice", "the rules read one node only"),
    False: ("runs at every level", "a selection function or qtransform may read the whole tree"),
}


class _Start(NamedTuple):
    """What each lane's tree is made from."""

    lane: Lane
    root: RootFnOutput
    subtree: Subtree | None


class _Pending(NamedTuple):
    """The next simulation's leaf, with its parent's embedding.

    That is read at the end of a simulation. Reading a table and then writing to it in one iteration
    would leave the two unordered for some models, and XLA would copy the whole table.
    """

    leaf: Leaf
    embedding: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SearchState:
    """What `loop_fn` carries beside the key. It reads as a `Tree`, for a loop that stops early."""

    forest: Forest  # Flattened: XLA copies a table that a loop reshapes.
    pending: _Pending | None
    show_embedding: Callable[[Any], Any] = field(metadata={"static": True})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(as_trees(batched.unflattened(self.forest), self.show_embedding), name)


def run_search(
    request: Request,
    key: Array,
    root_logits: Array,
    selection_fns: tuple[SelectionFn, SelectionFn],
    extra_data: Any = None,
    batch_sizes: Array | None = None,
) -> Forest:
    """Returns the lanes' trees, given the root's selection function and the interior's.

    With parallel leaves, `batch_sizes[lane, call]` is how many a lane gathers for a call.
    """
    checks.check_lanes("extra_data", extra_data, request.num_lanes)
    # Drawn once, so that a model which ignores its key leaves the chain of keys as dead code.
    seed = jax.random.bits(jax.random.fold_in(key, 3), dtype=jnp.uint32)
    rules = Rules(*selection_fns, request.max_depth, seed)
    is_fast = rules.are_node_level
    note(Step("search's selection", request.num_lanes, is_fast, *_SELECTION_NOTES[is_fast]))

    invalid = request.invalid_actions
    lanes = Lane(
        number=jnp.arange(request.num_lanes, dtype=jnp.int32),
        invalid_actions=jnp.zeros_like(root_logits) if invalid is None else jnp.asarray(invalid),
        extra_data=extra_data,
    )
    if request.prove:
        lanes = proofs.with_max_return(lanes, request.max_return, request.model.root.value.dtype)
    subtree = request.subtree and request.subtree.replace(sampled_actions=None)
    start = _Start(lanes, request.model.root.replace(prior_logits=root_logits), subtree)
    start = varying_like(start, (start, key, request.max_depth))
    if subtree is not None:
        blank = lambda start: reuse.as_subtree(_first_tree(request, rules, start))  # noqa: E731
        reuse.check_fits(subtree, jax.eval_shape(jax.vmap(blank), start._replace(subtree=None)))

    if batch_sizes is not None:
        return _search_in_batches(request, rules, key, start, batch_sizes)
    request, lane_model = as_lane_model(request, rules, key)
    step_by_step = functools.partial(_search_step_by_step, request, rules, key)
    if lane_model is None:
        return step_by_step(start)
    whole = functools.partial(_search_one_lane, request, rules, key, lane_model)
    # If this kernel cannot be built, the smaller one may be, so it is never insisted on.
    return lane_map(whole, start, plain=step_by_step, request=KernelRequest("whole search", "auto"))


def _first_tree(request: Request, rules: Rules, start: _Start) -> Forest:
    """Returns one lane's tree before the first simulation, without any choices."""
    tree = Forest.of_root(start.lane, start.root, request.num_nodes, request.model.widths)
    if request.stratify_outcomes:
        tree = with_offsets(tree, rules.seed)
    if request.model.skips_afterstates:
        tree = tree._replace(kind=jnp.zeros_like(tree.visits))
    if request.parallel_leaves > 1:
        tree = tree._replace(pending=jnp.zeros_like(tree.visits))
    if request.prove:
        tree = proofs.with_tables(tree)
    if start.subtree is not None:
        tree = reuse.with_subtree(tree, start.subtree, request.num_kept, rules.max_depth)
        if request.prove:
            tree = proofs.with_kept_rewards(tree, start.subtree)
    if request.max_nodes and (gumbel := tree.lane.extra_data):
        kept_visits = tree.edges_to(tree.children[0].nodes[0]).visits
        tree = tree._replace(
            lane=tree.lane._replace(extra_data=gumbel.replace(kept_visits=kept_visits))
        )
    if not rules.are_node_level:
        tree = tree._replace(edges=tree.edges_to(tree.children[0].nodes))
    if rules.wants_shortlist(tree.num_actions):
        tree = with_shortlists(tree, 1 if start.subtree is None else request.num_kept, rules.seed)
    return varying_like(tree, start)


def _search_one_lane(
    request: Request, rules: Rules, key: Array, model: LaneModel, start: _Start
) -> Forest:
    tree = _first_tree(request, rules, start).without([] if request.prove else model.unmarked)
    if start.subtree is not None:
        tree, bounds = queue_kept_nodes(tree)
        tree = lane.renew(tree, rules, bounds)

    def simulation(node: Array, carry: tuple[Array, Forest]) -> tuple[Array, Forest]:
        key, tree = carry
        key, _, model_key = jax.random.split(key, 3)
        leaf, embedding = _pending(tree, lane.simulate(tree, rules))
        expansion = model.expand(model_key, tree.lane.number, leaf, embedding)
        return key, _update(tree, rules, leaf, _marked(request, expansion), node)

    nodes = jnp.int32(request.num_kept), jnp.int32(request.num_nodes)
    return lax.fori_loop(*nodes, simulation, (key, tree))[1]


def _marked(request: Request, expansion: Expansion) -> Expansion:
    return proofs.with_marks(expansion) if request.prove else expansion


def _update(tree: Forest, rules: Rules, leaf: Leaf, expansion: Expansion, node: Array) -> Forest:
    tree, node = lane.expand(tree, rules, leaf, expansion, node)
    tree, bounds = lane.backward(tree, node, expansion.value, leaf.depth)
    return lane.renew(tree, rules, bounds)


def _pending(tree: Forest, leaf: Leaf) -> _Pending:
    return _Pending(leaf, jax.tree.map(lambda table: take_rows(table, leaf.parent), tree.embedding))


def _search_step_by_step(request: Request, rules: Rules, key: Array, start: _Start) -> Forest:
    steps = _Steps(rules, request.model.show)
    # Only a trace of the model shows which marks it gives, and a model with state must be traced
    # once, inside `loop_fn`. So the loop carries them all, and those that go unused pass it by.
    unmarked = list(MARKS) if start.subtree is None and not request.prove else []

    def simulation(index: Array, carry: tuple[Array, SearchState]) -> tuple[Array, SearchState]:
        nonlocal unmarked
        key, state = carry
        key, _, model_key = jax.random.split(key, 3)
        assert state.pending is not None
        expansion = _marked(request, request.model.expand(model_key, *state.pending))
        unmarked = unmarked_by(expansion)
        forest = state.forest.without(unmarked)
        node = jnp.asarray(index + request.num_kept, jnp.int32)
        forest, pending = steps.advance(forest, state.pending.leaf, expansion, node, key)
        forest = forest._replace(**{name: getattr(state.forest, name) for name in unmarked})
        return key, SearchState(forest, pending, state.show_embedding)

    forest = jax.vmap(functools.partial(_first_tree, request, rules))(start)
    if request.num_simulations:  # Else the tables have no room for one, so it cannot be traced.
        flat = batched.flattened(forest)
        if start.subtree is None:
            flat = batched.with_root_embeddings(flat, start.root.embedding)
        flat, pending = steps.begin(flat, unmarked, key, is_reused=start.subtree is not None)
        state = SearchState(flat, varying_like(pending, flat), request.model.show)
        _, state = request.loop_fn(0, request.num_simulations, simulation, (key, state))
        forest = batched.unflattened(state.forest)
    return forest.without(unmarked)


def _search_in_batches(
    request: Request, rules: Rules, key: Array, start: _Start, batch_sizes: Array
) -> Forest:
    """`_search_step_by_step`, for several leaves a lane in each call of the model."""
    width, unmarked = request.parallel_leaves, []
    batch_sizes = varying_like(batch_sizes, start)
    first_nodes = request.num_kept + jnp.cumsum(batch_sizes, axis=1, dtype=jnp.int32) - batch_sizes

    def evaluate(key: Array, leaf: Leaf, embedding: Any) -> Expansion:
        return _marked(request, request.model.expand(key, leaf, embedding))

    def batch(index: Array, carry: tuple[Array, SearchState]) -> tuple[Array, SearchState]:
        nonlocal unmarked
        key, state = carry
        key, _, model_key = jax.random.split(key, 3)
        flat, leaves = parallel.gather(
            state.forest, rules, first_nodes[:, index], batch_sizes[:, index], width
        )
        rows = flat.root_rows[:, None] + leaves.parent
        embeddings = jax.tree.map(lambda table: take_rows(table, rows), flat.embedding)
        # Under `vmap`, the model sees the lanes that it would see otherwise, and XLA one batch.
        keys = jax.random.split(model_key, width)
        expansions = jax.vmap(evaluate, (0, 1, 1), 1)(keys, leaves, embeddings)
        unmarked = unmarked_by(expansions)
        forest = parallel.store(flat.without(unmarked), rules, leaves, expansions)
        forest = forest._replace(**{name: getattr(flat, name) for name in unmarked})
        return key, SearchState(forest, None, state.show_embedding)

    flat = batched.flattened(jax.vmap(functools.partial(_first_tree, request, rules))(start))
    if start.subtree is not None:
        flat, bounds = queue_kept_nodes(flat)
        flat = batched.renew(flat, rules, bounds)
    state = SearchState(flat, None, request.model.show)
    _, state = request.loop_fn(0, batch_sizes.shape[1], batch, (key, state))
    return batched.unflattened(state.forest).without(unmarked)


class _Steps(NamedTuple):
    """What happens to all the lanes' trees between two calls of the model."""

    rules: Rules
    show_embedding: Callable[[Any], Any]

    def begin(
        self, flat: Forest, unmarked: list[str], key: Array, is_reused: bool
    ) -> tuple[Forest, _Pending]:
        if is_reused:
            flat, bounds = queue_kept_nodes(flat)
            flat = batched.renew(flat, self.rules, bounds)
        return flat, self._find_leaves(flat.without(unmarked), _walk_keys(key, flat), is_reused)

    def advance(
        self, flat: Forest, leaf: Leaf, expansion: Expansion, node: Array, key: Array
    ) -> tuple[Forest, _Pending]:
        """Stores the leaves as `node`, backs their values up, and finds the next ones."""
        rules, mode = self.rules, current_mode()

        def one_lane(tree: Forest, leaf: Leaf, expansion: Expansion, key: Array) -> Any:
            tree = _update(tree, rules, leaf, expansion, node)
            found = lane.simulate(tree, rules) if rules.are_node_level else self._ask(tree, key)
            # Or XLA's loop would copy each of them, in a launch of its own.
            return tree, _pending(tree, jax.tree.map(in_place_of, leaf, found))

        def all_lanes(flat: Forest, leaf: Leaf, expansion: Expansion, keys: Array) -> Any:
            flat, rows = lane.expand(flat, rules, leaf, expansion, node)
            flat, bounds = batched.backward(flat, rows, expansion.value, leaf.depth)
            # No walk follows the last simulation, so it leaves no choice to renew.
            flat = batched.renew(flat, rules, jnp.where(node + 1 < flat.num_nodes, bounds, 0))
            return flat, self._find_leaves(flat, keys)

        # What a function of the whole tree costs in a kernel is not known.
        wish = KernelRequest(
            "search's tree", mode if rules.are_node_level or mode == "always" else "never"
        )
        args = flat, leaf, expansion, _walk_keys(key, flat)
        return lane_map(one_lane, *varying_like(args, args), plain=all_lanes, request=wish)

    def _ask(self, tree: Forest, key: Array) -> Leaf:
        return ask_at_every_level(tree, self.rules, as_tree(tree, self.show_embedding), key)

    def _find_leaves(self, flat: Forest, keys: Array, has_children: bool = True) -> _Pending:
        if not self.rules.are_node_level:
            leaf = jax.vmap(self._ask)(batched.unflattened(flat), keys)
        else:
            leaf = (batched.simulate if has_children else batched.root_edges)(flat, self.rules)
        rows = flat.root_rows + leaf.parent
        return _Pending(leaf, jax.tree.map(lambda table: take_rows(table, rows), flat.embedding))


def _walk_keys(key: Array, forest: Forest) -> Array:
    """Returns the keys that mctx would give to each lane's next walk."""
    return jax.random.split(jax.random.split(key, 3)[1], len(forest.lane.number))
