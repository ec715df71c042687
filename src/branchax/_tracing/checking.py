"""Lets `jax.experimental.checkify` see into our primitives.

It has no public way to be taught a primitive, and passes over any that it does not know. But it
checks dead code too. So beside such a primitive goes a call of plain JAX that does the same, and
whose results are dropped. Unless `checkify` has made it live, JAX removes it before compiling.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from branchax._tracing.jaxprs import FOR_CHECKIFY, is_staging


def show_to_checkify(fun: Callable[..., Any], *args: Any) -> None:
    """Stages `fun(*args)` as dead code. It must have no effects."""

    def call(*args: Any) -> None:
        fun(*args)

    if is_staging():
        call.__name__ = FOR_CHECKIFY
        jax.jit(call)(*map(lax.stop_gradient, args))


def show_results_to_checkify(results: Sequence[Array]) -> None:
    """For a primitive of plain arithmetic, in which all that can go wrong shows as NaN."""
    if is_staging():
        for y in results:
            if jnp.issubdtype(y.dtype, jnp.inexact):
                lax.add(y, y)
