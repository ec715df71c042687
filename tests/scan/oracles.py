"""Scans by `lax.scan`, and the operator that most tests use."""

import jax
import jax.numpy as jnp
from jax import lax


def affine(earlier, later):
    return later[0] * earlier[0], later[0] * earlier[1] + later[1]


def looped_scan(fn, elems, reverse=False, axis=0):
    """For an operator that also works on elements without the scanned axis."""
    order = slice(None, None, -1 if reverse else 1)
    xs = jax.tree.map(lambda x: jnp.moveaxis(x, axis, 0)[order], elems)
    first, rest = (jax.tree.map(lambda x, part=part: x[part], xs) for part in (0, slice(1, None)))
    ys = lax.scan(lambda y, x: (fn(y, x),) * 2, first, rest)[1]
    return jax.tree.map(
        lambda x, y: jnp.moveaxis(jnp.concatenate([x[None], y])[order], 0, axis), first, ys
    )


def looped_recurrence(a, b, initial, reverse=False):
    a, b = jnp.broadcast_arrays(a, b)
    initial = jnp.broadcast_to(initial, b.shape[1:])
    return lax.scan(lambda h, ab: (ab[0] * h + ab[1],) * 2, initial, (a, b), reverse=reverse)[1]


def with_gradient(fun, *args):
    """Returns the result, and the gradient for cotangents that differ from place to place."""
    result, pull = jax.vjp(fun, *args)
    waves = jax.tree.map(
        lambda y: jnp.cos(jnp.arange(y.size)).reshape(y.shape).astype(y.dtype), result
    )
    return result, pull(waves)
