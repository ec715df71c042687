"""The n-tuple agent: tables of afterstate values, learned by temporal differences."""

from branchax.agents.n_tuple.agent import NTuple

__all__ = ["NTuple"]
