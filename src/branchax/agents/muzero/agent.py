"""A round of MuZero: every device plays its own lanes, and all learn one network from them."""

import functools
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.tree_util import Partial

import branchax as bx
from branchax import learn, mcts
from branchax.agents.agent import Agent, Episodes, Metrics, explored
from branchax.agents.devices import AXIS, SHARED, SPLIT, even_mesh, shard_key
from branchax.agents.games.environment import Environment, States
from branchax.agents.games.match import Player
from branchax.agents.games.true_model import searched_value
from branchax.agents.muzero import network, replay
from branchax.agents.muzero.bins import Bins
from branchax.agents.muzero.replay import Moves
from branchax.agents.muzero.search import Latent, cautious_action, policy_for
from branchax.agents.muzero.settings import MuZeroSettings
from branchax.agents.networks import observation_shape, suitable_torso


class Params(NamedTuple):
    """All that playing needs."""

    weights: network.Weights
    bins: Bins
    value_error: Array  # The mean distance between the last round's values and its returns.


class State(NamedTuple):
    learner: learn.State
    key: Array
    num_rounds: Array
    episodes: Episodes
    replay: Moves
    bins: Bins
    value_error: Array
    average: network.Weights  # Of the recent weights. The player uses it, and self-play the latest.

    @property
    def params(self) -> Params:
        return Params(self.learner.weights, self.bins, self.value_error)


class MuZero(Agent):
    """Stochastic MuZero: it learns a model of the game and of its chance, and searches in that.

    Args:
        env: A game of one player.
        **settings: The flags that `branchax train --help` lists, such as `simulations=16`.

    Raises:
        TypeError: If the game has two players.

    Example:
        >>> from branchax import agents
        >>> agents.MuZero(agents.PIG, lanes=64).moves_per_round
        4096
    """

    name = "muzero"
    settings_type = MuZeroSettings
    specs = State._make([SHARED, SHARED, SHARED, SPLIT, SPLIT, SHARED, SHARED, SHARED])

    def __init__(self, env: Environment, **settings: object) -> None:
        super().__init__(env, **settings)
        if self.settings.network == "auto":  # A checkpoint must not depend on today's rule.
            self.settings.network = suitable_torso(observation_shape(env))
        self.mesh = even_mesh(math.gcd(self.settings.lanes, self.settings.batch))
        # Only the network's structure is needed here, and drawing its weights takes seconds.
        shapes = eqx.filter_eval_shape(self._new_network, jax.random.key(0))
        self._update = self._new_update(jax.tree.map(_blank, shapes))

    @property
    def moves_per_round(self) -> int:
        return self.settings.lanes * self.settings.moves

    def _first_bins(self) -> Bins:
        """Returns the bins of values and rewards before any return has widened them."""
        return Bins.between(self.settings.min_value, self.settings.max_value, self.settings.bins)

    def init(self, key: Array) -> State:
        key, network_key, learner_key, start_key = jax.random.split(key, 4)
        learner = self._new_update(self._new_network(network_key)).init(learner_key)
        episodes = Episodes.start(self.env, start_key, self.settings.lanes)
        params = Params(learner.weights, self._first_bins(), jnp.zeros(()))
        _, moves, _ = jax.eval_shape(self.self_play, params, key, episodes)
        size = self.settings.lanes, self.settings.replay * self.settings.moves
        ring = jax.tree.map(lambda x: jnp.zeros(size + x.shape[2:], x.dtype), moves)
        count = jnp.zeros((), jnp.int32)
        average = jax.tree.map(jnp.copy, learner.weights)
        return State(learner, key, count, episodes, ring, params.bins, params.value_error, average)

    def player(self, state: State, num_simulations: int) -> Player:
        def choose(params: Params, key: Array, states: States, subtree: None) -> tuple[Array, None]:
            output = self.search(params, key, states, num_simulations, explores=False)
            return cautious_action(output, params.value_error), None

        return Partial(choose, state.params._replace(weights=state.average))

    def search(
        self, params: Params, key: Array, states: States, budget: int, explores: bool
    ) -> mcts.PolicyOutput:
        """Searches the learned model, from a batch of states.

        Args:
            params: The `params` of a state from `train` or `load`.
            key: One PRNG key for all lanes.
            states: The game's, a pytree of `[B, ...]` arrays.
            budget: The number of simulations for each lane.
            explores: Whether to add noise, as self-play does.

        Returns:
            A `PolicyOutput`, with an `action` of `[B]` and `action_weights` of `[B, A]`.
        """
        policy, options = policy_for(self.settings.search, budget, params.value_error, explores)
        model = self.model(params)
        invalid = ~self.env.legal_actions(states)
        root = model.root(self.env.observe(states))
        return policy(None, key, root, model.act, model.resolve, budget, invalid, **options)

    def model(self, params: Params) -> Latent:
        """Gives the learned model, as a search calls it.

        Args:
            params: The `params` of a state from `train` or `load`.

        Returns:
            A model whose `root` takes observations of `[B, ...]`, and whose `act` and `resolve` are
            the decision and chance functions of `mcts.stochastic_muzero_policy`.
        """
        model = network.for_search(self._update.model(params.weights))
        return Latent(model, params.bins, self.settings.discount)

    def self_play(
        self, params: Params, key: Array, episodes: Episodes
    ) -> tuple[Episodes, Moves, Metrics]:
        """Plays a round's moves.

        Args:
            params: The `params` of the agent's state.
            key: One PRNG key for all lanes.
            episodes: Those to go on with, in `B` lanes.

        Returns:
            The episodes after `T` moves, those moves with leaves of `[B, T, ...]`, and the totals
            of the episodes that ended.

        Raises:
            ValueError: If the setting `outcomes` is "true", and the game's `step` gives none.
        """
        keys = jax.random.split(key, self.settings.moves)
        episodes, played = lax.scan(functools.partial(self._move, params), episodes, keys)
        moves, ended = played
        last = self._value(params, episodes.states)
        moves = moves._replace(returns=self._returns(moves, last))
        return (
            episodes,
            jax.tree.map(lambda x: x.swapaxes(0, 1), moves),
            jax.tree.map(jnp.sum, ended),
        )

    def _move(
        self, params: Params, episodes: Episodes, key: Array
    ) -> tuple[Episodes, tuple[Moves, Metrics]]:
        search_key, action_key, step_key, start_key = jax.random.split(key, 4)
        output = self.search(params, search_key, episodes.states, self.settings.simulations, True)
        legal = self.env.legal_actions(episodes.states)
        actions = explored(action_key, output.action, legal, self.settings.exploration)
        states, rewards, outcomes = self.env.step(step_key, episodes.states, actions)
        if self.settings.outcomes == "true" and outcomes is None:
            raise ValueError(f"{type(self.env).__name__}.step gives no true outcomes to use.")
        value = searched_value(output)
        is_last = self.env.is_over(states)
        is_truncated = is_last & self.env.is_truncated(states)
        beyond = lax.cond(  # The value of what a time limit has cut off.
            is_truncated.any(),
            lambda: jnp.where(is_truncated, self._value(params, states), 0),
            lambda: jnp.zeros_like(value),
        )
        move = Moves(
            states=episodes.states,
            actions=actions,
            outcomes=outcomes if self.settings.outcomes == "true" else None,
            rewards=rewards.astype(value.dtype),
            next_states=states,
            is_last=is_last,
            is_truncated=is_truncated,
            weights=output.action_weights,
            values=value,
            is_random=actions != output.action,
            returns=rewards + self.settings.discount * beyond,  # `_returns` adds the later moves.
        )
        moved = Episodes(states, episodes.scores + rewards)
        episodes, ended = moved.restarted(self.env, start_key, is_last)
        return episodes, (move, ended)

    def _value(self, params: Params, states: States) -> Array:
        return self.model(params).root(self.env.observe(states)).value

    def _returns(self, moves: Moves, last_value: Array) -> Array:
        """λ-returns on the search's values. A random move cuts the trace."""
        discounts = self.settings.discount * ~moves.is_last
        next_values = jnp.append(moves.values[1:], last_value[None], axis=0)
        trace = self.settings.trace * jnp.roll(~moves.is_random, -1, axis=0).at[-1].set(False)
        own = moves.returns + discounts * (1 - trace) * next_values
        return bx.linear_recurrence(discounts * trace, own, reverse=True)

    def round_of_a_shard(self, state: State) -> tuple[State, Metrics]:
        settings = self.settings
        key, own_key = jax.random.split(state.key)
        play_key, draw_key = jax.random.split(shard_key(own_key))
        episodes, moves, ended = self.self_play(state.params, play_key, state.episodes)
        ring = replay.store(state.replay, moves, state.num_rounds)
        num_rounds = state.num_rounds + 1
        seen = jnp.stack([moves.returns, moves.rewards])
        low, high = lax.pmin(seen.min(), AXIS), lax.pmax(seen.max(), AXIS)
        (weights, average), bins = _covering(
            [state.learner.weights, state.average], state.bins, low, high
        )
        value_error = lax.pmean(abs(moves.returns - moves.values).mean(), AXIS)
        moments = replay.Moments.of(self.env, moves, AXIS)

        def step(
            learner: learn.State, batch: tuple[Array, Array]
        ) -> tuple[learn.State, learn.Report]:
            trajectories, targets = replay.training_batch(
                self.env, ring, batch[0], settings.unroll, moments, bins
            )
            return self._update(
                learner, trajectories, targets, row_weights=batch[1], axis_name=AXIS
            )

        shape = settings.steps, settings.batch // self.mesh.size
        num_moves = num_rounds * settings.moves
        batches = replay.draw(draw_key, ring, num_moves, settings.unroll, settings.priority, shape)
        learner, reports = lax.scan(step, state.learner._replace(weights=weights), batches)
        losses = {f"{head}_loss": loss.mean() for head, loss in reports.losses.items()}
        metrics = lax.psum(ended, AXIS) | losses | {"lowest_return": low, "highest_return": high}
        average = _averaged(average, learner.weights, num_rounds)
        return State(learner, key, num_rounds, episodes, ring, bins, value_error, average), metrics

    def _new_network(self, key: Array) -> learn.MultiHead:
        return network.build(self.env, self.settings, self._first_bins(), key)

    def _new_update(self, model: learn.MultiHead) -> learn.Update:
        def learning_rate(step: Array) -> Array:
            return self.settings.learning_rate * lax.rsqrt(1 + step / self.settings.decay_steps)

        # Muon learns the dynamics in far fewer steps than Adam, but is too slow to move the heads.
        muon = optax.contrib.muon(
            learning_rate, ns_steps=4, beta=0.9, weight_decay=0.05, consistent_rms=0.2
        )
        heads = [name for name, head in model.heads.items() if isinstance(head, network.Head)]
        return learn.Update(
            model,
            optax.chain(optax.clip_by_global_norm(5), muon),
            network.losses(),
            head_optimizers=dict.fromkeys(heads, optax.adam(learning_rate, b2=0.99)),
        )


def _blank(leaf: object) -> object:
    return jnp.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf


def _averaged(average: network.Weights, weights: network.Weights, count: Array) -> network.Weights:
    """Adds the weights of round `count` to an average over about the last twentieth of the run."""

    def mixed(old: Array, new: Array) -> Array:
        share = 20 / (count + 20)
        return ((1 - share) * old + share * new).astype(old.dtype)

    return jax.tree.map(
        lambda x, y: mixed(x, y) if eqx.is_inexact_array(y) else y, average, weights
    )


def _covering(
    copies: list[network.Weights], bins: Bins, low: Array, high: Array
) -> tuple[list[network.Weights], Bins]:
    """Widens the bins if a return would otherwise be clipped, and adapts the weights to them."""

    def widened() -> tuple[list[network.Weights], Bins]:
        wider = bins.widened(low, high)
        return [network.on_wider_bins(weights, bins, wider) for weights in copies], wider

    return lax.cond(bins.covers(low, high), lambda: (copies, bins), widened)
