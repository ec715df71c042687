"""Stochastic MuZero (Antonoglou et al., 2022): planning with a learned model of chance."""

from branchax.agents.muzero.agent import MuZero
from branchax.agents.muzero.settings import MuZeroSettings

__all__ = ["MuZero", "MuZeroSettings"]
