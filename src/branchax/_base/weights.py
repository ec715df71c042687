"""Hides infinite weights from an optimiser."""

import jax
import jax.numpy as jnp
from jaxtyping import PyTree


def without_infinities(weights: PyTree) -> PyTree:
    """Returns the weights with 0 in place of each infinity.

    A mask or the logit of a zero probability is infinite, and weight decay would turn it into NaN.
    """
    return jax.tree.map(lambda x: jnp.where(jnp.isinf(x), 0, x), weights)
