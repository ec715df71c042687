"""Batched Monte Carlo tree search with mctx's interface: `from branchax import mcts as mctx`."""

from branchax.mcts._models.sampled import SampledActions
from branchax.mcts._models.stochastic import LaneDependenceWarning
from branchax.mcts._planners import SlowSelectionWarning
from branchax.mcts._rules.node import Node, NodeQTransform, NodeRule
from branchax.mcts._rules.qtransforms import (
    qtransform_by_min_max,
    qtransform_by_parent_and_siblings,
    qtransform_completed_by_mix_value,
)
from branchax.mcts._rules.selection import (
    gumbel_muzero_interior_action_selection,
    gumbel_muzero_root_action_selection,
    muzero_action_selection,
)
from branchax.mcts.deadline import search_for
from branchax.mcts.display import principal_variation, to_dot
from branchax.mcts.policies import (
    gumbel_muzero_policy,
    muzero_policy,
    search,
    stochastic_gumbel_muzero_policy,
    stochastic_muzero_policy,
)
from branchax.mcts.records import (
    ChanceRecurrentFn,
    ChanceRecurrentFnOutput,
    DecisionRecurrentFn,
    DecisionRecurrentFnOutput,
    GumbelMuZeroExtraData,
    LoopFn,
    RecurrentFn,
    RecurrentFnOutput,
    RecurrentState,
    RootFnOutput,
    StochasticRecurrentState,
)
from branchax.mcts.subtree import Subtree
from branchax.mcts.tree import (
    ChanceEdges,
    InteriorActionSelectionFn,
    PolicyOutput,
    QTransform,
    RootActionSelectionFn,
    SearchSummary,
    Tree,
)

__all__ = [
    "ChanceEdges",
    "ChanceRecurrentFn",
    "ChanceRecurrentFnOutput",
    "DecisionRecurrentFn",
    "DecisionRecurrentFnOutput",
    "GumbelMuZeroExtraData",
    "InteriorActionSelectionFn",
    "LaneDependenceWarning",
    "LoopFn",
    "Node",
    "NodeQTransform",
    "NodeRule",
    "PolicyOutput",
    "QTransform",
    "RecurrentFn",
    "RecurrentFnOutput",
    "RecurrentState",
    "RootActionSelectionFn",
    "RootFnOutput",
    "SampledActions",
    "SearchSummary",
    "SlowSelectionWarning",
    "StochasticRecurrentState",
    "Subtree",
    "Tree",
    "gumbel_muzero_interior_action_selection",
    "gumbel_muzero_policy",
    "gumbel_muzero_root_action_selection",
    "muzero_action_selection",
    "muzero_policy",
    "principal_variation",
    "qtransform_by_min_max",
    "qtransform_by_parent_and_siblings",
    "qtransform_completed_by_mix_value",
    "search",
    "search_for",
    "stochastic_gumbel_muzero_policy",
    "stochastic_muzero_policy",
    "to_dot",
]
