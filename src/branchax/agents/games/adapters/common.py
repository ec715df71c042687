"""What the adapters share."""

import functools

import jax

from branchax.agents.games.environment import Environment, States

_GUESSED_OUTCOMES = 32


class Adapter(Environment):
    """An environment that does not tell what chance did."""

    @functools.cached_property
    def num_outcomes(self) -> int:  # type: ignore[override]
        return _GUESSED_OUTCOMES if self.has_chance else 1


def with_types(states: States, like: States) -> States:
    """Casts states to the dtypes of others. None stays weak, as none is in a checkpoint."""
    return jax.tree.map(lambda x, other: x.astype(other.dtype), states, like)
