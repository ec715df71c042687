"""Values and rewards as distributions over bins that are evenly spaced after a square root."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Float

_SLOPE = 1e-3


def squashed(x: Any) -> Any:
    """MuZero's transform (Pohlen et al., 2018), written to work on NumPy's arrays too."""
    return x / ((abs(x) + 1) ** 0.5 + 1) + _SLOPE * x


def _unsquashed(y: np.ndarray) -> np.ndarray:
    root = (np.sqrt(1 + 4 * _SLOPE * (abs(y) + 1 + _SLOPE)) - 1) / (2 * _SLOPE)
    return np.sign(y) * (root**2 - 1)


class Bins(NamedTuple):
    """A target is split between two bins in proportion to its distances before the transform.

    Doing so after it, as the paper does, would bias the mean, and make the agent shy of risk.
    """

    size: int
    low: float
    high: float

    @property
    def centres(self) -> np.ndarray:
        return _unsquashed(np.linspace(squashed(self.low), squashed(self.high), self.size))

    def mean(self, logits: Float[Array, "... bins"]) -> Float[Array, "..."]:
        return jax.nn.softmax(logits) @ self.centres

    def loss(self, logits: Float[Array, "K bins"], targets: Float[Array, "K"]) -> Array:
        places = jnp.arange(self.size, dtype=float)
        place = jnp.interp(targets, self.centres, places)
        return optax.softmax_cross_entropy(
            logits, jax.nn.relu(1 - abs(place[:, None] - places[None]))
        )
