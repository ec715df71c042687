"""Parallel leaves: a lane walks down its tree several times for each call of the model.

A walk leaves a pending visit at each node on its path, which the rules count so that the next walk
goes elsewhere (Chaslot et al., 2008). Its leaf becomes a node without visits, which later walks
avoid. One that has no other way collides with it: both evaluate its edge, and both count as visits.

As in `stepwise.py`, the work on the trees is a kernel for each lane, or plain JAX for all at once.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from branchax._lanes.kernel_choice import KernelRequest, current_mode
from branchax._lanes.lane_function import lane_map
from branchax._lanes.rows import take_rows
from branchax.mcts._engine import batched, lane
from branchax.mcts._engine.choices import Rules, queue_kept_nodes
from branchax.mcts._engine.forest import Forest
from branchax.mcts._engine.leaves import IDLE, Expansion, Leaf, unmarked_by
from branchax.mcts._engine.request import Request
from branchax.mcts._engine.sharding import varying_like
from branchax.mcts._engine.start import Start, first_tree
from branchax.mcts._engine.stepwise import SearchState


def cut_into_batches(schedules: list[list[int]], width: int) -> np.ndarray:
    """Cuts the phases of each schedule into batches of up to `width`. Rows are padded with 0."""
    rows = [
        [min(width, phase - done) for phase in phases for done in range(0, phase, width)]
        for phases in schedules
    ]
    calls = max(map(len, rows))
    return np.array([row + [0] * (calls - len(row)) for row in rows], np.int32)


def search_in_batches(
    request: Request, rules: Rules, key: Array, start: Start, batch_sizes: Array
) -> Forest:
    """Returns the lanes' trees. `batch_sizes[lane, call]` is how many leaves a lane gathers."""
    width, unmarked = request.parallel_leaves, []
    batch_sizes = varying_like(batch_sizes, start)
    first_nodes = request.num_kept + jnp.cumsum(batch_sizes, axis=1, dtype=jnp.int32) - batch_sizes

    gather, store = functools.partial(_gather, rules, width), functools.partial(_store, rules)

    def evaluate(key: Array, leaf: Leaf, embedding: Any) -> Expansion:
        return request.marked(request.model.expand(key, leaf, embedding))

    def step(index: Array, carry: tuple[Array, SearchState]) -> tuple[Array, SearchState]:
        nonlocal unmarked
        key, state = carry
        key, _, model_key = jax.random.split(key, 3)
        batch = first_nodes[:, index], batch_sizes[:, index]
        flat, leaves = _in_each_lane("gathering leaves", gather, state.forest, *batch)
        rows = flat.root_rows[:, None] + leaves.parent
        embeddings = jax.tree.map(lambda table: take_rows(table, rows), flat.embedding)
        # Under `vmap`, the model sees the lanes that it would see otherwise, and XLA one batch.
        keys = jax.random.split(model_key, width)
        expansions = jax.vmap(evaluate, (0, 1, 1), 1)(keys, leaves, embeddings)
        unmarked = unmarked_by(expansions)
        forest = _in_each_lane("storing leaves", store, flat.without(unmarked), leaves, expansions)
        forest = forest._replace(**{name: getattr(flat, name) for name in unmarked})
        return key, SearchState(forest, None, state.show_embedding)

    flat = batched.flattened(jax.vmap(functools.partial(first_tree, request, rules))(start))
    if start.subtree is not None:
        flat, bounds = queue_kept_nodes(flat)
        flat = batched.renew(flat, rules, bounds)
    state = SearchState(flat, None, request.model.show)
    _, state = request.loop_fn(0, batch_sizes.shape[1], step, (key, state))
    return batched.unflattened(state.forest).without(unmarked)


def _in_each_lane(name: str, fun: Callable[..., Any], *args: Any) -> Any:
    """Runs a function that takes one lane or all: as a kernel if it can, or else on all."""
    request = KernelRequest(name, current_mode())
    return lane_map(fun, *varying_like(args, args), plain=fun, request=request)


def _gather(
    rules: Rules, width: int, tree: Forest, first_node: Array, count: Array
) -> tuple[Forest, Leaf]:
    """Finds `count` leaves in one lane or in each, and gives them the nodes from `first_node` on.

    Returns the tree, and `width` leaves for each lane. Those beyond its count are idle.
    """
    path = batched if count.ndim else lane

    def mark(tree: Forest, row: Array, target: Array, level: Array, _: None) -> tuple[Forest, None]:
        return tree.with_pending(target, 1), None

    def walk(tree: Forest, number: Array) -> tuple[Forest, Leaf]:
        leaf = path.simulate(tree, rules)
        leaf = leaf._replace(depth=jnp.where(number < count, leaf.depth, IDLE))
        tree, row = lane.link(tree, rules, leaf, first_node + number)
        tree, bounds = lane.climb(tree, row, leaf.depth, mark, None)
        return path.renew(tree, rules, bounds), leaf

    tree, leaves = lax.scan(walk, tree, jnp.arange(width, dtype=jnp.int32))
    return tree, jax.tree.map(jnp.transpose, leaves)


def _store(rules: Rules, tree: Forest, leaves: Leaf, expansions: Expansion) -> Forest:
    """Stores the gathered leaves, and turns their pending visits into real ones."""
    axis = leaves.depth.ndim - 1
    path = batched if axis else lane

    def back_up(number: Array, tree: Forest) -> Forest:
        leaf, expansion = jax.tree.map(
            lambda x: lax.dynamic_index_in_dim(x, number, axis, keepdims=False),
            (leaves, expansions),
        )
        tree, row = lane.expand(tree, rules, leaf, expansion, tree.child_along(leaf))
        tree, bounds = lane.backward(tree, row, expansion.value, leaf.depth)
        return path.renew(tree, rules, bounds)

    return lax.fori_loop(0, leaves.depth.shape[axis], back_up, tree)
