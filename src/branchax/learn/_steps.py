"""One step on prepared targets: the gradients, the optimisers, and the decision to keep it."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from branchax.learn import _class_indices, _multi_head, _stages
from branchax.learn._class_indices import Use
from branchax.learn._optimizer import Descent, Optimizer
from branchax.learn._parts import Arrays, ByPart, Part
from branchax.learn._records import Report, State
from branchax.learn._targets import Axes, Target


class _Batch(NamedTuple):
    x: Any
    targets: dict[str, Target]
    is_active: dict[str, Any]  # For each part at or above a head in `targets`: whether one has any.
    key: Array
    axes: Axes


class _Found(NamedTuple):
    """What a part and all its heads learned from a batch."""

    losses: dict[str, Array]
    gradients: ByPart
    cotangent: Any


class Steps:
    """The two ways to take a step. Their reports lack the counts."""

    def __init__(
        self, root: Part, optimizers: list[Optimizer], scales: dict[str, float], weights: ByPart
    ) -> None:
        self._root = root
        self._optimizers = optimizers
        self._scales = scales
        self._weights = weights  # The first ones.
        self._uses: dict[Any, Use] = {}

    def init(self) -> tuple[ByPart, ByPart]:
        """Returns the first weights and optimiser states."""
        states = (optimizer.init(self._weights) for optimizer in self._optimizers)
        return self._weights, functools.reduce(operator.or_, states)

    @functools.cached_property
    def searches_lines(self) -> bool:
        """Whether an optimiser evaluates the loss itself, so that it is compiled with the model."""
        first = self.init()
        return any(optimizer.searches_lines(*first) for optimizer in self._optimizers)

    def uses(self, x: Any, targets: dict[str, Any]) -> dict[str, Use]:
        """Returns what the losses take those targets, `[B, ...]`, for that are signed integers."""
        signed = (path for path, values in targets.items() if values.dtype.kind == "i")
        return {path: self._use(path, x, targets[path]) for path in signed}

    def _use(self, path: str, x: Any, targets: Any) -> Use:
        leaves, structure = jax.tree.flatten((x, targets))
        rows = [(a.shape[1:], jax.dtypes.canonicalize_dtype(a.dtype, True)) for a in leaves]
        if (key := (path, structure, *rows)) not in self._uses:
            x, target = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*row) for row in rows])
            *_, head = chain = [part for part in self._root.walk() if _below(part, [path])]
            output = jax.eval_shape(functools.partial(self._run, chain), x)
            assert head.loss is not None
            with _stages.explaining(head, output, target):
                self._uses[key] = _class_indices.use_of_target(head.loss, output, target)
        return self._uses[key]

    def take(
        self, state: State, x: Any, targets: dict[str, Target], counts: dict[str, Any], axes: Axes
    ) -> tuple[State, Report]:
        """Returns the next state. Which heads have targets may be known only at run time."""
        batch = self._batch(state, x, targets, {p: n > 0 for p, n in counts.items()}, axes)
        report, descents = self._start(state, batch)

        def is_faulty(name: str) -> Array:
            return _stages.when(batch.is_active[name], lambda: descents[name]().is_faulty)

        # Each descent is tried before any is made, so that donated arrays can change in place.
        skipped = functools.reduce(operator.or_, map(is_faulty, descents), report.skipped)

        def after(name: str) -> tuple[Arrays, Arrays]:
            before = state.weights[name], state.optimizer[name]
            is_wanted = batch.is_active[name] & ~skipped
            return _stages.when(is_wanted, lambda: descents[name]()[:2], otherwise=before)

        weights, states = dict(state.weights), dict(state.optimizer)
        for name in descents:
            weights[name], states[name] = after(name)
        return _counted(state, weights, states, skipped), report._replace(skipped=skipped)

    def propose(self, state: State, x: Any, targets: dict[str, Target]) -> tuple[State, Report]:
        """Returns a state with only the parts that change, for heads that all have targets.

        It has no branch, and is faster than `take`. If the report says `skipped`, the caller must
        drop the new weights and optimiser states.
        """
        batch = self._batch(state, x, targets, dict.fromkeys(targets, True), ())
        report, descents = self._start(state, batch)
        made = {name: descend() for name, descend in descents.items()}
        skipped = functools.reduce(
            operator.or_, (x.is_faulty for x in made.values()), report.skipped
        )
        weights = {name: each.weights for name, each in made.items()}
        states = {name: each.state for name, each in made.items()}
        return _counted(state, weights, states, skipped), report._replace(skipped=skipped)

    def _batch(
        self, state: State, x: Any, targets: dict[str, Target], has_any: dict[str, Any], axes: Axes
    ) -> _Batch:
        is_active = {
            part.name: functools.reduce(operator.or_, (has_any[path] for path in below))
            for part in self._root.walk()
            if (below := _below(part, targets))
        }
        return _Batch(x, targets, is_active, jax.random.fold_in(state.key, state.num_steps), axes)

    def _start(
        self, state: State, batch: _Batch
    ) -> tuple[Report, dict[str, Callable[[], Descent]]]:
        """Returns the report so far, and for each part the function that finishes its step."""
        if not batch.targets:
            return Report(jnp.zeros(()), {}, {}, jnp.zeros((), bool)), {}
        found = self._learn(self._root, state.weights, batch.x, batch)
        loss = self._total(found)
        loss_of = functools.partial(self._loss_of, state.weights, batch)
        descents: dict[str, Callable[[], Descent]] = {}
        for optimizer in self._optimizers:
            descents |= optimizer.descents(
                state.weights, state.optimizer, found.gradients, batch.is_active, loss, loss_of
            )
        return Report(loss, found.losses, {}, ~jnp.isfinite(loss)), descents

    def _learn(self, part: Part, weights: ByPart, inputs: Any, batch: _Batch) -> _Found:
        def head() -> _Found:
            target, scale = batch.targets[part.path], self._scales[part.path]
            loss, own = _stages.learn_head(
                part, weights[part.name], inputs, batch.key, target, scale, batch.axes
            )
            return _Found({part.path: loss}, {part.name: own.weights}, own.inputs)

        def trunk() -> _Found:
            features, pullback = _stages.forward(
                part, weights[part.name], inputs, batch.key, batch.axes
            )
            heads = [each for each in part.heads.values() if each.name in batch.is_active]
            found = [self._learn(each, weights, features, batch) for each in heads]
            losses, gradients, cotangent = functools.reduce(_together, found)
            own = _stages.backward(pullback, cotangent, batch.axes)
            gradients[part.name] = own.weights
            return _Found(losses, gradients, own.inputs)

        return _stages.when(batch.is_active[part.name], trunk if part.heads else head)

    def _total(self, found: _Found) -> Array:
        return sum((self._scales[p] * loss for p, loss in found.losses.items()), jnp.zeros(()))

    def _loss_of(self, weights: ByPart, batch: _Batch, trial: ByPart) -> Array:
        """The batch's loss with other weights for some parts, for a line search."""

        def learn(trial: ByPart) -> _Found:
            return self._learn(self._root, weights | trial, batch.x, batch)

        @jax.custom_jvp  # `_learn` has the gradient already, summed over the shards.
        def loss(trial: ByPart) -> Array:
            return self._total(learn(trial))

        @loss.defjvp
        def loss_jvp(primals: tuple[ByPart], tangents: tuple[ByPart]) -> tuple[Array, Array]:
            found = learn(*primals)
            slopes = (
                (gradient * tangents[0][part][name]).real.sum()
                for part in sorted(trial.keys() & found.gradients.keys())
                for name, gradient in found.gradients[part].items()
            )
            value = self._total(found)
            return value, sum(slopes, jnp.zeros(())).astype(value.dtype)

        return loss(trial)

    def _run(self, chain: list[Part], x: Any) -> Any:
        """Runs one example through some trunks and a head, as a step would."""
        for part in chain:
            module = part.skeleton.filled(self._weights[part.name])
            x = _multi_head.call(module, x, jax.random.key(0), part.path)
        return x


def _below(part: Part, heads: Mapping[str, Any] | list[str]) -> list[str]:
    return [each.path for each in part.walk() if each.path in heads]


def _together(a: _Found, b: _Found) -> _Found:
    cotangent = jax.tree.map(jnp.add, a.cotangent, b.cotangent)
    return _Found(a.losses | b.losses, a.gradients | b.gradients, cotangent)


def _counted(state: State, weights: ByPart, states: ByPart, skipped: Array) -> State:
    return State(weights, states, state.key, state.num_steps + 1, state.num_skipped + skipped)
