"""Loop conditions that stay the same across an enclosing `vmap`."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from branchax._tracing.traits import Traits, declare


def largest(counts: Array) -> Array:
    """Returns the maximum over all elements, and over the axes of every enclosing `vmap` too.

    A loop whose condition is not batched needs no select on its carry, which would copy it at
    every iteration. Its body must then do nothing to a lane that has finished.
    """
    return _largest_p.bind(counts)


def reduction_over_lanes(name: str, reduce: Callable[[Array], Array]) -> Primitive:
    """Returns a primitive that reduces an array to a number, which no `vmap` then batches."""
    primitive = Primitive(name)
    primitive.def_impl(reduce)
    primitive.def_abstract_eval(
        lambda aval: aval.update(shape=(), sharding=aval.sharding.update(spec=()), weak_type=False)
    )
    batching.fancy_primitive_batchers[primitive] = lambda _, xs, dims: (primitive.bind(*xs), None)
    mlir.register_lowering(primitive, mlir.lower_fun(reduce, multiple_results=False))
    declare(primitive, Traits(is_bookkeeping=True))
    return primitive


_largest_p = reduction_over_lanes("largest", lambda counts: jnp.max(counts, initial=0))
