"""Solves many systems with one matrix."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import lu_factor, lu_solve

_SMALL = 12


def factorize(matrix: Array) -> Callable[[Array], Array]:
    """Returns the function `b -> inverse(matrix) @ b`, for `b` of shape `[n, ...]`.

    A call to LAPACK would stop XLA from compiling the solver's loop into one function, so a small
    matrix is inverted in plain operations.
    """
    size = len(matrix)
    if not size:
        return lambda b: b
    if size > _SMALL:
        factors = lu_factor(matrix)
        return lambda b: lu_solve(factors, b.reshape(size, -1)).reshape(b.shape)
    inverse = _inverse(matrix)
    return lambda b: jnp.sum(inverse[..., None] * b.reshape(1, size, -1), axis=1).reshape(b.shape)


def _inverse(matrix: Array) -> Array:
    """Gauss-Jordan elimination with partial pivoting."""
    size, index = len(matrix), jnp.arange(len(matrix))

    def eliminate(k: Array, rows: Array) -> Array:
        best = jnp.argmax(jnp.where(index >= k, jnp.abs(rows[:, k]), -1))
        pivot_row = rows[best, None] / rows[best, k]
        rows = jnp.where((index == best)[:, None], rows[k, None], rows)
        return jnp.where((index == k)[:, None], pivot_row, rows - rows[:, k, None] * pivot_row)

    both = jnp.concatenate([matrix, jnp.eye(size, dtype=matrix.dtype)], axis=1)
    return lax.fori_loop(0, size, eliminate, both)[:, size:]
