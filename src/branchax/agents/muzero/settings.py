"""What can be tuned in MuZero."""

import math
from dataclasses import dataclass

from branchax.agents.settings import (
    COUNT,
    LANES,
    MAX_SIMULATIONS,
    SHARE,
    Choice,
    Name,
    Range,
    Settings,
    setting,
)

_ANY = Range(float, -math.inf)


@dataclass
class MuZeroSettings(Settings):
    """The settings of `MuZero`. `branchax train --help` explains each.

    Raises:
        TypeError, ValueError: If a value is not allowed, alone or together with the others.

    Example:
        >>> MuZeroSettings(moves=4, unroll=5)
        Traceback (most recent call last):
        ValueError: unroll must be below moves, 4; got 5.
    """

    # Long rounds and traces let the values look far ahead early, and small steps keep noise out of
    # Q. Without both, the search more often does worse than its policy.
    lanes: int = setting(128, LANES, "games played side by side")
    moves: int = setting(64, COUNT, "moves of each lane in a round")
    search: str = setting("gumbel", Choice(("gumbel", "puct")), "the search's rule")
    simulations: int = setting(8, Range(int, 1, MAX_SIMULATIONS), "simulations for each move")
    outcomes: str = setting("learned", Choice(("learned", "true")), "where chance codes come from")
    network: str = setting("auto", Name(), "auto, mlp, resnet, or your own as module:name")
    width: int = setting(128, Range(int, 1, 2**14), "the size of a latent state")
    bins: int = setting(32, Range(int, 2, 2**16), "classes for a value or a reward")
    min_value: float = setting(0.0, _ANY, "where the first bins start; they widen as needed")
    max_value: float = setting(0.0, _ANY, "where the first bins end; they widen as needed")
    discount: float = setting(0.99, SHARE, "the discount of each move")
    trace: float = setting(0.97, SHARE, "lambda, of the lambda-returns")
    exploration: float = setting(0.1, SHARE, "the share of random moves")
    unroll: int = setting(
        2, Range(int, 1, 1000), "moves that the model is unrolled for in learning"
    )
    batch: int = setting(512, LANES, "trajectories in a step")
    steps: int = setting(16, Range(int, 1, 10**6), "steps in a round")
    learning_rate: float = setting(2e-3, SHARE, "the step size")
    decay_steps: int = setting(1000, COUNT, "the step size is halved after 3 times this many")
    replay: int = setting(4, COUNT, "rounds that the replay holds")
    priority: float = setting(0.5, SHARE, "the exponent of the replay's priorities")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.min_value <= 0 <= self.max_value:
            raise ValueError(
                f"min_value and max_value must have 0 from one to the other; "
                f"got {self.min_value} and {self.max_value}."
            )
        if self.unroll >= self.moves:
            raise ValueError(f"unroll must be below moves, {self.moves}; got {self.unroll}.")
        if (size := self.lanes * self.moves * self.replay) > COUNT.high:  # It has 32-bit indices.
            raise ValueError(
                f"The replay holds lanes * moves * replay moves, which must be at most "
                f"{COUNT.high}; got {size}."
            )
