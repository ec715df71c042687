"""An agent's settings are a dataclass, whose fields also describe the command's flags."""

import dataclasses
import math
import operator
from typing import Any, NamedTuple


class Range(NamedTuple):
    kind: type
    low: float
    high: float = math.inf

    def __str__(self) -> str:
        number = "a whole number" if self.kind is int else "a number"
        if self.high < math.inf:
            return f"{number} from {self.low} to {self.high}"
        return f"{number} of at least {self.low}" if self.low > -math.inf else number

    def check(self, name: str, value: Any) -> Any:
        try:
            number = operator.index(value) if self.kind is int else float(value + 0)
        except TypeError:
            raise TypeError(f"{name} must be {self}, got {value!r}.") from None
        if not (self.low <= number <= self.high and abs(number) < math.inf):
            raise ValueError(f"{name} must be {self}, got {value!r}.")
        return number


class Choice(NamedTuple):
    options: tuple[str, ...]

    def check(self, name: str, value: Any) -> Any:
        if value not in self.options:
            raise ValueError(f"{name} must be one of {', '.join(self.options)}; got {value!r}.")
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
