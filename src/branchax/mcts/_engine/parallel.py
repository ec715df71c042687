"""Parallel leaves: a lane walks down its tree several times for each call of the model.

A walk leaves a pending visit at each node on its path, which the rules count so that the next walk
goes elsewhere (Chaslot et al., 2008). Its leaf becomes a node without visits, which later walks
avoid. One that has no other way collides with it: both evaluate its edge, and both count as visits.

As in `loop.py`, the work on the trees is a kernel for each lane, or plain JAX for all at once.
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
from branchax.mcts._engine import batched, lane
from branchax.mcts._engine.choices import Rules
from branchax.mcts._engine.forest import IDLE, Expansion, Forest, Leaf, varying_like


def batch_sizes(schedules: list[list[int]], width: int) -> np.ndarray:
    """Cuts the phases of each schedule into batches of up to `width`. Rows are padded with 0."""
    rows = [
        [min(width, phase - done) for phase in phases for done in range(0, phase, width)]
        for phases in schedules
    ]
    calls = max(map(len, rows))
    return np.array([row + [0] * (calls - len(row)) for row in rows], np.int32)


def gather(
    forest: Forest, rules: Rules, first_node: Array, count: Array, width: int
) -> tuple[Forest, Leaf]:
    """Finds `count` leaves in each lane, and gives them the nodes from `first_node` on.

    Returns the forest, and leaves of `[B, width]`. Those beyond a lane's count are idle.
    """
    return _in_each_lane(
        "gathering leaves", functools.partial(_gather, rules, width), forest, first_node, count
    )


def store(forest: Forest, rules: Rules, leaves: Leaf, expansions: Expansion) -> Forest:
    """Stores the gathered leaves, and turns their pending visits into real ones."""
    return _in_each_lane(
        "storing leaves", functools.partial(_store, rules), forest, leaves, expansions
    )


def _in_each_lane(name: str, fun: Callable[..., Any], *args: Any) -> Any:
    request = KernelRequest(name, current_mode())
    return lane_map(fun, *varying_like(args, args), plain=fun, request=request)


def _gather(
    rules: Rules, width: int, tree: Forest, first_node: Array, count: Array
) -> tuple[Forest, Leaf]:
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
