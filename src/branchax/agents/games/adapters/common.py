"""What the adapters share."""

import functools

from branchax.agents.games.environment import Environment

_GUESSED_OUTCOMES = 32


class Adapter(Environment):
    """An environment that does not tell what chance did."""

    @functools.cached_property
    def num_outcomes(self) -> int:  # type: ignore[override]
        return _GUESSED_OUTCOMES if self.has_chance else 1
