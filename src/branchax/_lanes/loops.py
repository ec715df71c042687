"""Loops over lanes."""

from typing import Any

import jax
from jax import Array


@jax.custom_batching.custom_vmap
def largest(values: Array) -> Array:
    """The maximum over all elements, and over the axes of every enclosing `vmap` too.

    A loop whose condition is not batched needs no select on its carry, which would copy it at
    every turn. Its body must then do nothing to a lane that has finished.
    """
    return values.max(initial=0)


@largest.def_vmap
def _largest_of_members(size: int, batched: Any, values: Array) -> tuple[Array, bool]:
    return largest(values), False
