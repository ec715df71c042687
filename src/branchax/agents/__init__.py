"""Games, and agents that learn to play them by planning."""

from branchax.agents import game_2048, pig
from branchax.agents.agent import AGENTS, Agent
from branchax.agents.checkpoints import load
from branchax.agents.game_2048 import GAME_2048
from branchax.agents.games.catalog import environment
from branchax.agents.games.environment import Environment, Game, Step
from branchax.agents.games.match import Games, play, scores
from branchax.agents.games.player_2048 import play_2048
from branchax.agents.muzero import MuZero
from branchax.agents.n_tuple import NTuple
from branchax.agents.pig import PIG
from branchax.agents.training import train

__all__ = [
    "AGENTS",
    "GAME_2048",
    "PIG",
    "Agent",
    "Environment",
    "Game",
    "Games",
    "MuZero",
    "NTuple",
    "Step",
    "environment",
    "game_2048",
    "load",
    "pig",
    "play",
    "play_2048",
    "scores",
    "train",
]
