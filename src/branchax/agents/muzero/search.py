"""Searches in the learned model."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from branchax import mcts
from branchax.agents.muzero.bins import Bins

_CERTAIN = 0.99  # An end that is less likely only scales down the value of what follows it.
_MOST_CONSIDERED = 16
_SMALLEST_RANGE = 0.25  # Of a node's Q-values, as a share of the value error.
_MARGIN = 0.1  # The gain in Q that overrules the prior in play, as a share of the value error.


class Latent(NamedTuple):
    """The network as the search calls it: on batches."""

    network: Any  # The `learn.MultiHead` from `for_search`, whose parts have no static types.
    bins: Bins
    discount: float

    def root(self, observations: Array) -> mcts.RootFnOutput:
        states = jax.vmap(self.network.trunk.represent)(observations)
        logits = self._predict("policy", states)
        value = self._mean("value", states)
        return mcts.RootFnOutput(prior_logits=logits, value=value, embedding=states)

    def act(
        self, params: None, key: Array, actions: Array, states: Array
    ) -> tuple[mcts.DecisionRecurrentFnOutput, Array]:
        afterstates = jax.vmap(self.network.trunk.afterstate)(states, actions)
        reward = self._mean("reward", afterstates)
        output = mcts.DecisionRecurrentFnOutput(
            chance_logits=self._predict("chance", afterstates),
            reward=reward,
            # The head learns the whole return, so an error in the reward does not reach Q.
            afterstate_value=self._mean("afterstate_value", afterstates) - reward,
        )
        return output, afterstates

    def resolve(
        self, params: None, key: Array, codes: Array, afterstates: Array
    ) -> tuple[mcts.ChanceRecurrentFnOutput, Array]:
        trunk = self.network.trunk
        states = jax.vmap(trunk.resolve)(afterstates, jax.nn.one_hot(codes, trunk.num_outcomes))
        ends = jax.nn.sigmoid(self._predict("end", states)[:, 0])
        legal = self._predict("legal", states)
        output = mcts.ChanceRecurrentFnOutput(
            action_logits=self._predict("policy", states) + jax.nn.log_sigmoid(legal),
            value=self._mean("value", states),
            reward=jnp.zeros_like(ends),
            discount=self.discount * (1 - ends),
            # A state that goes on has a legal action, so the likeliest is never masked.
            invalid_actions=legal < jnp.minimum(legal.max(axis=1, keepdims=True), 0),
            terminal=ends > _CERTAIN,
        )
        return output, states

    def _predict(self, head: str, latents: Array) -> Array:
        return jax.vmap(self.network.heads[head].layer)(latents)

    def _mean(self, head: str, latents: Array) -> Array:
        return self.bins.mean(self._predict(head, latents))


def policy_for(
    rule: Literal["gumbel", "puct"], budget: int, value_error: Array, explores: bool
) -> tuple[Callable[..., mcts.PolicyOutput], dict[str, Any]]:
    """Returns a search policy, and its options.

    Args:
        rule: "gumbel" or "puct".
        budget: The number of simulations.
        value_error: How far returns lie from the values, on average. Q-values that differ by far
            less are not stretched to the full range, so that noise cannot overrule the prior.
        explores: Whether to add noise at the root.
    """
    epsilon = _SMALLEST_RANGE * value_error + 1e-30
    if rule == "gumbel" or not budget:  # Without simulations, PUCT ignores the prior.
        return mcts.stochastic_gumbel_muzero_policy, {
            "qtransform": functools.partial(
                mcts.qtransform_completed_by_mix_value, epsilon=epsilon
            ),
            # An action's first visit reaches only its afterstate. Half are left to go further.
            "max_num_considered_actions": min(max(budget // 2, 2), _MOST_CONSIDERED),
            "gumbel_scale": float(explores),
        }
    return functools.partial(mcts.stochastic_muzero_policy, stratify_outcomes=True), {
        "qtransform": functools.partial(mcts.qtransform_by_parent_and_siblings, epsilon=epsilon),
        "temperature": float(explores),
        "dirichlet_fraction": 0.1 * explores,
        "dirichlet_alpha": 0.25,
    }


def cautious_action(output: mcts.PolicyOutput, value_error: Array) -> Array:
    """Returns the prior's best action, unless the search's has a clearly higher Q-value.

    A nearly flat prior is overruled by the slightest error in Q. Learning averages such errors
    over many searches, but in a game each one is a move.
    """
    summary = output.search_tree.summary()
    lanes = jnp.arange(len(output.action))
    favourite = output.search_tree.children_prior_logits[:, 0].argmax(axis=1)
    gain = summary.qvalues[lanes, output.action] - summary.qvalues[lanes, favourite]
    is_visited = summary.visit_counts[lanes, favourite] > 0  # If not, it has no Q-value.
    return jnp.where(is_visited & (gain <= _MARGIN * value_error), favourite, output.action)
