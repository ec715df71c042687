"""Gumbel AlphaZero (Danihelka et al., 2022): self-play by search on a game's true rules."""

from branchax.agents.alphazero.agent import AlphaZero
from branchax.agents.alphazero.settings import AlphaZeroSettings

__all__ = ["AlphaZero", "AlphaZeroSettings"]
