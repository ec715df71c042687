"""Turns the outputs that a solve did not reach into NaN, without harm to a loss that skips them."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from branchax._tracing.sharding import batch_elementwise, vary, varying_axes
from branchax._tracing.traits import Traits, declare, elementwise


def spoil(failed: Array, x: Array) -> Array:
    """Returns `x` with NaN where `failed`. So too for tangents, and for cotangents unless zero."""
    failed = vary(jnp.broadcast_to(failed, x.shape), varying_axes([x]))
    return _spoil_p.bind(failed, x, spare_zeros=False)


def _spoiled(failed: Array, x: Array, *, spare_zeros: bool) -> Array:
    return jnp.where(failed & (x != 0) if spare_zeros else failed, jnp.nan, x)


def _transpose(cotangent: Any, failed: Array, x: Any, *, spare_zeros: bool) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    return [None, _spoil_p.bind(failed, cotangent, spare_zeros=not spare_zeros)]


_spoil_p = Primitive("spoil")
_spoil_p.def_impl(_spoiled)
_spoil_p.def_abstract_eval(lambda failed, x, *, spare_zeros: x)
ad.defjvp(_spoil_p, None, lambda t, failed, x, **params: _spoil_p.bind(failed, t, **params))
ad.primitive_transposes[_spoil_p] = _transpose
batching.fancy_primitive_batchers[_spoil_p] = functools.partial(batch_elementwise, _spoil_p)
mlir.register_lowering(_spoil_p, mlir.lower_fun(_spoiled, multiple_results=False))
declare(_spoil_p, Traits(axis_rule=elementwise))
