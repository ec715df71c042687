"""Small operations on the arrays and pytrees that the solver's loops carry."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from branchax._lanes.stand_ins import any_lane

T = TypeVar("T")


def row(tables: Any, index: Array) -> Any:
    """Returns that row of each table in a pytree."""
    return jax.tree.map(
        lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False),
        tables,
    )


def with_row(tables: T, index: Array, values: Any) -> T:
    def written(table: Array, value: Array) -> Array:
        return lax.dynamic_update_index_in_dim(table, value, index, 0, allow_negative_indices=False)

    return jax.tree.map(written, tables, values)


def blank_rows(count: int, like: T) -> T:
    return jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), like)


def tree_where(condition: Array, on_true: T, on_false: T) -> T:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), on_true, on_false)


def compute_if(condition: Array, compute: Callable[[], T], otherwise: T) -> T:
    """Returns `compute()` if `condition`. A batch computes it only if some lane needs it."""
    return lax.cond(
        any_lane(condition),
        lambda: tree_where(condition, compute(), otherwise),
        lambda: otherwise,
    )


def uneven_weights(like: Array) -> np.ndarray:
    """Returns weights near 1 for a perturbation, which no difference of two components cancels."""
    return (1 + np.cos(2.4 * np.arange(len(like))) / 2).astype(like.dtype)
