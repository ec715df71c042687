"""The stateful shell around `Update`."""

import functools
import math
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from branchax._base import checks, store
from branchax.learn import _batches, _multi_head, _targets
from branchax.learn._batches import Example, Shape
from branchax.learn._multi_head import Heads
from branchax.learn._parts import Arrays, Loss
from branchax.learn._predictor import Predictor
from branchax.learn._records import Report, State
from branchax.learn._targets import Target
from branchax.learn._update import Update

_SMALL_STATE = 2**24  # Bytes.


class _Version(NamedTuple):
    state: State
    target: dict[str, Arrays]


class Learner:
    """Holds a model and its optimisers' states, and learns from batches of any size.

    Any thread may call any method. Arrays are never donated or changed: a step makes a new
    version, and publishes it with one assignment.

    Args:
        example: One input, as for `Predictor`.
        key: For dropout.

    The other arguments are those of `Update`.
    """

    def __init__(
        self,
        model: Any,
        optimizer: optax.GradientTransformation,
        losses: Mapping[str, Any] | Loss,
        example: Any,
        *,
        key: Array | None = None,
        head_optimizers: Mapping[str, Any] | None = None,
        loss_weights: Mapping[str, Any] | None = None,
    ) -> None:
        self.update = Update(
            model, optimizer, losses, head_optimizers=head_optimizers, loss_weights=loss_weights
        )
        self._example = Example(example)
        self._steps = self.update._steps
        self._fused = jax.jit(self._steps.propose)
        self._predictors: dict[Any, Predictor] = {}
        self._writing = threading.Lock()
        state = self.update.init(key)
        self._version = _Version(state, state.weights)
        arrays = jax.tree.leaves((state.weights, state.optimizer))
        self._is_small = sum(x.nbytes for x in arrays) <= _SMALL_STATE
        self._retired: State | None = None

    @property
    def state(self) -> State:
        """What `update` takes and returns. Assign one to go on from it."""
        return self._version.state

    @state.setter
    def state(self, state: State) -> None:
        with self._writing:
            checks.check_alike("state", state, "the learner's state", self.state)
            self._version = self._version._replace(state=state)

    @property
    def model(self) -> Any:
        return self.update.model(self.state)

    @property
    def target_model(self) -> Any:
        """The model as of the last `sync_target`, or else as it began."""
        return self.update.model(self._version.target)

    def predict(self, x: Any, *, heads: Heads = None, target: bool = False) -> Any:
        """Runs the model, or the target network, in inference mode on any batch shape."""
        version = self._version
        return self._predictor(heads)(version.target if target else version.state.weights, x)

    def warm_up(self, max_batch_size: int | None = None, *, heads: Heads = None) -> None:
        """Compiles `predict` ahead, as `Predictor.warm_up` does."""
        self._predictor(heads).warm_up(self.state.weights, max_batch_size)

    def step(self, x: Any, targets: Any, *, row_weights: Any = None) -> Report:
        """Takes a step as `Update` does, on one example or a batch of any shape."""
        shape, leaves = self._example.read(x)
        size = _batches.step_size(math.prod(shape))
        weights = _with_zeros(_row_weights(row_weights, shape), size)
        named = self.update.by_head("targets", targets)
        given = {}
        for path, values in named.items():
            name = _batches.name_of_targets(path)
            values = _rows(name, _batches.as_targets(name, values), shape)
            if (values == values).any():  # Spares most idle heads the work below.
                given[path] = _with_zeros(values, size)
        rows = [_batches.padded(leaf, size) for leaf in self._example.rows(leaves, shape)]
        x = self._example.structure.unflatten(rows)
        prepared, counts = _targets.prepare(given, weights, self._steps.uses(x, given))
        present = {path: target for path, target in prepared.items() if counts[path]}
        report = self._step(_targets.with_finite_idle_rows(x, present.values()), present)
        no_losses: Any = dict.fromkeys(named, np.float32(0))
        no_counts: Any = dict.fromkeys(named, np.int32(0))
        return report._replace(losses=no_losses | report.losses, counts=no_counts | counts)

    def _step(self, x: Any, targets: dict[str, Target]) -> Report:
        # One program is fastest, but one for every set of heads would never stop compiling.
        is_fused = len(targets) in (0, 1, len(self.update.heads)) or self._steps.searches_lines
        with self._writing:
            state, target = self._version
            new, report = (self._fused if is_fused else self._steps.propose)(state, x, targets)
            # Freeing a small model's many arrays is a good part of its step. So the last step's
            # are freed here, while this one runs.
            self._retired = state if self._is_small else None
            # This waits for the step, so JAX is also done with the caller's arrays.
            if report.skipped:
                new = new._replace(weights={}, optimizer={})
            weights, optimizer = state.weights | new.weights, state.optimizer | new.optimizer
            self._version = _Version(new._replace(weights=weights, optimizer=optimizer), target)
        return report

    def sync_target(self, rate: float = 1.0) -> None:
        """Moves the target network this share of the way to the model."""
        rate = checks.check_number("rate", rate, 0, 1)
        with self._writing:
            state, target = self._version
            moved = state.weights if rate == 1 else _blended(target, state.weights, rate)
            self._version = _Version(state, moved)

    def save(self, path: store.StrPath) -> None:
        """Writes all that the learner holds to one file, whole or not at all."""
        store.save(path, "learner", *store.pack_tree(self._version))

    def restore(self, path: store.StrPath) -> None:
        """Goes on from a file that a learner built like this one has saved."""
        with self._writing:
            self._version = jax.device_put(store.load_tree(path, "learner", self._version))

    def _predictor(self, heads: Heads) -> Predictor:
        wanted = heads if heads is None or isinstance(heads, str) else tuple(heads)
        if wanted not in self._predictors:
            apply = functools.partial(_predict, self.update, wanted)
            example = self._example.structure.unflatten(self._example.leaves)
            self._predictors.setdefault(wanted, Predictor(apply, example))
        return self._predictors[wanted]


def _predict(update: Update, heads: Heads, weights: dict[str, Arrays], x: Any) -> Any:
    model = eqx.nn.inference_mode(update.model(weights))
    return _multi_head.call(model if heads is None else _multi_head.only(model, heads), x, None, "")


@jax.jit
def _blended(target: Any, weights: Any, rate: float) -> Any:
    def blend(old: Array, new: Array) -> Array:
        if not eqx.is_inexact_array(new):
            return new
        return jnp.where(old == new, old, old + rate * (new - old))  # A mask of -inf stays so.

    return jax.tree.map(blend, target, weights)


def _rows(name: str, values: Any, batch_shape: Shape) -> np.ndarray:
    """Returns an array on the host, with its batch axes flattened."""
    if not isinstance(values, np.ndarray) and not checks.is_concrete(values):
        raise TypeError(
            "Learner.step changes the learner, so it cannot be traced. Use its `update`."
        )
    if values.shape[: len(batch_shape)] != batch_shape:
        raise ValueError(
            f"{name} has shape {list(values.shape)}, but must begin with the batch shape of x, "
            f"{list(batch_shape)}."
        )
    return np.asarray(values).reshape(math.prod(batch_shape), *values.shape[len(batch_shape) :])


def _with_zeros(rows: np.ndarray, size: int) -> np.ndarray:
    """Pads with zeros to `size` rows."""
    if len(rows) == size:
        return rows
    return np.concatenate([rows, np.zeros((size - len(rows), *rows.shape[1:]), rows.dtype)])


def _row_weights(row_weights: Any, batch_shape: Shape) -> np.ndarray:
    if row_weights is None:
        return np.ones(math.prod(batch_shape))
    given = _batches.as_array("row_weights", row_weights)
    weights = _rows("row_weights", given, batch_shape).astype(float)
    checks.check_shape("row_weights", given, batch_shape)
    if not (is_valid := np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(f"row_weights must be finite and at least 0, got {weights[~is_valid][0]}.")
    return weights
