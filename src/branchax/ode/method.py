"""What the integrator asks of a one-step method."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from branchax.ode.system import Blocks

State = Float[Array, "n columns"]  # The blocks, side by side.
Norm = Callable[[State, State], Array]  # The size of an error in a new state; 1 is the tolerance.


def pack(blocks: Blocks) -> State:
    return jnp.concatenate([x.reshape(len(x), math.prod(x.shape[1:])) for x in blocks], axis=1)


def unpack(state: Array, shapes: Sequence[tuple[int, ...]]) -> Blocks:
    """Undoes `pack`, keeping any leading axes."""
    parts = lax.split(state, [math.prod(shape[1:]) for shape in shapes], state.ndim - 1)
    return [x.reshape(*state.shape[:-2], *shape) for x, shape in zip(parts, shapes)]


@dataclass(frozen=True)
class Field:
    """The right-hand side between two breaks."""

    on_blocks: Callable[[Array, Blocks], Blocks]
    shapes: Sequence[tuple[int, ...]]

    def __call__(self, t: Array, y: State) -> State:
        return pack(self.on_blocks(t, unpack(y, self.shapes)))


class Trial(NamedTuple):
    """A step that may yet be rejected."""

    y: State
    slope: State
    stages: list[State]  # In the units of the state.
    error: Float[Array, ""]


class Method(Protocol):
    @property
    def error_order(self) -> int:
        """The error estimate goes as this power of the step."""

    @property
    def bends(self) -> np.ndarray:
        """`[degree, stages]`: see `interpolate`."""

    def attempt(
        self, f: Field, t: Array, h: Array, y: State, slope: State, norm: Norm
    ) -> Trial: ...


def weighted(weights: Iterable[float], stages: Sequence[State]) -> State:
    terms = [float(weight) * stage for weight, stage in zip(weights, stages) if weight]
    return functools.reduce(operator.add, terms)


def interpolate(bends: np.ndarray, y: State, trial: Trial, fraction: Array) -> State:
    """The chord of a step, plus `s (1 - s) sum(bends[j, i] s^j stages[i])` at a fraction `s`."""
    s = fraction.astype(y.dtype)
    rows = list(bends.astype(y.dtype))
    weights = s * (1 - s) * functools.reduce(lambda total, row: total * s + row, reversed(rows))
    bent = (weights[i] * stage for i, stage in enumerate(trial.stages) if bends[:, i].any())
    return sum(bent, y + s * (trial.y - y))
