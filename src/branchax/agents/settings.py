"""An agent's settings are a dataclass, whose fields also describe the command's flags."""

import dataclasses
import math
from typing import Any, NamedTuple

from branchax._base import checks


class Range(NamedTuple):
    kind: type
    low: float
    high: float = math.inf

    def __str__(self) -> str:
        number = "a whole number" if self.kind is int else "a number"
        return number + checks.bounds(self.low, self.high)

    def check(self, name: str, value: Any) -> Any:
        check: Any = checks.check_count if self.kind is int else checks.check_number
        return check(name, value, self.low, self.high)


class Choice(NamedTuple):
    options: tuple[str, ...]

    def check(self, name: str, value: Any) -> Any:
        checks.check_choice(name, value, self.options)
        return value


# Sizes have limits far beyond any use, so that a slip of the finger is refused before any work.
MAX_LANES = 10**7
MAX_SIMULATIONS = 10**6

COUNT = Range(int, 1, 2**31 - 1)
LANES = Range(int, 1, MAX_LANES)
SHARE = Range(float, 0, 1)
POSITIVE = Range(float, 0)


def setting(default: Any, allowed: Range | Choice, meaning: str) -> Any:
    """Declares a field."""
    return dataclasses.field(default=default, metadata={"allowed": allowed, "meaning": meaning})


@dataclasses.dataclass
class Settings:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = field.metadata["allowed"].check(field.name, getattr(self, field.name))
            setattr(self, field.name, value)
