"""Games, and agents that learn to play them by planning."""

from branchax.agents import game_2048, networks, pig
from branchax.agents.agent import AGENTS, Agent
from branchax.agents.alphazero import AlphaZero
from branchax.agents.checkpoints import load
from branchax.agents.game_2048 import GAME_2048
from branchax.agents.games.baselines import random_player, uct_player
from branchax.agents.games.catalog import environment
from branchax.agents.games.environment import Environment, Game, Step
from branchax.agents.games.match import Games, play, scores
from branchax.agents.games.player_2048 import play_2048
from branchax.agents.games.versus import MatchResult, match, play_match
from branchax.agents.muzero import MuZero
from branchax.agents.n_tuple import NTuple
from branchax.agents.networks import NETWORKS
from branchax.agents.pig import PIG
from branchax.agents.training import train

__all__ = [
    "AGENTS",
    "GAME_2048",
    "NETWORKS",
    "PIG",
    "Agent",
    "AlphaZero",
    "Environment",
    "Game",
    "Games",
    "MatchResult",
    "MuZero",
    "NTuple",
    "Step",
    "environment",
    "game_2048",
    "load",
    "match",
    "networks",
    "pig",
    "play",
    "play_2048",
    "play_match",
    "random_player",
    "scores",
    "train",
    "uct_player",
]
