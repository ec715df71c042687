"""Loop conditions that stay the same across an enclosing `vmap`."""

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir


def largest(counts: Array) -> Array:
    """The maximum over all elements, and over the axes of every enclosing `vmap` too.

    A loop whose condition is not batched needs no select on its carry, which would copy it at
    every turn. Its body must then do nothing to a lane that has finished.
    """
    return _largest_p.bind(counts)


def _maximum(counts: Array) -> Array:
    return jnp.max(counts, initial=0)


_largest_p = Primitive("largest")
_largest_p.def_impl(_maximum)
_largest_p.def_abstract_eval(
    lambda aval: aval.update(shape=(), sharding=aval.sharding.update(spec=()), weak_type=False)
)
batching.primitive_batchers[_largest_p] = lambda args, dims: (largest(*args), None)
mlir.register_lowering(_largest_p, mlir.lower_fun(_maximum, multiple_results=False))
