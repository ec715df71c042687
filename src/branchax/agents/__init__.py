"""Games, and agents that play them with `branchax.mcts`."""

from branchax.agents import game_2048
from branchax.agents.game_2048 import GAME_2048
from branchax.agents.match import Games, play, scores
from branchax.agents.player_2048 import play_2048

__all__ = ["GAME_2048", "Games", "game_2048", "play", "play_2048", "scores"]
