"""Writes an operator's small matrix products as a multiplication and a sum.

On a CPU, XLA hands a product as small as 4 x 4 to a library. The call takes a microsecond, and
stops the loop around it from being compiled into one function.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from branchax._scan.sequential import Combine, Leaves
from branchax._tracing.compat import AnyJaxpr
from branchax._tracing.jaxprs import map_eqns, map_jaxprs

_MOST_MULTIPLICATIONS = 8**3


def expand_small_products(combine: Combine) -> Combine:
    def expanded(left: Leaves, right: Leaves) -> Leaves:
        jaxpr = _expand_all(jax.make_jaxpr(combine)(left, right))
        return jaxpr_as_fun(jaxpr)(*left, *right)

    return expanded


def _expand_all(jaxpr: AnyJaxpr) -> AnyJaxpr:
    return map_eqns(_expand, jaxpr)


def _expand(eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive.name != "dot_general" or not _is_small(eqn):
        params = map_jaxprs(_expand_all, eqn.params)
        return eqn if params is eqn.params else eqn.replace(params=params)
    product = functools.partial(_multiply_and_sum, eqn.params["dimension_numbers"])
    (call,) = jax.make_jaxpr(jax.jit(product))(*(x.aval for x in eqn.invars)).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)


def _is_small(eqn: JaxprEqn) -> bool:
    avals: list[Any] = [x.aval for x in (*eqn.invars, *eqn.outvars)]
    # A product of narrower numbers keeps more digits than a multiplication would.
    if len({aval.dtype for aval in avals}) > 1 or avals[0].dtype.itemsize < 4:
        return False
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    terms = math.prod(avals[0].shape[axis] for axis in summed)
    return terms * math.prod(avals[2].shape[len(batch) :]) <= _MOST_MULTIPLICATIONS


def _multiply_and_sum(dimensions: Any, x: Array, y: Array) -> Array:
    """Lays the terms out as `[*batch, *free axes of x, *summed, *free axes of y]`."""
    (x_summed, y_summed), (x_batch, y_batch) = dimensions
    x_free = [axis for axis in range(x.ndim) if axis not in (*x_batch, *x_summed)]
    y_free = [axis for axis in range(y.ndim) if axis not in (*y_batch, *y_summed)]
    first_summed = len(x_batch) + len(x_free)
    x_terms = lax.expand_dims(x.transpose([*x_batch, *x_free, *x_summed]), range(-len(y_free), 0))
    y_terms = lax.expand_dims(
        y.transpose([*y_batch, *y_summed, *y_free]), range(len(x_batch), first_summed)
    )
    return jnp.sum(x_terms * y_terms, range(first_summed, x.ndim), x.dtype)
