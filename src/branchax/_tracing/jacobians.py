"""Whole Jacobians by forward mode. Each has a last axis with a column per real input number."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from branchax._tracing.masks import fill, pick

MAX_SIZE = 10_000_000
ALWAYS_FORWARD = "differentiates in forward mode, even under jax.grad"
Columns = list[Any]  # For each value, its Jacobian, or None for zero.


def coordinates(values: Sequence[Array]) -> Array:
    """Returns all the real numbers in `values`, as one vector."""
    parts = [part for x in values for part in ((x.real, x.imag) if _is_complex(x) else (x,))]
    return jnp.concatenate([part.ravel() for part in parts])


def from_coordinates(vector: Array, like: Sequence[Any]) -> list[Array]:
    """Undoes `coordinates` along the last axis, into leaves with the shapes of `like`."""
    sizes = [size for x in like for size in [x.size] * (1 + _is_complex(x))]
    parts = iter(lax.split(vector, sizes, vector.ndim - 1))
    leaves = [
        lax.complex(next(parts), next(parts)) if _is_complex(x) else next(parts) for x in like
    ]
    return [leaf.reshape(vector.shape[:-1] + x.shape) for leaf, x in zip(leaves, like)]


def count_columns(values: Sequence[Any]) -> int:
    """Returns how many real numbers the values hold."""
    return sum(x.size * (1 + _is_complex(x)) for x in values)


def identity(values: Sequence[Array], perturbed: Sequence[bool]) -> Columns:
    """Returns the Jacobian of each value in those that are `perturbed`."""
    total = count_columns(pick(perturbed, values))
    offset = 0
    columns = []
    for x in pick(perturbed, values):
        ones = jnp.eye(x.size, total, offset, x.dtype)
        if _is_complex(x):
            ones += 1j * jnp.eye(x.size, total, offset + x.size, x.dtype)
        columns.append(ones.reshape(*x.shape, total))
        offset += count_columns([x])
    return fill(perturbed, columns)


def push(
    fun: Callable[..., list[Array]], primals: Sequence[Array], columns: Columns
) -> tuple[list[Array], Columns]:
    """Returns `fun(*primals)` and its Jacobians, given those of the primals."""
    along = jax.vmap(lambda tangents: sparse_jvp(fun, primals, tangents), -1, (None, -1))
    return along(list(columns))


def sparse_jvp(
    fun: Callable[..., list[Array]], primals: Sequence[Array], tangents: Sequence[Any]
) -> tuple[list[Array], list[Any]]:
    """A JVP in which None stands for zero, which costs nothing and meets no infinite slope."""
    perturbed = [tangent is not None for tangent in tangents]

    def split_outputs(*values: Array) -> tuple[list[Any], list[Array]]:
        outputs = fun(*fill(perturbed, values, primals))
        return [y if _has_tangent(y) else None for y in outputs], outputs

    inputs = pick(perturbed, primals), pick(perturbed, tangents)
    _, tangents_out, outputs = jax.jvp(split_outputs, *inputs, has_aux=True)
    return outputs, tangents_out


def moving_outputs(fun: Callable[..., list[Array]], primals: Sequence[Array]) -> list[bool]:
    """Tells which outputs have a derivative in any of the primals."""
    tangents = jax.eval_shape(lambda *xs: sparse_jvp(fun, xs, xs)[1], *primals)
    return [tangent is not None for tangent in tangents]


def contract(jacobian: Array, direction: Array) -> Array:
    """Returns the tangent along `direction`, which is the `coordinates` of the inputs' tangents."""
    return jnp.sum(jacobian * along_last(direction, jacobian), axis=-1)


def along_last(vector: Array, like: Array) -> Array:
    """Casts and reshapes a number for each column, to broadcast against the Jacobian `like`."""
    return lax.broadcast_to_rank(vector.astype(like.dtype), like.ndim)


def check_size(
    name: str, inputs: Sequence[Any], outputs: Sequence[Any], limit: int, or_else: str
) -> None:
    """Raises `ValueError` if a Jacobian, with the identity that starts it, exceeds `limit`."""
    columns = count_columns(inputs)
    rows = sum(math.prod(y.shape) for y in outputs)
    if (size := columns * (columns + rows)) > limit:
        raise ValueError(
            f"{name} would need the Jacobian of {rows:,} numbers in {columns:,}, which takes "
            f"{size:,} entries; max_jacobian_size is {limit:,}. Raise it, differentiate fewer "
            f"values, or {or_else}."
        )


@contextlib.contextmanager
def forward_mode_only(reason: str, or_else: str) -> Iterator[None]:
    """Adds advice to a `TypeError` from a forward-mode pass that the user never asked for."""
    try:
        yield
    except TypeError as error:
        error.add_note(
            f"{reason}. A jax.custom_vjp function has no forward rule: if there is one, give it a "
            f"jax.custom_jvp rule instead, or {or_else}."
        )
        raise


def _is_complex(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.complexfloating)


def _has_tangent(y: Any) -> bool:
    has_tangent = isinstance(y, ad.JVPTracer) and not isinstance(y.tangent, ad.Zero)
    return has_tangent and jnp.issubdtype(y.dtype, jnp.inexact)
