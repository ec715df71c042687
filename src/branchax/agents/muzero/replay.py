"""Prioritised replay: a ring of recent moves for each lane, from which windows are drawn."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from branchax.agents.games.environment import Environment, States
from branchax.agents.muzero.network import Trajectory


class Moves(NamedTuple):
    """Each field starts with the axes of lanes and of time."""

    states: States
    actions: Int[Array, "B T"]
    outcomes: Int[Array, "B T"] | None
    rewards: Float[Array, "B T"]
    is_last: Bool[Array, "B T"]
    weights: Float[Array, "B T A"]  # The search's policy.
    values: Float[Array, "B T"]  # The search's value.
    is_random: Bool[Array, "B T"]
    returns: Float[Array, "B T"]  # Of the action that was taken.


def store(ring: Moves, moves: Moves, num_rounds: Array) -> Moves:
    length = moves.actions.shape[1]
    start = num_rounds % (ring.actions.shape[1] // length) * length
    return jax.tree.map(
        lambda old, new: lax.dynamic_update_slice_in_dim(old, new, start, 1), ring, moves
    )


def draw(
    key: Array, ring: Moves, num_moves: Array, unroll: int, exponent: float, shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """Returns the places of windows, and weights that undo the bias of their priorities.

    Args:
        num_moves: How many moves of a lane have been stored, in all.
    """
    ages = (num_moves - 1 - jnp.arange(ring.actions.shape[1])) % ring.actions.shape[1]
    is_whole = ((ages >= unroll) & (ages < num_moves))[None]
    surprise = abs(ring.returns - ring.values)
    floor = 0.1 * jnp.mean(surprise, where=is_whole) + 1e-9  # It bounds the weights.
    priorities = jnp.where(is_whole, (surprise / floor + 1) ** exponent, 0)
    probabilities = (priorities / priorities.sum()).ravel()
    places = jax.random.choice(key, len(probabilities), shape, p=probabilities)
    # Rounding can draw a place that has no probability.
    return places, jnp.where(probabilities[places] > 0, 1 / probabilities[places], 0)


def lessons(env: Environment, ring: Moves, places: Array, unroll: int) -> tuple[Trajectory, Any]:
    """Returns trajectories, and each head's targets. After its end, an episode is empty."""
    lanes, starts = jnp.divmod(places[:, None], ring.actions.shape[1])
    times = (starts + jnp.arange(unroll + 1)[None]) % ring.actions.shape[1]
    window = jax.tree.map(lambda table: table[lanes, times], ring)
    is_real = jnp.cumsum(window.is_last, axis=1) == window.is_last
    rewards, returns = jnp.where(is_real, window.rewards, 0), jnp.where(is_real, window.returns, 0)
    observations = jnp.where(is_real[..., None], jax.vmap(env.observe)(window.states), 0.0)
    moves = jax.tree.map(lambda x: x[:, :-1], (window.actions, rewards, window.outcomes))
    targets = {
        "policy": jnp.where(is_real[..., None], window.weights, jnp.nan),
        "value": jnp.where(is_real & window.is_random, window.values, returns),
        "reward": rewards[:, :-1],
        "afterstate_value": returns[:, :-1],
        "chance": jnp.zeros_like(returns[:, :-1]),  # The network finds the codes itself.
    }
    return Trajectory(observations, *moves), targets
