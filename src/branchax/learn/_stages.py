"""The pieces of an update. Each is compiled on its own, so any set of heads can reuse them.

Inside a caller's `jit`, they are inlined and fused like any other code.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.interpreters import ad
from jaxtyping import Float

from branchax._base import checks
from branchax._base.weights import without_infinities
from branchax._lanes.vmap.api import vmap
from branchax._tracing.sharding import vary, varying_axes
from branchax.learn._batches import placed_like
from branchax.learn._multi_head import call
from branchax.learn._parts import Arrays, Part, floats

Axes = tuple[Any, ...]  # The named axes over which the batch is split.

_stage = functools.partial(jax.jit, static_argnames=("part", "axes"))


class Target(NamedTuple):
    values: Array  # With none missing.
    shares: Float[Array, "B ..."]  # Each element's share of the mean: 0 where it was missing.
    num_present: Array


def is_given(values: Any) -> Any:
    """Takes NumPy's arrays as well as JAX's."""
    return values == values if jnp.issubdtype(values.dtype, jnp.inexact) else values >= 0


@functools.partial(jax.jit, static_argnames="axes")
def prepare(values: Array, row_weights: Array, axes: Axes) -> Target:
    row_weights = jnp.where(row_weights < 0, jnp.nan, row_weights)  # So the step is skipped.
    row_weights = jnp.expand_dims(row_weights, range(1, values.ndim))
    is_present = is_given(values) & (row_weights != 0)
    shares = jnp.where(is_present, row_weights, 0)
    count, total = lax.psum((is_present.sum(dtype=jnp.int32), shares.sum()), axes)
    # A real target stands in for the missing ones. Zero may lie outside the loss's domain.
    real = jnp.where(is_present, lax.stop_gradient(values.real), -jnp.inf)
    stand_in = jnp.where(count > 0, lax.pmax(real.max(initial=-jnp.inf), axes), 0)
    values = jnp.where(is_present, values, stand_in.astype(values.dtype))
    return Target(values, shares / jnp.where(count > 0, total, 1), count)


class Gradient(NamedTuple):
    weights: Arrays
    inputs: Any  # None for the data.
    is_finite: Array


@_stage
def forward(part: Part, weights: Arrays, inputs: Any, key: Array, axes: Axes) -> tuple[Any, Any]:
    """Runs a trunk. Returns its features, and the function that carries their cotangent back."""

    def split_off_floats(features: Any) -> tuple[Any, Any]:
        return eqx.partition(features, eqx.is_inexact_array)

    learned, pullback, others = _vjp(part, weights, inputs, key, axes, split_off_floats)
    return eqx.combine(learned, others), pullback


@functools.partial(jax.jit, static_argnames="axes")
def backward(pullback: Any, cotangent: Any, axes: Axes) -> Gradient:
    weights, inputs = pullback(cotangent)
    weights = lax.psum(weights, axes)
    # By the sum of squares, which also catches a gradient that would overflow Adam's moments.
    wide = (jnp.abs(x).astype(jnp.promote_types(x.real.dtype, "float32")) for x in weights.values())
    return Gradient(weights, inputs, jnp.isfinite(sum((x * x).sum() for x in wide)))


@_stage
def learn_head(
    part: Part, weights: Arrays, inputs: Any, key: Array, target: Target, scale: Any, axes: Axes
) -> tuple[Array, Gradient]:
    """Returns a head's mean loss, and the gradient of `scale` times that."""

    def mean_loss(outputs: Any) -> tuple[Array, Array]:
        losses = vmap(functools.partial(_loss, part))(outputs, target.values)
        mean = (jnp.where(target.shares != 0, losses, 0) * target.shares).sum()
        return scale * mean, mean

    scaled, pullback, mean = _vjp(part, weights, inputs, key, axes, mean_loss)
    return lax.psum(mean, axes), backward(pullback, jnp.ones_like(scaled), axes)


def _loss(part: Part, output: Any, target: Array) -> Array:
    assert part.loss is not None
    name = f"The loss of {part.path!r}" if part.path else "The loss"
    try:
        loss = jnp.asarray(part.loss(output, target))
    except Exception as error:
        shapes = jax.tree.map(checks.describe, (output, target))
        error.add_note("{} was given one output, {}, and one target, {}.".format(name, *shapes))
        raise
    if loss.shape != target.shape:
        raise ValueError(
            f"{name} must have the shape of one target, {list(target.shape)}, so that missing "
            f"elements can be masked; got {list(loss.shape)}. Leave out its sum or mean, as in "
            f"`-target * jax.nn.log_softmax(output)` for a cross-entropy."
        )
    return loss


def _vjp(
    part: Part, weights: Arrays, inputs: Any, key: Array, axes: Axes, finish: Callable[[Any], Any]
) -> Any:
    """Differentiates `finish(the part's outputs)`, which gives a result and an auxiliary one."""
    num_rows = len(jax.tree.leaves(inputs)[0])
    first_row = num_rows * lax.axis_index(axes) if axes else 0
    rows = first_row + placed_like(jnp.arange(num_rows), inputs)

    def run(learned: Arrays, learned_inputs: Any) -> Any:
        module = part.skeleton.filled(weights | learned)

        def on_row(x: Any, row: Array) -> Any:  # Its key depends on neither padding nor sharding.
            return call(module, x, jax.random.fold_in(key, row), part.path)

        return finish(vmap(on_row)(eqx.combine(learned_inputs, inputs), rows))

    # As a shard's own, its gradient is left for `backward` to sum, with or without JAX's checks.
    shards = varying_axes([rows]).intersection(axes)
    own = jax.tree.map(lambda x: vary(x, shards), floats(weights))
    features = eqx.filter(inputs, eqx.is_inexact_array if part.path else False)
    return jax.vjp(run, own, jax.tree.map(lambda x: vary(x, shards), features), has_aux=True)


@functools.partial(jax.jit, static_argnames="part")
def descend(part: Part, weights: Arrays, state: Arrays, gradient: Arrays) -> tuple[Arrays, Arrays]:
    learnable = part.skeleton.learnable(weights)
    gradient = jax.tree.map(jnp.conj, part.skeleton.learnable(gradient))
    old = part.optimizer_skeleton.filled(state)
    updates, new = part.optimizer.update(gradient, old, without_infinities(learnable))
    moved = part.skeleton.arrays(optax.apply_updates(learnable, updates))
    new = part.optimizer_skeleton.arrays(new)
    return weights | floats(moved), {name: x.astype(state[name].dtype) for name, x in new.items()}


def when(is_wanted: Any, compute: Callable[[], Any], otherwise: Any = None) -> Any:
    """Runs `compute` only if it is wanted, be that known now or at run time.

    If it is not, the result is `otherwise`, or by default zeros.
    """
    if checks.is_concrete(is_wanted) and is_wanted:
        return compute()
    if otherwise is not None:
        if checks.is_concrete(is_wanted):
            return otherwise
        return lax.cond(is_wanted, compute, lambda: otherwise)
    jaxpr, shapes = jax.make_jaxpr(compute, return_shape=True)()

    def zeros() -> Any:
        leaves = [ad.zeros_like_aval(aval) for aval in jaxpr.out_avals]
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    return lax.cond(is_wanted, compute, zeros)
