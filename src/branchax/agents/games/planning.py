"""Stochastic MuZero's search on a game's true rules, given a way to rate afterstates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from branchax import mcts
from branchax.agents.games.environment import Game, States

_IMPOSSIBLE = -1e9  # Finite, so that a softmax is defined where no action is legal.


class Planner(NamedTuple):
    game: Game
    rate: Callable[[States], Float[Array, "B"]]  # What an afterstate is worth.
    # How the prior follows Q: an action 1% below the best has a logit of -sharpness / 100.
    sharpness: float = 0
    counts_rewards: bool = True

    def qvalues(self, states: States) -> tuple[Float[Array, "B A"], Bool[Array, "B A"]]:
        """Looks one action ahead. Also returns which actions are legal."""
        afterstates, rewards = self.game.act_every_way(states)
        ratings = jax.vmap(self.rate)(afterstates)
        return self.counts_rewards * rewards + ratings, self.game.legal_actions(states)

    def search(self, key: Array, states: States, num_simulations: int, **options: Any) -> Any:
        """Root noise or a temperature would erase most of the gain, so there is neither."""
        here = self._arrive(states)
        root = mcts.RootFnOutput(
            prior_logits=here.action_logits, value=here.value, embedding=states
        )
        return mcts.stochastic_muzero_policy(
            None,
            key,
            root,
            self._act,
            self._resolve,
            num_simulations,
            invalid_actions=~self.game.legal_actions(states),
            dirichlet_fraction=0,
            temperature=0,
            stratify_outcomes=True,
            independent_lanes=True,  # A game's rules are.
            **options,
        )

    def _act(self, params: None, key: Array, actions: Array, states: States) -> tuple[Any, States]:
        afterstates, rewards = self.game.act(states, actions)
        output = mcts.DecisionRecurrentFnOutput(
            chance_logits=self.game.outcome_logits(afterstates),
            afterstate_value=self.rate(afterstates),
            reward=rewards if self.counts_rewards else None,
        )
        return output, afterstates

    def _resolve(self, params: None, key: Array, outcomes: Array, afterstates: States) -> Any:
        states = self.game.resolve(afterstates, outcomes)
        return self._arrive(states), states

    def _arrive(self, states: States) -> mcts.ChanceRecurrentFnOutput:
        """A state is worth its best action. Nothing follows a dead one, so its discount is 0."""
        q, legal = self.qvalues(states)
        is_alive = legal.any(axis=1)
        value = jnp.where(is_alive, jnp.where(legal, q, -jnp.inf).max(axis=1), 0)
        scale = self.sharpness / jnp.maximum(jnp.abs(value), 1e-6)
        return mcts.ChanceRecurrentFnOutput(
            action_logits=jnp.where(legal, (q - value[:, None]) * scale[:, None], _IMPOSSIBLE),
            value=value,
            reward=jnp.zeros_like(value),
            discount=is_alive.astype(value.dtype),
        )
