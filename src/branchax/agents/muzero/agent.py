"""A round of MuZero: every device plays its own lanes, and all learn one network from them."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.tree_util import Partial

import branchax as bx
from branchax import learn
from branchax.agents.agent import Agent, Episodes, Metrics, explored
from branchax.agents.devices import AXIS, SHARED, SPLIT, even_mesh, shard_key
from branchax.agents.games.environment import Environment, States
from branchax.agents.games.match import Player
from branchax.agents.muzero import network, replay
from branchax.agents.muzero.bins import Bins
from branchax.agents.muzero.replay import Moves
from branchax.agents.muzero.search import Latent, policy_for, searched_value
from branchax.agents.muzero.settings import MuZeroSettings


class Params(NamedTuple):
    """All that playing needs."""

    weights: Any
    bins: Bins


class State(NamedTuple):
    learner: Any  # A `learn.State`.
    key: Any
    num_rounds: Any
    episodes: Any
    replay: Any
    bins: Any

    @property
    def params(self) -> Params:
        return Params(self.learner.weights, self.bins)


class MuZero(Agent):
    """Stochastic MuZero. Its settings are the flags that `branchax train --help` lists."""

    name, settings_type = "muzero", MuZeroSettings
    specs = State(SHARED, SHARED, SHARED, SPLIT, SPLIT, SHARED)

    def __init__(self, env: Environment, **settings: Any) -> None:
        super().__init__(env, **settings)
        self.mesh = even_mesh(math.gcd(self.settings.lanes, self.settings.batch))
        self._update = self._new_update(jax.random.key(0))

    @property
    def moves_per_round(self) -> int:
        return self.settings.lanes * self.settings.moves

    def first_bins(self) -> Bins:
        return Bins.between(self.settings.min_value, self.settings.max_value, self.settings.bins)

    def init(self, key: Array) -> State:
        key, network_key, learner_key, start_key = jax.random.split(key, 4)
        learner = self._new_update(network_key).init(learner_key)
        episodes = Episodes.start(self.env, start_key, self.settings.lanes)
        params = Params(learner.weights, self.first_bins())
        _, moves, _ = jax.eval_shape(self.self_play, params, key, episodes)
        size = self.settings.lanes, self.settings.replay * self.settings.moves
        ring = jax.tree.map(lambda x: jnp.zeros(size + x.shape[2:], x.dtype), moves)
        return State(learner, key, jnp.zeros((), jnp.int32), episodes, ring, params.bins)

    def player(self, state: State, num_simulations: int) -> Player:
        def choose(params: Params, key: Array, states: States, subtree: None) -> tuple[Array, None]:
            return self.search(params, key, states, num_simulations, explores=False).action, None

        return Partial(choose, state.params)

    def search(
        self, params: Params, key: Array, states: States, budget: int, explores: bool
    ) -> Any:
        # Without simulations, Gumbel follows the prior, and PUCT knows nothing.
        policy, options = policy_for(self.settings.search if budget else "gumbel", explores)
        model, invalid = self.model(params), ~self.env.legal_actions(states)
        root = model.root(self.env.observe(states))
        return policy(None, key, root, model.act, model.resolve, budget, invalid, **options)

    def model(self, params: Params) -> Latent:
        return Latent(self._update.model(params.weights), params.bins, self.settings.discount)

    def self_play(
        self, params: Params, key: Array, episodes: Episodes
    ) -> tuple[Episodes, Moves, Any]:
        """Plays a round's moves. Also returns the totals of the episodes that ended."""
        keys = jax.random.split(key, self.settings.moves)
        episodes, (moves, ended) = lax.scan(functools.partial(self._move, params), episodes, keys)
        last = self.model(params).root(self.env.observe(episodes.states)).value
        moves = moves._replace(returns=self._returns(moves, last))
        return (
            episodes,
            jax.tree.map(lambda x: x.swapaxes(0, 1), moves),
            jax.tree.map(jnp.sum, ended),
        )

    def _move(self, params: Params, episodes: Episodes, key: Array) -> tuple[Episodes, Any]:
        search_key, action_key, step_key, start_key = jax.random.split(key, 4)
        output = self.search(params, search_key, episodes.states, self.settings.simulations, True)
        legal = self.env.legal_actions(episodes.states)
        actions = explored(action_key, output.action, legal, self.settings.exploration)
        states, rewards, outcomes = self.env.step(step_key, episodes.states, actions)
        if self.settings.outcomes == "true" and outcomes is None:
            raise ValueError(f"{type(self.env).__name__}.step gives no true outcomes to use.")
        is_last, value = self.env.is_over(states), searched_value(output)
        move = Moves(
            states=episodes.states,
            actions=actions,
            outcomes=outcomes if self.settings.outcomes == "true" else None,
            rewards=rewards.astype(value.dtype),
            is_last=is_last,
            weights=output.action_weights,
            values=value,
            is_random=actions != output.action,
            returns=value,  # Until the later moves are known.
        )
        moved = Episodes(states, episodes.scores + rewards)
        episodes, ended = moved.restarted(self.env, start_key, is_last)
        return episodes, (move, ended)

    def _returns(self, moves: Moves, last_value: Array) -> Array:
        """λ-returns on the search's values. A random move cuts the trace."""
        discounts = self.settings.discount * ~moves.is_last
        next_values = jnp.append(moves.values[1:], last_value[None], axis=0)
        trace = self.settings.trace * jnp.roll(~moves.is_random, -1, axis=0).at[-1].set(False)
        own = moves.rewards + discounts * (1 - trace) * next_values
        return bx.linear_recurrence(discounts * trace, own, reverse=True)

    def round_of_a_shard(self, state: State) -> tuple[State, Metrics]:
        settings, (key, own_key) = self.settings, jax.random.split(state.key)
        play_key, draw_key = jax.random.split(shard_key(own_key))
        episodes, moves, ended = self.self_play(state.params, play_key, state.episodes)
        ring, num_rounds = replay.store(state.replay, moves, state.num_rounds), state.num_rounds + 1
        seen = jnp.stack([moves.returns, moves.rewards])
        low, high = lax.pmin(seen.min(), AXIS), lax.pmax(seen.max(), AXIS)
        weights, bins = _covering(state.params, low, high)

        def step(learner: learn.State, batch: tuple[Array, Array]) -> tuple[learn.State, Any]:
            trajectories, targets = replay.lessons(self.env, ring, batch[0], settings.unroll)
            targets |= {head: bins.places(targets[head]) for head in network.BINNED_HEADS}
            return self._update(
                learner, trajectories, targets, row_weights=batch[1], axis_name=AXIS
            )

        shape = settings.steps, settings.batch // self.mesh.size
        num_moves = num_rounds * settings.moves
        batches = replay.draw(draw_key, ring, num_moves, settings.unroll, settings.priority, shape)
        learner, reports = lax.scan(step, state.learner._replace(weights=weights), batches)
        losses = {f"{head}_loss": loss.mean() for head, loss in reports.losses.items()}
        metrics = lax.psum(ended, AXIS) | losses | {"lowest_return": low, "highest_return": high}
        return State(learner, key, num_rounds, episodes, ring, bins), metrics

    def _new_update(self, key: Array) -> learn.Update:
        def learning_rate(step: Array) -> Array:
            return self.settings.learning_rate * lax.rsqrt(1 + step / self.settings.decay_steps)

        optimizer = optax.chain(optax.clip_by_global_norm(5), optax.adamw(learning_rate))
        model = network.build(self.env, self.settings, self.first_bins(), key)
        return learn.Update(model, optimizer, network.losses())


def _covering(params: Params, low: Array, high: Array) -> Params:
    """Widens the bins if need be, so that no return is ever clipped."""

    def widened() -> Params:
        wider = params.bins.widened(low, high)
        return Params(network.on_wider_bins(params.weights, params.bins, wider), wider)

    return lax.cond(params.bins.covers(low, high), lambda: params, widened)
