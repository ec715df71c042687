"""What a circuit knows of its columns, and the map between cells and what its leaves see.

Cells are numbers: a quantity in its own units, a time in seconds, a category that is a number as
that number, and one that is text as its position. Leaves see scores and codes, with NaN for a gap.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from branchax._base import checks
from branchax.circuits import _cells
from branchax.circuits._cells import Content
from branchax.circuits._frames import FrameType
from branchax.circuits._scales import Scale
from branchax.circuits._tables import Names, Table

MOST_VALUES = 1 << 24  # Categories travel as floats, and float32 counts no further.


@dataclasses.dataclass(frozen=True)
class Codes:
    """Categories numbered from 0. A negative number is a gap, and any other value an error."""

    num_values: int

    @property
    def labels(self) -> range:
        return range(self.num_values)

    def __str__(self) -> str:
        return f"codes 0 to {self.num_values - 1}"


@dataclasses.dataclass(frozen=True)
class Categories:
    """Categories by their labels. Any other label tells nothing about the rest of its row."""

    labels: tuple[Any, ...]
    log_unseen: float  # The log-probability of a label that is not among these.
    may_be_codes: bool = False  # If so, a negative number may be meant as a gap.

    @property
    def num_values(self) -> int:
        return len(self.labels)

    @property
    def is_text(self) -> bool:
        return isinstance(self.labels[0], str)

    def __str__(self) -> str:
        shown = ", ".join(map(repr, self.labels[:6])) + ", ..." * (len(self.labels) > 6)
        return f"{len(self.labels):,} categories: {shown}"


@dataclasses.dataclass(frozen=True)
class Quantity:
    """Values that have an order. Without a scale, the leaves see them as they are."""

    scale: Scale | None = None
    content: Content = "numbers"
    num_values = None

    def __str__(self) -> str:
        scale = self.scale or Scale(spread=0)
        words: str = self.content
        if words == "numbers":
            words = "whole numbers" if scale.step else "real numbers"
        for word, bound in ("from", scale.low), ("up to", scale.high):
            if math.isfinite(bound) and self.content == "numbers":
                words += f" {word} {bound:.12g}"
            elif math.isfinite(bound):
                words += f" {word} {_cells.as_times(np.array(bound), self.content).item()}"
        return words + ", on a log-like scale" * (scale.spread > 0.1)


Column = Codes | Categories | Quantity


def _on_host_or_device(method: Callable) -> Callable:
    """Runs a method of `Columns` in NumPy on host data, and else as one compiled function."""

    def on_rows(columns: "Columns", *arrays: Any) -> Any:
        rows = (array.reshape(-1, len(columns)) for array in arrays)
        return method(columns, *rows).reshape(arrays[0].shape)

    compiled = jax.jit(on_rows, static_argnums=0)

    @functools.wraps(method)
    def run(columns: "Columns", *arrays: Any) -> Any:
        is_on_host = all(isinstance(array, np.ndarray) for array in arrays)
        return (on_rows if is_on_host else compiled)(columns, *arrays)

    return run


@dataclasses.dataclass(frozen=True, repr=False)
class Columns:
    """How a circuit reads each column. Index it by name or position, or print it."""

    kinds: tuple[Column, ...]
    names: Names = None
    frame: FrameType | None = None  # That of the table that the circuit was built from.

    def __len__(self) -> int:
        return len(self.kinds)

    def __iter__(self) -> Iterator[Column]:
        return iter(self.kinds)

    def __getitem__(self, column: int | str) -> Column:
        return self.kinds[position(column, self.names, len(self), "The index")]

    def __hash__(self) -> int:
        return hash(len(self))  # jit asks at every call, and compares on a match.

    def __repr__(self) -> str:
        names = [checks.printable(str(name)) for name in self.names or range(len(self))]
        width = max(map(len, names))
        return "\n".join(f"  {name:{width}}  {kind}" for name, kind in zip(names, self))

    def describe(self, variable: int) -> str:
        return f"column {self.names[variable]!r}" if self.names else f"column {variable}"

    @functools.cached_property
    def num_values(self) -> tuple[int | None, ...]:
        return tuple(kind.num_values for kind in self)

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """The numbers of values, with 0 for a quantity."""
        return np.array([count or 0 for count in self.num_values], np.int32)

    @functools.cached_property
    def encoded(self) -> "Columns":
        """The columns that `encode` gives. Tables that share them can share compiled code."""
        return Columns(tuple(Codes(count) if count else Quantity() for count in self.num_values))

    @functools.cached_property
    def is_encoded(self) -> bool:
        """Whether the leaves see the cells as they are."""
        return self.kinds == self.encoded.kinds

    @functools.cached_property
    def scales(self) -> Scale | None:
        """The quantities' scales as `[1, V]` arrays, if they have any: all do, or none."""
        scales = [getattr(kind, "scale", None) for kind in self]
        if not any(scales):
            return None
        return Scale(*np.array([scale or Scale() for scale in scales], float).T[:, None])

    @functools.cached_property
    def category_cells(self) -> np.ndarray:
        """`[V, C]`: the cell that stands for each code."""
        cells = np.tile(np.arange(self.counts.max(), dtype=float), (len(self), 1))
        for row, kind in zip(cells, self):
            if isinstance(kind, Categories) and not kind.is_text:
                row[: kind.num_values] = kind.labels
        return cells

    def centred(self) -> tuple["Columns", np.ndarray]:
        """Returns the columns for cells from which the `[1, V]` centres are taken, and those."""

        def moved(kind: Column) -> Column:
            if not isinstance(kind, Quantity) or (scale := kind.scale) is None:
                return kind
            low, high = scale.low - scale.centre, scale.high - scale.centre
            return Quantity(scale._replace(centre=0.0, low=low, high=high, step=0.0))

        centres = np.zeros((1, len(self))) if self.scales is None else self.scales.centre
        return Columns(tuple(map(moved, self))), centres

    def per_column(self, function: Callable[[Any], Any]) -> np.ndarray:
        """Returns `[1, V]` results."""
        return np.array([[function(kind) for kind in self]])

    @functools.cached_property
    def _has_codes(self) -> np.ndarray:
        return self.per_column(lambda kind: isinstance(kind, Codes))

    @functools.cached_property
    def _has_labels(self) -> np.ndarray:
        return self.per_column(lambda kind: isinstance(kind, Categories))

    @functools.cached_property
    def may_be_codes(self) -> np.ndarray:
        return self.per_column(lambda kind: getattr(kind, "may_be_codes", False))

    @functools.cached_property
    def _code_table(self) -> tuple[np.ndarray, np.ndarray]:
        """The cells of all labels in order, and `[V, cells]`: each one's code, or NaN."""
        variables = np.flatnonzero(self._has_labels)
        own = [self.category_cells[v, : self.counts[v]] for v in variables]
        cells = np.unique(np.concatenate(own))
        codes = np.full((len(self), len(cells)), np.nan, np.float32)
        for variable, labels in zip(variables, own):
            codes[variable, np.searchsorted(cells, labels)] = np.arange(len(labels))
        return cells, codes

    def invalid(self, rows: Any) -> Any:
        """Whether each cell of `[B, V]` is infinite, or is not one of its column's codes."""
        xp, counts = rows.__array_namespace__(), self.counts[None]
        if not jnp.issubdtype(rows.dtype, jnp.floating):
            return self._has_codes & (rows >= counts)
        rows = rows.astype(np.float32) if rows.dtype.itemsize < 4 else rows
        not_a_code = (rows >= counts.astype(rows.dtype)) | (xp.floor(rows) < rows)
        is_infinite = xp.abs(rows) > np.finfo(jnp.result_type(float)).max
        return is_infinite | (self._has_codes & not_a_code)

    @_on_host_or_device
    def gaps(self, cells: Any) -> Any:
        """Whether each cell is missing."""
        return (cells != cells) | ((self._has_codes | self.may_be_codes) & (cells < 0))

    @_on_host_or_device
    def encode(self, cells: Any) -> Any:
        """Returns floats for the leaves, with NaN for a gap or an unseen label."""
        xp, values = cells.__array_namespace__(), self._floats(cells)
        if self.scales is not None:
            values = xp.where(self.counts[None] == 0, self.scales.to_scores(values), values)
        if self._has_labels.any():
            values = xp.where(self._has_labels, self._look_up(values), values)
        is_gap = self.gaps(cells) & ~(self._has_codes & (xp.floor(values) < values))
        return xp.where(is_gap, np.nan, values)

    @_on_host_or_device
    def log_factors(self, cells: Any) -> Any:
        """Returns what each cell adds to the log-probability that the leaves give."""
        xp, values = cells.__array_namespace__(), self._floats(cells)
        factors = xp.zeros_like(values)
        if self.scales is not None:
            factors = xp.where(self.counts[None] == 0, self.scales.log_slope(values), 0)
        if self._has_labels.any():
            log_unseen = self.per_column(lambda kind: getattr(kind, "log_unseen", 0.0))
            factors += xp.where(xp.isnan(self._look_up(values)), log_unseen, 0)
        return xp.where(self.gaps(cells), 0, factors)

    @_on_host_or_device
    def decode(self, encoded: Any) -> Any:
        """The inverse of `encode`. Quantities are rounded and clipped to what they can be."""
        xp, values = encoded.__array_namespace__(), self._floats(encoded)
        if self.scales is not None:
            values = xp.where(self.counts[None] == 0, self.scales.to_values(values), values)
        if self._has_labels.any():
            codes = xp.where(self._has_labels, values, 0).astype(np.int32)
            labels = xp.asarray(self.category_cells)[np.arange(len(self))[None], codes]
            values = xp.where(self._has_labels, labels, values)
        return xp.where(xp.isnan(encoded), np.nan, values)

    def _floats(self, cells: Any) -> Any:
        """Puts 0 for NaN, which would reach the derivatives."""
        xp = cells.__array_namespace__()
        dtype = float if xp is np else jnp.result_type(cells.dtype, float, np.float32)
        return xp.where(cells != cells, 0, cells.astype(dtype))

    def _look_up(self, values: Any) -> Any:
        xp = values.__array_namespace__()
        cells, codes = map(xp.asarray, self._code_table)
        cells = cells.astype(values.dtype)
        places = xp.minimum(xp.searchsorted(cells, values), len(cells) - 1)
        return xp.where(cells[places] == values, codes[np.arange(len(self))[None], places], np.nan)


def position(label: int | str, names: Names, count: int, argument: str) -> int:
    """Returns the position of a column that is given by its name, or else by its position."""
    if names and str(label) in names:
        return names.index(str(label))
    if label in range(count):
        return int(label)
    raise ValueError(f"{argument} names {label!r}, which is not a column of the table.")


def moments(table: Table, columns: Columns) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each encoded column's number of cells, mean, and standard deviation above 0."""

    def total(function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        return sum(np.nansum(function(columns.encode(rows)), 0) for _, rows in table.blocks())  # type: ignore[return-value]

    count = np.maximum(total(np.isfinite), 1)
    mean = total(lambda values: values) / count
    std = np.sqrt(total(lambda values: (values - mean) ** 2) / count)
    is_constant = std <= 1e-12 * np.abs(mean)
    return count, mean, np.where(is_constant, np.maximum(np.abs(mean), 1), std)
