"""The pure update: a step for the heads that have targets, and for the trunks below them."""

import functools
import operator
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from branchax._base import checks
from branchax._tracing.sharding import varying_axes
from branchax.learn import _multi_head, _parts, _stages
from branchax.learn._parts import Arrays, Loss, Part
from branchax.learn._stages import Axes, Target


class State(NamedTuple):
    """All that changes in learning. It holds nothing but arrays."""

    weights: dict[str, Arrays]  #: By part, "trunk" or "heads/name", and then by leaf.
    optimizer: dict[str, Arrays]  #: Likewise. Each part has an optimiser state of its own.
    key: Array
    num_steps: Array
    num_skipped: Array


class Report(NamedTuple):
    """How a step went. The dicts have the heads that it was given."""

    loss: Array  #: The weighted sum of `losses`.
    losses: dict[str, Array]  #: The mean over a head's targets before the step; 0 if it had none.
    counts: dict[str, Array]  #: How many targets it had.
    skipped: Array  #: Whether a loss or gradient was not finite, so that nothing was learned.


class _Found(NamedTuple):
    """What a part and all its heads learned from a batch."""

    losses: dict[str, Array]
    gradients: dict[str, Arrays]
    num_faults: Array
    cotangent: Any


class Update:
    """A pure function `(state, x, targets) -> (state, report)`, for `jit`, `scan` and `shard_map`.

    Args:
        model: A `MultiHead`, or a `Sequential` that ends in one; or with one loss, any module.
        optimizer: Is applied to the trunk and to each head apart.
        losses: By head, `loss(output, target)` of one example, shaped like the target.
        head_optimizers: By head, an optimiser for it and its own heads.
        loss_weights: By head, a factor for its loss.
    """

    def __init__(
        self,
        model: Any,
        optimizer: optax.GradientTransformation,
        losses: Mapping[str, Any] | Loss,
        *,
        head_optimizers: Mapping[str, Any] | None = None,
        loss_weights: Mapping[str, Any] | None = None,
    ) -> None:
        _check_model(model)
        by_head = _read_losses(model, losses)
        self.heads = list(by_head)
        optimizers = _parts.by_path(
            "head_optimizers", head_optimizers or {}, _multi_head.paths(model)
        )
        _check_optimizer("optimizer", optimizer)
        for path, each in optimizers.items():
            _check_optimizer(f"head_optimizers[{path!r}]", each)
        scales = self.by_head("loss_weights", loss_weights) if loss_weights else {}
        self._scales = {
            path: checks.check_number(f"loss_weights[{path!r}]", scales.get(path, 1), 0)
            for path in self.heads
        }
        self._root, self._first_weights = _parts.cut(model, optimizer, by_head, optimizers)

    def init(self, key: Array | None = None) -> State:
        """The state before the first step, in new arrays that are safe to donate.

        `key` is for dropout.
        """
        key = jax.random.key(0) if key is None else checks.check_key("key", key)
        weights = self._first_weights
        states = {part.name: part.start_optimizer(weights[part.name]) for part in self._root.walk()}
        zero = jnp.zeros((), jnp.int32)
        return _copied(State(weights, states, key, zero, zero))

    def model(self, weights: State | dict[str, Arrays]) -> Any:
        """The model with a state's weights."""
        return self._root.module(weights.weights if isinstance(weights, State) else weights)

    def by_head(self, argument: str, values: Any) -> dict[str, Any]:
        """Reads an argument that has a value for some of the heads with a loss."""
        return _parts.by_path(argument, values, self.heads, "heads with a loss")

    def parts_for(self, heads: Any) -> list[str]:
        """The entries of a state that a step on these heads reads or changes."""
        return [part.name for part in self._root.walk() if _below(part, heads)]

    def __call__(
        self,
        state: State,
        x: Any,
        targets: Any,
        *,
        row_weights: Any = None,
        axis_name: Hashable | None = None,
    ) -> tuple[State, Report]:
        """Takes one step. A head without a target does not run, and stays exactly as it is.

        Args:
            x: A pytree of `[B, ...]`.
            targets: By head, `[B, ...]`. NaN, or a negative integer, is no target.
            row_weights: `[B]`, for a weighted mean. A row of weight 0 has no targets, and a
                negative weight on a target skips the step.
            axis_name: The axes of `shard_map` that split the batch. They are found from the
                arrays' types unless its checks are off.
        """
        if not isinstance(state, State):
            raise TypeError(f"state must come from init() or a step, got {type(state).__name__}.")
        targets = {path: jnp.asarray(t) for path, t in self.by_head("targets", targets).items()}
        num_rows = _num_rows(x, targets, row_weights)
        row_weights = jnp.ones(num_rows) if row_weights is None else jnp.asarray(row_weights, float)
        axes = _batch_axes(axis_name, state, (x, targets, row_weights))
        prepared = {path: _stages.prepare(t, row_weights, axes) for path, t in targets.items()}
        counts = {path: target.num_present for path, target in prepared.items()}
        key = jax.random.fold_in(state.key, state.num_steps)
        found = _Found({}, {}, jnp.zeros((), jnp.int32), None)
        if prepared:
            found = self._learn(self._root, state.weights, x, key, prepared, axes)
        loss = sum((self._scales[p] * each for p, each in found.losses.items()), jnp.zeros(()))
        skipped = (found.num_faults > 0) | ~jnp.isfinite(loss)
        weights, states = dict(state.weights), dict(state.optimizer)
        for part in self._root.walk():
            if found.gradients.get(name := part.name):
                before = weights[name], states[name]
                step = functools.partial(_stages.descend, part, *before, found.gradients[name])
                is_wanted = _has_targets(part, prepared) & ~skipped
                weights[name], states[name] = _stages.when(is_wanted, step, otherwise=before)
        state = State(weights, states, state.key, state.num_steps + 1, state.num_skipped + skipped)
        return state, Report(loss, found.losses, counts, skipped)

    def _learn(
        self,
        part: Part,
        weights: Any,
        inputs: Any,
        key: Array,
        targets: dict[str, Target],
        axes: Axes,
    ) -> _Found:
        def head() -> _Found:
            target, scale = targets[part.path], self._scales[part.path]
            loss, own = _stages.learn_head(
                part, weights[part.name], inputs, key, target, scale, axes
            )
            faults = (~own.is_finite).astype(jnp.int32)
            return _Found({part.path: loss}, {part.name: own.weights}, faults, own.inputs)

        def trunk() -> _Found:
            features, pullback = _stages.forward(part, weights[part.name], inputs, key, axes)
            heads = [each for each in part.heads.values() if _below(each, targets)]
            found = [self._learn(each, weights, features, key, targets, axes) for each in heads]
            losses, gradients, faults, cotangent = functools.reduce(_together, found)
            own = _stages.backward(pullback, cotangent, axes)
            gradients[part.name] = own.weights
            return _Found(losses, gradients, faults + ~own.is_finite, own.inputs)

        return _stages.when(_has_targets(part, targets), trunk if part.heads else head)


@jax.jit
def _copied(state: State) -> State:
    return jax.tree.map(jnp.copy, state)


def _below(part: Part, heads: Any) -> list[str]:
    return [each.path for each in part.walk() if each.path in heads]


def _has_targets(part: Part, targets: dict[str, Target]) -> Array:
    return functools.reduce(
        operator.or_, (targets[p].num_present > 0 for p in _below(part, targets))
    )


def _together(a: _Found, b: _Found) -> _Found:
    sums = jax.tree.map(jnp.add, (a.num_faults, a.cotangent), (b.num_faults, b.cotangent))
    return _Found(a.losses | b.losses, a.gradients | b.gradients, *sums)


def _check_model(model: Any) -> None:
    if not callable(model):
        raise TypeError(f"model must be a module, got {type(model).__name__}.")
    leaves = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, eqx.nn.StateIndex))
    if any(isinstance(leaf, eqx.nn.StateIndex) for leaf in leaves):
        raise TypeError(
            "model has a layer with a state of its own, such as BatchNorm, which is not supported. "
            "LayerNorm and GroupNorm have none."
        )
    if not any(map(eqx.is_inexact_array, leaves)):
        raise ValueError(
            f"model is a {type(model).__name__} with no float array among its pytree leaves, so "
            f"nothing can learn. For a function of weights and an input, such as Flax's apply, "
            f"use jax.tree_util.Partial(function, weights)."
        )


def _read_losses(model: Any, losses: Any) -> dict[str, Loss]:
    if callable(losses):
        return {"": losses}
    if not (known := _multi_head.paths(model)):
        raise TypeError(
            f"A {type(model).__name__} has no heads that can learn apart, so losses must be one "
            f"function. For several, make it the trunk of a MultiHead."
        )
    if not (by_head := _parts.by_path("losses", losses, known)):
        raise ValueError(f"losses must have a function for one or more of the heads {known}.")
    for path, loss in by_head.items():
        checks.check_function(f"losses[{path!r}]", loss)
    return by_head


def _check_optimizer(name: str, optimizer: Any) -> None:
    if not (hasattr(optimizer, "init") and callable(getattr(optimizer, "update", None))):
        raise TypeError(
            f"{name} must be an optimiser, such as optax.adam(1e-3); got {optimizer!r}."
        )


def _num_rows(x: Any, targets: dict[str, Array], row_weights: Any) -> int:
    leaves = jax.tree.leaves(x)
    if not leaves or not jnp.ndim(leaves[0]):
        raise ValueError("x must be a batch: an array, or a pytree of arrays, of [rows, ...].")
    checks.check_lanes("x", x, num_rows := len(leaves[0]))
    checks.check_lanes("targets", targets, num_rows)
    if row_weights is not None:
        checks.check_shape("row_weights", row_weights, [num_rows])
    return num_rows


def _batch_axes(axis_name: Any, state: State, batch: Any) -> Axes:
    if axis_name is not None:
        return axis_name if isinstance(axis_name, tuple) else (axis_name,)
    # Along an axis on which the weights differ too, each shard has a model of its own.
    data, weights = (varying_axes(jax.tree.leaves(tree)) for tree in (batch, state.weights))
    return tuple(
        name for name in jax.sharding.get_abstract_mesh().axis_names if name in data - weights
    )
