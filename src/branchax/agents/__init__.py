"""Games, and agents that play them with `branchax.mcts`."""

from branchax.agents import game_2048
from branchax.agents.player_2048 import Games, play_2048

__all__ = ["Games", "game_2048", "play_2048"]
