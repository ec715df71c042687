"""`fit`: the loop over epochs. The table stays on the host, and goes to the device in blocks."""

import itertools
import math
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from branchax._base import checks
from branchax._base.progress import progress_bar
from branchax.circuits import _starts, _tables
from branchax.circuits._circuit import Circuit, check_circuit
from branchax.circuits._updates import BLOCK_ROWS, Batch, ExpectationMaximisation, GradientDescent

_BLOCKS_AHEAD = 4
# Full EM gets too little to lower the likelihood beyond rounding, but keeps unseen values possible.
_SMOOTHING = {"stepwise": 0.02, "em": 1e-6, "hard": 0.02}


class History(NamedTuple):
    """Mean log-likelihoods of a row, one for each epoch that was run."""

    train: np.ndarray  #: Of each batch, just before it was learned from.
    validation: np.ndarray | None  #: After the epoch.
    best_epoch: int  #: Whose circuit was returned. It is -1 if none beat the start.


def fit(
    circuit: Circuit,
    data: Any,
    *,
    key: Array,
    validation: Any = None,
    method: str | optax.GradientTransformation = "stepwise",
    epochs: int = 100,
    batch_size: int | None = None,
    step_size: float | Callable[[int], float] | None = None,
    smoothing: float | None = None,
    min_std: float = 1e-3,
    patience: int = 10,
    progress: bool | None = None,
) -> tuple[Circuit, History]:
    """Returns a circuit whose weights fit the observed cells of `data`, and how the fit went.

    Args:
        circuit: The structure, and the weights to start from. A zero weight stays zero.
        data: `[rows, V]`.
        key: Shuffles the rows.
        validation: Other rows. The circuit that does best on them is returned.
        method: "stepwise" EM on batches, full "em", "hard" EM, or an Optax optimiser.
        epochs: The most passes over the data.
        batch_size: Rows for each step: by default all for "em" and "hard", and else 512.
        step_size: EM's share of new statistics, up to 1, or a function of the step's number.
        smoothing: EM's pseudo-count for each edge and category: 0.02, or 1e-6 for "em".
        min_std: EM shrinks no Gaussian below this share of its column's standard deviation.
        patience: Stop after this many epochs that do not improve on the validation data.
        progress: Whether to draw a bar on standard error; by default, if that is a terminal.
    """
    check_circuit("circuit", circuit)
    if _has_diverged(circuit):
        raise ValueError("circuit has a weight that is NaN or infinite. Start from another.")
    epochs = checks.check_count("epochs", epochs)
    patience = checks.check_count("patience", patience, 1)
    rows = _Rows(circuit, "data", data)
    held_out = None if validation is None else _Rows(circuit, "validation", validation)
    update = _update(method, rows, step_size, smoothing, min_std)
    if batch_size is None:
        batch_size = len(rows) if method in ("em", "hard") else 512
    num_batches = -(-len(rows) // checks.check_count("batch_size", batch_size, 1))
    run = _epochs(circuit, rows, update, num_batches, _rates(step_size, num_batches), key)

    train, scores, best_epoch = [], [], -1
    best_score = -math.inf if held_out is None else held_out.score(circuit)
    with progress_bar(progress) as bar:
        task = bar.add_task("fit", total=epochs * num_batches, note="")
        for epoch in range(epochs):
            latest, score = run(lambda: bar.advance(task))
            if _has_diverged(latest):
                message = f"Epoch {epoch} made a weight NaN or infinite, so the fit ends before it."
                warnings.warn(f"{message} Try a smaller step.", RuntimeWarning, stacklevel=2)
                break
            train.append(score)
            note = f"epoch {epoch + 1}, train {score:.3f}"
            if held_out is not None:
                scores.append(score := held_out.score(latest))
                note += f", validation {score:.3f}"
            bar.update(task, note=note)
            if held_out is None or score > best_score:
                circuit, best_score, best_epoch = latest, score, epoch
            elif epoch - best_epoch >= patience:
                break
    return circuit, History(
        np.array(train), None if held_out is None else np.array(scores), best_epoch
    )


class _Rows:
    """A checked table, read a block at a time."""

    def __init__(self, circuit: Circuit, argument: str, data: Any) -> None:
        self.table, self.start = _tables.read_rows(argument, data), circuit
        circuit.columns.check(self.table)

    def __len__(self) -> int:
        return len(self.table.cells)

    def blocks(self, indices: Any, most: int) -> Iterator[tuple[Any, np.ndarray]]:
        """Every block is filled up with missing rows to one size, so that it is compiled once."""
        size = -(-most // -(-most // BLOCK_ROWS))
        for first in range(0, len(indices), size):
            chosen = indices[first : first + size]
            x = self.start.columns.encode(self.table.cells[chosen], self.start.dtype)
            yield chosen, np.pad(x, [(0, size - len(x)), (0, 0)], constant_values=np.nan)

    def total(self, indices: Any, x: np.ndarray, log_probs: Array) -> float:
        total = np.asarray(log_probs).sum(dtype=float)
        if total == -np.inf and (impossible := self.start.log_prob(x) == -np.inf).any():
            raise ValueError(
                f"{self.table.argument}[{indices[int(impossible.argmax())]}] is impossible under "
                f"this circuit, and fit leaves a zero weight at zero. Drop the row, or start "
                f"from positive weights."
            )
        return float(total)

    def score(self, circuit: Circuit) -> float:
        blocks = self.blocks(range(len(self)), len(self))
        return sum(self.total(rows, x, circuit.log_prob(x)) for rows, x in blocks) / len(self)


def _update(method: Any, rows: _Rows, step_size: Any, smoothing: Any, min_std: Any) -> Any:
    if hasattr(method, "init") and hasattr(method, "update"):
        for name, value in [("step_size", step_size), ("smoothing", smoothing)]:
            if value is not None:
                raise ValueError(f"{name} is for EM, and would be ignored by an optimiser.")
        return GradientDescent(float(len(rows)), method)
    if not isinstance(method, str):
        raise TypeError(
            f"method must be a name, or an optimiser such as optax.adam(0.1); got {method!r}."
        )
    checks.check_choice("method", method, _SMOOTHING)
    smoothing = checks.check_number(
        "smoothing", _SMOOTHING[method] if smoothing is None else smoothing, 0
    )
    columns = rows.start.columns
    stds = _tables.moments(rows.table, columns)[1] if None in columns.num_values else np.ones(1)
    floors = jnp.asarray(checks.check_number("min_std", min_std, 1e-12) * stds, rows.start.dtype)
    return ExpectationMaximisation(smoothing, floors, is_hard=method == "hard")


def _rates(step_size: Any, num_batches: int) -> Iterator[float]:
    for step in itertools.count():
        if step_size is None:  # It decays, until the average reaches back over a whole epoch.
            yield max((1.5 + step / 100) ** -0.8, 1 / num_batches)
        else:
            rate = step_size(step) if callable(step_size) else step_size
            yield checks.check_number("step_size", rate, 0, 1)


def _epochs(
    circuit: Circuit, rows: _Rows, update: Any, num_batches: int, rates: Iterator[float], key: Array
) -> Callable[[Callable[[], None]], tuple[Circuit, float]]:
    """Returns a function that runs the next epoch, and gives the circuit and its training score."""
    rng, state = _starts.generator(key), update.start(circuit)
    order: Any = range(len(rows)) if num_batches == 1 else np.arange(len(rows), dtype=np.uint32)

    def run(on_step: Callable[[], None]) -> tuple[Circuit, float]:
        nonlocal circuit, state
        if num_batches > 1:
            rng.shuffle(order)
        score = 0.0
        unread: deque[Any] = deque()  # To read a result at once would leave the device idle.
        for batch in (order[first::num_batches] for first in range(num_batches)):
            total = None
            for indices, x in rows.blocks(batch, len(order[::num_batches])):
                log_probs, part = update.gather(circuit, x)
                total = part if total is None else jax.tree.map(jnp.add, total, part)
                unread.append((indices, x, log_probs))
                score += rows.total(*unread.popleft()) if len(unread) > _BLOCKS_AHEAD else 0
            summary = Batch(total, len(rows) / len(batch), x if len(x) >= len(batch) else None)
            circuit, state = update.apply(circuit, state, summary, next(rates))
            on_step()
        return circuit, (score + sum(rows.total(*block) for block in unread)) / len(rows)

    return run


def _has_diverged(circuit: Circuit) -> bool:
    return not all((np.asarray(weights) < np.inf).all() for weights in jax.tree.leaves(circuit))
