"""The arguments that every search shares, checked."""

from typing import Any, NamedTuple, Protocol

import jax
from jax import Array

from branchax._base import checks
from branchax._lanes.one_lane import TracedBatch
from branchax.mcts._engine.forest import Expansion, Forest, Leaf
from branchax.mcts.records import LoopFn, RootFnOutput
from branchax.mcts.subtree import Subtree


class Model(Protocol):
    """What the search needs from a model. Its arrays have a leading axis of lanes."""

    @property
    def root(self) -> RootFnOutput:
        """With its embedding in the form that is stored."""

    @property
    def widths(self) -> tuple[int, ...]:
        """The number of edges out of each kind of node."""

    def expand(self, key: Array, leaf: Leaf, embedding: Any) -> Expansion:
        """Evaluates each lane's leaf, given its parent's stored embedding."""

    def traced(self, key: Array) -> tuple["Model", list[TracedBatch]]:
        """Returns the model, and its step `(key, action, embedding)` from each kind of node."""

    def show(self, tree: Forest) -> Any:
        """Returns one lane's embeddings in the form that `Tree.embeddings` has."""


class Request(NamedTuple):
    model: Model
    invalid_actions: Array | None
    num_simulations: int
    max_depth: Array | int | None  # None if no simulation can reach it.
    loop_fn: LoopFn
    max_nodes: int | None
    subtree: Subtree | None
    stratify_outcomes: bool

    @classmethod
    def checked(
        cls,
        model: Model,
        invalid_actions: Array | None,
        num_simulations: int,
        max_depth: Array | int | None,
        loop_fn: LoopFn,
        max_nodes: int | None = None,
        subtree: Subtree | None = None,
        stratify_outcomes: bool = False,
    ) -> "Request":
        num_simulations = checks.check_count("num_simulations", num_simulations)
        if max_nodes is None and subtree is not None:
            max_nodes = subtree.visits.shape[1]
        if max_nodes is not None:
            max_nodes = checks.check_count("max_nodes", max_nodes)
            if max_nodes <= num_simulations:
                raise ValueError(
                    f"max_nodes is {max_nodes}, but the root and {num_simulations} "
                    f"simulations need {num_simulations + 1}, and kept nodes come on top."
                )
        if isinstance(max_depth, jax.core.Tracer):
            checks.check_shape("max_depth", max_depth, [])
        elif max_depth is not None:
            deepest = (max_nodes or num_simulations + 1) - 1
            max_depth = max_depth if checks.check_count("max_depth", max_depth) < deepest else None
        return cls(
            model,
            invalid_actions,
            num_simulations,
            max_depth,
            loop_fn,
            max_nodes,
            subtree,
            stratify_outcomes,
        )

    @property
    def num_lanes(self) -> int:
        return len(self.model.root.value)

    @property
    def num_nodes(self) -> int:
        return self.max_nodes or self.num_simulations + 1

    @property
    def num_kept(self) -> int:
        """The room for nodes that are there before the first simulation, the root included."""
        return self.num_nodes - self.num_simulations
