"""Weights, as an optimiser has to see them."""

from typing import Any

import jax
import jax.numpy as jnp


def without_infinities(weights: Any) -> Any:
    """Puts 0 for a mask or the logit of a zero weight, which weight decay would turn into NaN."""
    return jax.tree.map(lambda x: jnp.where(jnp.isinf(x), 0, x), weights)
