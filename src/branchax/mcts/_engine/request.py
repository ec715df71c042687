"""The arguments that every search shares, checked."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from branchax._base import checks
from branchax.mcts._engine.forest import Forest
from branchax.mcts._engine.reuse import grafted
from branchax.mcts._models.deterministic import Model
from branchax.mcts.records import LoopFn
from branchax.mcts.subtree import Subtree


@dataclass
class Request:
    model: Model
    invalid_actions: Array | None
    num_simulations: int
    max_depth: Any
    loop_fn: LoopFn
    max_nodes: int | None = None
    subtree: Subtree | None = None
    chance_edges: bool = False

    def __post_init__(self) -> None:
        self.num_simulations = checks.check_count("num_simulations", self.num_simulations)
        if self.max_nodes is None and self.subtree is not None:
            self.max_nodes = self.subtree.visits.shape[1]
        if self.max_nodes is not None:
            self.max_nodes = checks.check_count("max_nodes", self.max_nodes)
            if self.max_nodes <= self.num_simulations:
                raise ValueError(
                    f"max_nodes is {self.max_nodes}, but the root and {self.num_simulations} "
                    f"simulations need {self.num_simulations + 1}, and kept nodes come on top."
                )

    @property
    def num_nodes(self) -> int:
        return self.max_nodes or self.num_simulations + 1

    @property
    def num_kept(self) -> int:
        """The room for nodes that are there before the first simulation, the root included."""
        return self.num_nodes - self.num_simulations

    @property
    def depth_limit(self) -> Any:
        """None if no simulation can reach it."""
        if isinstance(self.max_depth, jax.core.Tracer):
            checks.check_shape("max_depth", self.max_depth, [])
            return self.max_depth
        if self.max_depth is None:
            return None
        is_reachable = checks.check_count("max_depth", self.max_depth) < self.num_nodes - 1
        return self.max_depth if is_reachable else None

    def plant(self, extra_data: Any = None) -> Forest:
        root, invalid = self.model.root, self.invalid_actions
        checks.check_lanes("extra_data", extra_data, len(root.value))
        invalid = jnp.zeros_like(root.prior_logits) if invalid is None else invalid
        forest = Forest.plant(root, self.num_nodes, self.model.widths, invalid, extra_data)
        if self.subtree is None:
            return forest
        return grafted(forest, self.subtree, self.num_kept, self.depth_limit)
