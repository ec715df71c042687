"""Values and rewards as distributions over bins that are evenly spaced after a square root."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

_SLOPE = 1e-3
_HEADROOM = 1.25  # A range grows this far past the number that left it, so that it seldom does.


def squashed(x: Array) -> Array:
    """MuZero's transform (Pohlen et al., 2018)."""
    return x / (jnp.sqrt(abs(x) + 1) + 1) + _SLOPE * x


def _unsquashed(y: Array) -> Array:
    """Solves a quadratic for `sqrt(|x| + 1) - 1`, in the form that does not cancel."""
    linear = 1 + 2 * _SLOPE
    root = 2 * abs(y) / (linear + jnp.sqrt(linear**2 + 4 * _SLOPE * abs(y)))
    return jnp.sign(y) * root * (root + 2)


class Bins(NamedTuple):
    """A target is split between two bins in proportion to its distances before the transform.

    Doing so after it, as the paper does, would bias the mean, and make the agent shy of risk.
    """

    centres: Float[Array, "bins"]

    @classmethod
    def between(cls, low: ArrayLike, high: ArrayLike, size: int) -> "Bins":
        ends = jnp.array([low, high], float)
        centres = _unsquashed(jnp.linspace(squashed(ends[0]), squashed(ends[1]), size))
        return cls(centres.at[0].set(ends[0]).at[-1].set(ends[1]))

    def covers(self, low: Array, high: Array) -> Array:
        return (self.centres[0] <= low) & (high <= self.centres[-1])

    def widened(self, low: Array, high: Array) -> "Bins":
        """Returns as many bins, which cover these numbers too."""
        first, last = self.centres[0], self.centres[-1]
        return self.between(
            jnp.where(low < first, _HEADROOM * low, first),
            jnp.where(high > last, _HEADROOM * high, last),
            len(self.centres),
        )

    def near_zero(self) -> Float[Array, "bins"]:
        """Returns logits that predict about 0."""
        return -jnp.minimum(abs(squashed(self.centres)), 10)

    def mean(self, logits: Float[Array, "... bins"]) -> Float[Array, "..."]:
        return jax.nn.softmax(logits) @ self.centres

    def places(self, numbers: Array) -> Array:
        """Returns where numbers lie, counted in bins: 2.5 is halfway from bin 2 to bin 3."""
        return jnp.interp(numbers, self.centres, jnp.arange(len(self.centres), dtype=float))

    def moved_layer(self, weight: Array, bias: Array, wider: "Bins") -> tuple[Array, Array]:
        """Changes a layer of logits for these bins into one that predicts alike on `wider`."""
        shares = _two_hot(self.places(wider.centres), len(self.centres))
        # A bin beyond the old range copies the edge's logit, less an amount for its distance.
        nearest = jnp.clip(wider.centres, self.centres[0], self.centres[-1])
        distances = abs(jnp.arange(len(bias), dtype=float) - wider.places(nearest))
        # While all the bins were at 0, the layer had nothing to learn, and it starts afresh.
        has_learned = self.centres[0] < self.centres[-1]
        bias = shares @ bias - jnp.minimum(3 * distances, 12)
        return has_learned * (shares @ weight), has_learned * bias


def loss(logits: Float[Array, "K bins"], places: Float[Array, "K"]) -> Float[Array, "K"]:
    """The cross-entropy with targets that `Bins.places` has placed."""
    return optax.softmax_cross_entropy(logits, _two_hot(places, logits.shape[-1]))


def _two_hot(places: Float[Array, "K"], size: int) -> Float[Array, "K bins"]:
    return jax.nn.relu(1 - abs(places[:, None] - jnp.arange(size, dtype=float)[None]))
