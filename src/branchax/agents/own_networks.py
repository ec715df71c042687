"""Builds a network of the user's own, and refuses one that would learn wrongly in silence."""

import sys
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import partial_eval
from jaxtyping import PyTree

from branchax import learn

Shape = tuple[int, ...]
Module = Callable[..., PyTree]  # A callable pytree that takes one observation.
Builder = Callable[[Shape, Array], Module]


def build(name: str, builder: Builder, shape: Shape, key: Array) -> Module:
    """Returns `builder(shape, key)`.

    Raises:
        TypeError: If the module does not take one observation, or has a state of its own, or has
            weights that are not among its leaves.
    """
    module = builder(shape, key)
    if _has_state(module):
        raise TypeError(
            f"The network {name!r} holds batch statistics, a key or other state, which agents do "
            f"not update. Use layer or group normalisation, and for dropout take an argument `key`."
        )
    try:
        hides_weights = _hides_weights(builder, shape)
    except TypeError as error:
        message = f"The network {name!r} fails on an observation of {list(shape)}: {error}"
        raise TypeError(message).with_traceback(error.__traceback__) from None
    if hides_weights:
        raise TypeError(
            f"The network {name!r} has weights that are not leaves of its pytree, as in a closure, "
            f"so they would never learn. Return a module, or jax.tree_util.Partial(apply, weights)."
        )
    return module


def features(module: Module, observation: Array, key: Array | None = None) -> PyTree:
    """Calls a module on one observation: with dropout if there is a key, and otherwise without."""
    if key is None:
        module = eqx.nn.inference_mode(module)
    return learn.MultiHead(module, {"features": lambda x: x})(observation, key=key)["features"]


def _has_state(module: Module) -> bool:
    nnx = sys.modules.get("flax.nnx")  # A module can hold its classes only if it is imported.
    kinds = (eqx.nn.StateIndex, nnx.BatchStat) if nnx else (eqx.nn.StateIndex,)
    return any(
        isinstance(node, kinds)
        or jax.tree_util.DictKey("batch_stats") in path
        or (eqx.is_array(node) and jnp.issubdtype(node.dtype, jax.dtypes.prng_key))
        for path, node in jax.tree.leaves_with_path(module, lambda x: isinstance(x, kinds))
    )


def _hides_weights(builder: Builder, shape: Shape) -> bool:
    """Returns whether a module's result depends on its key even once its leaves are replaced."""

    def without_leaves(key: Array, observation: Array) -> PyTree:
        arrays, rest = eqx.partition(builder(shape, key), eqx.is_array)
        blanks = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), arrays)
        return features(eqx.combine(blanks, rest), observation, jax.random.key(0))

    observation = jax.ShapeDtypeStruct(shape, jnp.result_type(float))
    jaxpr = jax.make_jaxpr(without_leaves)(jax.random.key(0), observation).jaxpr
    _, (uses_key, _) = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return uses_key
