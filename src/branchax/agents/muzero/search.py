"""Searches in the learned model."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from branchax import mcts
from branchax.agents.muzero.bins import Bins


class Latent(NamedTuple):
    """The network as the search calls it: on batches."""

    network: Any  # A `learn.MultiHead`, from `network.build`.
    bins: Bins
    discount: float

    def root(self, observations: Array) -> mcts.RootFnOutput:
        states = jax.vmap(self.network.trunk.represent)(observations)
        logits, value = self._predict("policy", states), self._mean("value", states)
        return mcts.RootFnOutput(prior_logits=logits, value=value, embedding=states)

    def act(self, params: None, key: Array, actions: Array, states: Array) -> tuple[Any, Array]:
        trunk = self.network.trunk
        afterstates = jax.vmap(trunk.act)(states, jax.nn.one_hot(actions, trunk.num_actions))
        output = mcts.DecisionRecurrentFnOutput(
            chance_logits=self._predict("chance", afterstates),
            afterstate_value=self._mean("afterstate_value", afterstates),
        )
        return output, afterstates

    def resolve(self, params: None, key: Array, codes: Array, afterstates: Array) -> Any:
        trunk = self.network.trunk
        states = jax.vmap(trunk.resolve)(afterstates, jax.nn.one_hot(codes, trunk.num_outcomes))
        output = mcts.ChanceRecurrentFnOutput(
            action_logits=self._predict("policy", states),
            value=self._mean("value", states),
            reward=self._mean("reward", states),
            discount=jnp.full(len(codes), self.discount),
        )
        return output, states

    def _predict(self, head: str, latents: Array) -> Array:
        return jax.vmap(self.network.heads[head].layer)(latents)

    def _mean(self, head: str, latents: Array) -> Array:
        return self.bins.mean(self._predict(head, latents))


def policy_for(rule: str, explores: bool) -> tuple[Any, dict[str, Any]]:
    """Returns a search policy, and its options."""
    if rule == "gumbel":
        return mcts.stochastic_gumbel_muzero_policy, {"gumbel_scale": float(explores)}
    noise = {"dirichlet_fraction": 0.1 * explores, "dirichlet_alpha": 0.25}
    puct = functools.partial(mcts.stochastic_muzero_policy, stratify_outcomes=True)
    return puct, {"temperature": float(explores), **noise}


def searched_value(output: mcts.PolicyOutput) -> Array:
    """The improved policy's value. The root's own would count Gumbel's visits to bad actions."""
    summary = output.search_tree.summary()
    weights = jnp.where(summary.visit_counts > 0, output.action_weights + 1e-9, 0)
    return (weights * summary.qvalues).sum(axis=1) / weights.sum(axis=1)
