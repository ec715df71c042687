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


COUNT, SHARE, POSITIVE = Range(int, 1, 2**31 - 1), Range(float, 0, 1), Range(float, 0)


def setting(default: Any, allowed: Range | Choice, meaning: str) -> Any:
    return dataclasses.field(default=default, metadata={"allowed": allowed, "meaning": meaning})


@dataclasses.dataclass
class Settings:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = field.metadata["allowed"].check(field.name, getattr(self, field.name))
            setattr(self, field.name, value)
