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


class State(NamedTuple):
    learner: Any  # A `learn.State`.
    key: Any
    num_rounds: Any
    episodes: Any
    replay: Any


class MuZero(Agent):
    """Stochastic MuZero. Its settings are the flags that `branchax train --help` lists."""

    name, settings_type = "muzero", MuZeroSettings
    specs = State(SHARED, SHARED, SHARED, SPLIT, SPLIT)

    def __init__(self, env: Environment, **settings: Any) -> None:
        super().__init__(env, **settings)
        self.mesh = even_mesh(math.gcd(self.settings.lanes, self.settings.batch))
        self._bins = Bins(self.settings.bins, self.settings.min_value, self.settings.max_value)
        self._update = self._new_update(jax.random.key(0))

    @property
    def moves_per_round(self) -> int:
        return self.settings.lanes * self.settings.moves

    def init(self, key: Array) -> State:
        key, network_key, learner_key, start_key = jax.random.split(key, 4)
        learner = self._new_update(network_key).init(learner_key)
        episodes = Episodes.start(self.env, start_key, self.settings.lanes)
        _, moves, _ = jax.eval_shape(self.self_play, learner.weights, key, episodes)
        size = self.settings.lanes, self.settings.replay * self.settings.moves
        ring = jax.tree.map(lambda x: jnp.zeros(size + x.shape[2:], x.dtype), moves)
        return State(learner, key, jnp.zeros((), jnp.int32), episodes, ring)

    def player(self, state: State, num_simulations: int) -> Player:
        def choose(weights: Any, key: Array, states: States, subtree: None) -> tuple[Array, None]:
            return self.search(weights, key, states, num_simulations, explores=False).action, None

        return Partial(choose, state.learner.weights)

    def search(self, weights: Any, key: Array, states: States, budget: int, explores: bool) -> Any:
        # Without simulations, Gumbel follows the prior, and PUCT knows nothing.
        policy, options = policy_for(self.settings.search if budget else "gumbel", explores)
        model, invalid = self.model(weights), ~self.env.legal_actions(states)
        root = model.root(self.env.observe(states))
        return policy(None, key, root, model.act, model.resolve, budget, invalid, **options)

    def model(self, weights: Any) -> Latent:
        return Latent(self._update.model(weights), self._bins, self.settings.discount)

    def self_play(
        self, weights: Any, key: Array, episodes: Episodes
    ) -> tuple[Episodes, Moves, Any]:
        """Plays a round's moves. Also returns the totals of the episodes that ended."""
        keys = jax.random.split(key, self.settings.moves)
        episodes, (moves, ended) = lax.scan(functools.partial(self._move, weights), episodes, keys)
        last = self.model(weights).root(self.env.observe(episodes.states)).value
        moves = moves._replace(returns=self._returns(moves, last))
        return (
            episodes,
            jax.tree.map(lambda x: x.swapaxes(0, 1), moves),
            jax.tree.map(jnp.sum, ended),
        )

    def _move(self, weights: Any, episodes: Episodes, key: Array) -> tuple[Episodes, Any]:
        search_key, action_key, step_key, start_key = jax.random.split(key, 4)
        output = self.search(weights, search_key, episodes.states, self.settings.simulations, True)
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
        episodes, moves, ended = self.self_play(state.learner.weights, play_key, state.episodes)
        ring, num_rounds = replay.store(state.replay, moves, state.num_rounds), state.num_rounds + 1

        def step(learner: learn.State, batch: tuple[Array, Array]) -> tuple[learn.State, Any]:
            trajectories, targets = replay.lessons(self.env, ring, batch[0], settings.unroll)
            return self._update(
                learner, trajectories, targets, row_weights=batch[1], axis_name=AXIS
            )

        shape = settings.steps, settings.batch // self.mesh.size
        num_moves = num_rounds * settings.moves
        batches = replay.draw(draw_key, ring, num_moves, settings.unroll, settings.priority, shape)
        learner, reports = lax.scan(step, state.learner, batches)
        losses = {f"{head}_loss": loss.mean() for head, loss in reports.losses.items()}
        seen = jnp.stack([moves.returns, moves.rewards])
        extremes = {
            "lowest_return": lax.pmin(seen.min(), AXIS),
            "highest_return": lax.pmax(seen.max(), AXIS),
        }
        metrics = lax.psum(ended, AXIS) | losses | extremes
        return State(learner, key, num_rounds, episodes, ring), metrics

    def check_round(self, metrics: dict[str, float]) -> None:
        """Returns are clipped only to a bound that someone has chosen."""
        for name, metric in ("min_value", "lowest_return"), ("max_value", "highest_return"):
            bound = getattr(self.settings, name)
            if bound == getattr(MuZeroSettings, name) and metrics[metric] / bound > 1:
                raise ValueError(
                    f"A return of {metrics[metric]:g} is beyond {name}, which is {bound:g} by "
                    f"default. Resume, or start again, with min_value and max_value set to the "
                    f"range of the game's returns."
                )

    def _new_update(self, key: Array) -> learn.Update:
        def learning_rate(step: Array) -> Array:
            return self.settings.learning_rate * lax.rsqrt(1 + step / self.settings.decay_steps)

        optimizer = optax.chain(optax.clip_by_global_norm(5), optax.adamw(learning_rate))
        model = network.build(self.env, self.settings, self._bins, key)
        return learn.Update(model, optimizer, network.losses(self._bins))
