"""Afterstate TD(λ) on an n-tuple network (Szubert and Jaśkowski, 2014).

An afterstate's value is the sum of the weights that its patterns select.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import Bool, Float, Int

import branchax as bx
from branchax.agents.agent import Agent, Episodes, Metrics, explored
from branchax.agents.devices import AXIS, SHARED, SPLIT, even_mesh, shard_key
from branchax.agents.games.environment import Environment, Game, States, where_lanes
from branchax.agents.games.match import Player
from branchax.agents.games.planning import Planner
from branchax.agents.settings import COUNT, LANES, POSITIVE, SHARE, Settings, setting

_SEGMENT = 32  # Moves between two bouts of learning.
_BUCKETS = 4093  # Patterns are counted modulo this prime.


@dataclass
class NTupleSettings(Settings):
    lanes: int = setting(256, LANES, "games played side by side")
    moves: int = setting(4096, COUNT, "moves of each lane in a round")
    learning_rate: float = setting(0.2, SHARE, "the step size")
    decay_steps: int = setting(100_000, COUNT, "the step size is halved after 3 times this many")
    trace: float = setting(0.5, SHARE, "lambda, of the lambda-returns")
    exploration: float = setting(0.1, SHARE, "the share of random moves")
    sharpness: float = setting(25.0, POSITIVE, "how closely the prior of a search follows Q")


class State(NamedTuple):
    weights: Float[Array, "tables patterns"]
    episodes: Episodes
    key: Array
    num_steps: Array


class _Move(NamedTuple):
    patterns: Int[Array, "B views tables"]
    reward: Float[Array, "B"]
    best: Float[Array, "B"]  # The best Q-value before the move, or 0 if the episode was over.
    is_real: Bool[Array, "B"]
    is_greedy: Bool[Array, "B"]


class NTuple(Agent):
    """Afterstate TD on tables. Its settings are the flags that `branchax train --help` lists."""

    name, settings_type = "n-tuple", NTupleSettings
    specs = State._make([SHARED, SPLIT, SHARED, SHARED])
    env: Game

    @classmethod
    def why_not(cls, env: Environment) -> str | None:
        has_patterns = isinstance(env, Game) and hasattr(env, "num_patterns")
        return super().why_not(env) or (None if has_patterns else "it needs a Game with patterns")

    def __init__(self, env: Environment, **settings: Any) -> None:
        super().__init__(env, **settings)
        self.env.check_patterns()
        # With fewer lanes each, more devices would spend their time merging.
        self.mesh = even_mesh(self.settings.lanes, most=max(self.settings.lanes // 32, 1))
        self._num_segments = -(-self.settings.moves // _SEGMENT)

    @property
    def moves_per_round(self) -> int:
        return self._num_segments * _SEGMENT * self.settings.lanes

    def init(self, key: Array) -> State:
        key, start_key = jax.random.split(key)
        episodes = Episodes.start(self.env, start_key, self.settings.lanes)
        afterstates, _ = self.env.act(episodes.states, jnp.zeros(self.settings.lanes, int))
        weights = jnp.zeros((self.env.patterns(afterstates).shape[2], self.env.num_patterns))
        return State(weights, episodes, key, jnp.zeros(()))

    def round_of_a_shard(self, state: State) -> tuple[State, Metrics]:
        """Each shard learns on a copy. A weight then moves by the mean of the copies that moved."""
        key, own_key = jax.random.split(state.key)
        copy = state._replace(key=shard_key(own_key))
        copy, (ended, errors) = lax.scan(self._segment, copy, length=self._num_segments)
        change = copy.weights - state.weights
        change, count = lax.psum((change, (change != 0).astype(change.dtype)), AXIS)
        metrics = lax.psum(jax.tree.map(jnp.sum, ended), AXIS)
        state = copy._replace(weights=state.weights + change / jnp.maximum(count, 1), key=key)
        return state, metrics | {"td_error": lax.pmean(errors.mean(), AXIS)}

    def player(self, state: State, num_simulations: int) -> Player:
        def choose(weights: Array, key: Array, states: States, subtree: None) -> tuple[Array, None]:
            planner = self._planner(weights)
            if num_simulations:
                return planner.search(key, states, num_simulations).action, None
            q, legal = planner.qvalues(states)
            return jnp.where(legal, q, -jnp.inf).argmax(axis=1), None

        return Partial(choose, state.weights)

    def _planner(self, weights: Array) -> Planner:
        def rate(afterstates: States) -> Array:
            return _value(weights, self.env.patterns(afterstates))

        return Planner(self.env, rate, self.settings.sharpness)

    def _segment(self, state: State, _: None) -> tuple[State, Any]:
        """A lane whose episode ends waits for the segment's end, which spares a reset a move."""
        key, play_key, start_key = jax.random.split(state.key, 3)
        move = functools.partial(self._move, state.weights)
        episodes, moves = lax.scan(move, state.episodes, jax.random.split(play_key, _SEGMENT))
        following = move(episodes, key)[1]
        returns = self._returns(
            jax.tree.map(lambda x, y: jnp.append(x[1:], y[None], 0), moves, following)
        )
        rate = self.settings.learning_rate * lax.rsqrt(
            1 + state.num_steps / self.settings.decay_steps
        )
        lessons = moves.patterns, returns, moves.is_real
        weights, errors = lax.scan(
            functools.partial(_learn, rate), state.weights, lessons, reverse=True
        )
        episodes, ended = episodes.restarted(self.env, start_key, ~following.is_real)
        return State(weights, episodes, key, state.num_steps + _SEGMENT), (ended, errors.mean())

    def _move(self, weights: Array, episodes: Episodes, key: Array) -> tuple[Episodes, _Move]:
        q, legal = self._planner(weights).qvalues(episodes.states)
        q, is_real = jnp.where(legal, q, -jnp.inf), legal.any(axis=1)
        greedy, keys = q.argmax(axis=1), jax.random.split(key)
        action = explored(keys[0], greedy, legal, self.settings.exploration)
        afterstates, reward = self.env.act(episodes.states, action)
        states, _ = self.env.draw(keys[1], afterstates)
        moved = where_lanes(is_real, Episodes(states, episodes.scores + reward), episodes)
        best = jnp.where(is_real, q.max(axis=1), 0)
        return moved, _Move(self.env.patterns(afterstates), reward, best, is_real, action == greedy)

    def _returns(self, following: _Move) -> Float[Array, "T B"]:
        """An afterstate's λ-return, from the move that follows it. A random move cuts the trace."""
        trace = (self.settings.trace * (following.is_real & following.is_greedy)).at[-1].set(0)
        own = (1 - trace) * following.best + jnp.where(trace > 0, trace * following.reward, 0)
        return bx.linear_recurrence(trace, own, reverse=True)


def _value(weights: Array, patterns: Array) -> Array:
    return bx.indicator_dot(patterns, weights).sum(axis=-1)


def _learn(rate: Array, weights: Array, lesson: Any) -> tuple[Array, Array]:
    """Lanes that share weights would overshoot together, so they split a whole step at most."""
    patterns, returns, is_real = lesson
    errors = jnp.where(is_real, returns - _value(weights, patterns), 0)
    buckets = patterns % _BUCKETS
    counts = bx.indicator_add(buckets, jnp.zeros((len(weights), _BUCKETS)), is_real[:, None])
    steps = errors * jnp.minimum(rate / patterns[0].size, 1 / _value(counts, buckets))
    return bx.indicator_add(patterns, weights, steps[:, None]), jnp.abs(errors).mean()
