"""Prioritised replay: a ring of recent moves for each lane, from which windows are drawn."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from branchax.agents.games.environment import Environment, States
from branchax.agents.muzero.bins import Bins
from branchax.agents.muzero.network import Trajectory


class Moves(NamedTuple):
    """Each field starts with the axes of lanes and of time."""

    states: States
    actions: Int[Array, "B T"]
    outcomes: Int[Array, "B T"] | None
    rewards: Float[Array, "B T"]
    next_states: States  # Before any restart.
    is_last: Bool[Array, "B T"]
    is_truncated: Bool[Array, "B T"]  # It was the last only because of a time limit.
    weights: Float[Array, "B T A"]  # The search's policy.
    values: Float[Array, "B T"]  # The search's value.
    is_random: Bool[Array, "B T"]
    returns: Float[Array, "B T"]  # Of the action that was taken.


def store(ring: Moves, moves: Moves, num_rounds: Array) -> Moves:
    """Returns the ring with a round's moves over its oldest, after `num_rounds` earlier ones."""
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


class Moments(NamedTuple):
    """Standardises observations, so that the loss on them does not depend on their units."""

    mean: Float[Array, "features"]
    deviation: Float[Array, ""]  # One for all features, or those that seldom change would dominate.

    @classmethod
    def of(cls, env: Environment, moves: Moves, axis_name: str | None = None) -> "Moments":
        def mean(x: Array) -> Array:
            return lax.pmean(x.mean(axis=(0, 1)), axis_name or ())

        seen = _flat(jax.vmap(env.observe)(moves.next_states))
        centre = mean(seen)
        variance = mean((seen - centre[None, None]) ** 2).mean()
        # Observations that never change have a variance that is rounding alone.
        return cls(centre, jnp.sqrt(variance + 1e-6 * jnp.mean(centre**2) + 1e-30))


def training_batch(
    env: Environment, ring: Moves, places: Array, unroll: int, moments: Moments, bins: Bins
) -> tuple[Trajectory, dict[str, Array]]:
    """Returns the trajectories at some places, and each head's targets, with NaN for none."""
    lanes, starts = jnp.divmod(places[:, None], ring.actions.shape[1])
    times = (starts + jnp.arange(unroll + 1)[None]) % ring.actions.shape[1]
    window = jax.tree.map(lambda table: table[lanes, times], ring)
    first = jax.tree.map(lambda x: x[:, 0], window.states)
    moves = jax.tree.map(lambda x: x[:, :-1], window)
    seen = _flat(jax.vmap(env.observe)(moves.next_states))
    arrivals = (seen - moments.mean[None, None]) / moments.deviation
    legal = jax.vmap(env.legal_actions)(window.states)

    is_real = jnp.cumsum(window.is_last, axis=1) == window.is_last  # In the first move's episode.
    is_made, goes_on = is_real[:, :-1], is_real[:, 1:]
    values = jnp.where(window.is_random, window.values, window.returns)
    targets = {
        "policy": _only(is_real, window.weights),
        "value": _only(is_real, bins.places(values)),
        "legal": _only(goes_on, legal[:, 1:]),
        "end": _only(is_made, (moves.is_last & ~moves.is_truncated)[..., None]),
        "reward": _only(is_made, bins.places(moves.rewards)),
        "afterstate_value": _only(is_made, bins.places(moves.returns)),
        "chance": _only(is_made, jnp.zeros_like(moves.returns)),  # The network finds the codes.
        "observation": _only(is_made, arrivals),
    }
    return Trajectory(env.observe(first), arrivals, legal, moves.actions, moves.outcomes), targets


def _flat(observations: Float[Array, "B T ..."]) -> Float[Array, "B T features"]:
    return observations.reshape(*observations.shape[:2], -1).astype(float)


def _only(mask: Bool[Array, "B T"], targets: Float[Array, "B T ..."]) -> Array:
    return jnp.where(jnp.expand_dims(mask, range(2, targets.ndim)), targets.astype(float), jnp.nan)
