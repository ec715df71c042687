"""Reading users' tables, and what a circuit knows of their columns."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from branchax._base import checks

Names = tuple[str, ...] | None
NumValues = int | Sequence[int | None] | Mapping[int | str, int | None] | None

MOST_VALUES = 1 << 24  # Categories travel as floats, and float32 counts no further.
_MOST_INFERRED_VALUES = 256
_BLOCK_CELLS = 1 << 18
_NUMBER_THEM = (
    "Number any categories from 0, as .astype('category').cat.codes does in pandas, and do so "
    "before you split the table."
)


class Table(NamedTuple):
    argument: str  # For messages.
    cells: Any  # Host data stays in NumPy, since JAX would round or wrap 64-bit values.
    labels: tuple[Any, ...] | None  # Those of a data frame.
    categories: Mapping[int, list[Any]] = {}  # Of the columns whose dtype declares them.

    @property
    def names(self) -> Names:
        """None for labels that only count the columns, as a data frame's do by default."""
        if self.labels is None or self.labels == tuple(range(len(self.labels))):
            return None
        return tuple(map(str, self.labels))

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yields a few rows at a time, and the first one's index, so that no copy is large."""
        rows = np.asarray(self.cells).reshape(-1, self.cells.shape[-1])
        size = max(_BLOCK_CELLS // rows.shape[1], 1)
        return ((start, rows[start : start + size]) for start in range(0, len(rows), size))


def read(argument: str, data: Any) -> Table:
    """Takes an array, nested lists, a data frame, or one row of a data frame."""
    if hasattr(data, "columns") and hasattr(data, "to_numpy"):
        return _read_frame(argument, data)
    if hasattr(data, "index") and hasattr(data, "to_numpy"):
        return Table(argument, _numbers(argument, data.to_numpy()), tuple(data.index))
    if isinstance(data, Mapping):
        raise TypeError(f"{argument} must be an array, lists or a data frame, got a dict.")
    if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(data)):
        data = jax.tree.map(lambda x: np.nan if x is None else x, data, is_leaf=lambda x: x is None)
        return Table(argument, _numbers(argument, jnp.asarray(data)), None)
    if isinstance(data, np.ma.MaskedArray):
        data = np.ma.filled(data.astype(float), np.nan)
    try:
        cells = np.asarray(data)
    except ValueError:
        raise ValueError(f"{argument} must have the same number of cells in each row.") from None
    return Table(argument, _numbers(argument, cells), None)


def read_rows(argument: str, data: Any) -> Table:
    """As `read`, for a table to learn from."""
    table = read(argument, data)
    if not checks.is_concrete(table.cells):
        raise TypeError(f"{argument} is read on the host, so call this outside jax.jit and vmap.")
    if table.cells.size == 0:
        raise ValueError(f"{argument} is empty: its shape is {list(table.cells.shape)}.")
    checks.check_shape(argument, table.cells, ["rows", "columns"])
    return table._replace(cells=np.asarray(table.cells))


def _read_frame(argument: str, frame: Any) -> Table:
    labels = list(frame.columns)
    if len(set(labels)) < len(labels):
        twice = next(label for label in labels if labels.count(label) > 1)
        raise ValueError(f"{argument} has two columns named {twice!r}. Rename one.")
    columns = [
        _numbers(f"Column {label!r} of {argument}", np.asarray(frame[label])) for label in labels
    ]
    cells = np.stack(columns, axis=1) if columns else np.empty((len(frame), 0))
    declared: list[Any] = [getattr(frame[label].dtype, "categories", None) for label in labels]
    categories = {v: list(each) for v, each in enumerate(declared) if hasattr(each, "tolist")}
    return Table(argument, cells, tuple(labels), categories)


def _numbers(subject: str, cells: Any) -> Any:
    def refusal(got: object) -> TypeError:
        return TypeError(f"{subject} must hold numbers, got {got}. {_NUMBER_THEM}")

    def number(cell: Any) -> float:
        if cell is None or type(cell).__name__ == "NAType":  # pandas has its own NA.
            return np.nan
        if isinstance(cell, str) or not hasattr(cell, "__float__"):
            raise refusal(repr(cell))
        return float(cell)

    if cells.dtype == object:
        return np.fromiter(map(number, cells.flat), float, cells.size).reshape(cells.shape)
    # Not by `issubdtype` alone: NumPy counts durations as integers, and a missing one as -2**63.
    if jnp.issubdtype(cells.dtype, jnp.floating) or getattr(cells.dtype, "kind", "?") in "biu":
        return cells
    raise refusal(cells.dtype)


@dataclasses.dataclass(frozen=True)
class Columns:
    num_values: tuple[int | None, ...]  # None for a Gaussian column.
    names: Names = None

    def __len__(self) -> int:
        return len(self.num_values)

    @property
    def counts(self) -> np.ndarray:
        """The numbers of values, with 0 for a Gaussian column."""
        return np.array([count or 0 for count in self.num_values], np.int32)

    def check(self, table: Table) -> Any:
        """Returns the cells, or raises on a fault that can be seen now."""
        argument, cells, *_ = table
        if cells.shape[-1:] != (len(self),):
            raise ValueError(
                f"{argument} must have {len(self)} columns, one for each variable of the circuit; "
                f"got shape {list(cells.shape)}."
            )
        if table.labels is not None:
            self._check_order(table)
        for start, block in table.blocks() if checks.is_concrete(cells) else ():
            if (invalid := self.invalid(block)).any():
                row, variable = np.argwhere(invalid)[0]
                place = *np.unravel_index(start + row, cells.shape[:-1]), variable
                cell = f"{argument}[{', '.join(map(str, place))}] is {block[row, variable]}"
                raise ValueError(f"{cell}, but {self._rule(variable)}")
        return cells

    def _check_order(self, table: Table) -> None:
        """Labels that only count go with any names, except the same numbers in another order."""
        counting = tuple(map(str, range(len(self))))
        given, own = table.names or counting, self.names or counting
        if given != own and (counting not in (given, own) or set(given) == set(own)):
            v = next(v for v in range(len(self)) if given[v] != own[v])
            raise ValueError(
                f"Column {v} of {table.argument} is {given[v]!r}, but the circuit's is {own[v]!r}. "
                f"Order the columns as when it was built, or pass .to_numpy() if they are."
            )

    def invalid(self, cells: Any) -> Any:
        xp, counts = cells.__array_namespace__(), self._like(cells, self.counts)
        if not jnp.issubdtype(cells.dtype, jnp.floating):
            return (counts > 0) & (cells >= counts)
        cells = cells.astype(np.float32) if cells.dtype.itemsize < 4 else cells
        not_a_category = (cells >= counts.astype(cells.dtype)) | (xp.floor(cells) < cells)
        return (xp.abs(cells) > np.finfo(jnp.result_type(float)).max) | (
            (counts > 0) & not_a_category
        )

    def encode(self, cells: Any, dtype: Any) -> Any:
        """Returns floats in which every missing cell is NaN."""
        values, is_category = cells.astype(dtype), self._like(cells, self.counts > 0)
        return cells.__array_namespace__().where(is_category & (values < 0), np.nan, values)

    def _like(self, cells: Any, per_column: np.ndarray) -> np.ndarray:
        return np.array(per_column, ndmin=cells.ndim)

    def _rule(self, variable: int) -> str:
        column, count = _label(self.names, variable), self.num_values[variable]
        if count is None:
            return f"{column} takes finite {jnp.result_type(float)} numbers, or NaN if missing."
        return (
            f"{column} takes whole numbers from 0 to {count - 1}, or NaN or a negative one if "
            f"missing. To allow other values, set num_values when you build the circuit."
        )


def _label(names: Names, variable: int) -> str:
    return f"column {names[variable]!r}" if names else f"column {variable}"


def declared_columns(num_values: Sequence[int | None], names: Names = None) -> Columns:
    counts = [
        None if count is None else checks.check_count(f"num_values[{v}]", count, 1)
        for v, count in enumerate(num_values)
    ]
    if not counts:
        raise ValueError("num_values is empty, but a circuit needs at least one variable.")
    if (most := max(count or 0 for count in counts)) > MOST_VALUES:
        raise ValueError(f"num_values must be at most {MOST_VALUES:,}, got {most:,}.")
    return Columns(tuple(counts), names)


def columns_of(table: Table, num_values: NumValues) -> Columns:
    """Takes the columns' kinds from `num_values` where it gives them, and else from the data."""
    width = table.cells.shape[1]
    if num_values is None or hasattr(num_values, "items"):  # A pandas Series has labels too.
        pairs = () if num_values is None else num_values.items()
        given = {_position(table, label): count for label, count in pairs}
        counts: Any = [given[v] if v in given else _infer(table, v) for v in range(width)]
    else:
        counts = num_values if np.array(num_values, object).ndim else [num_values] * width
    if len(counts) != width:
        raise ValueError(
            f"num_values must have an entry for each of the {width} columns of "
            f"{table.argument}, got {len(counts)}."
        )
    columns = declared_columns(counts, table.names)
    columns.check(table)
    return columns


def _position(table: Table, label: int | str) -> int:
    if table.names and str(label) in table.names:
        return table.names.index(str(label))
    if label in range(table.cells.shape[1]):
        return int(label)
    raise ValueError(f"num_values names {label!r}, which is not a column of {table.argument}.")


def _infer(table: Table, variable: int) -> int | None:
    if (categories := table.categories.get(variable)) is not None:
        if set(categories) != set(range(len(categories))):
            column = _label(table.names, variable)
            raise ValueError(
                f"The categories of {column} of {table.argument} start {categories[:4]}, and are "
                f"not 0 to {len(categories) - 1}. {_NUMBER_THEM}"
            )
        return max(len(categories), 2)
    values = np.unique(table.cells[:, variable]).astype(float)
    values = values[np.isfinite(values)]
    if (np.floor(values) < values).any():
        return None
    if (values < 0).sum() > 1 or (values >= _MOST_INFERRED_VALUES).any():
        label = table.names[variable] if table.names else variable
        raise ValueError(
            f"Column {label!r} of {table.argument} holds whole numbers from {values[0]:.0f} to "
            f"{values[-1]:.0f}, which may or may not be categories. Pass num_values="
            f"{{{label!r}: None}} if they are quantities, or else their number in place of None."
        )
    return int(values.max(initial=1)) + 1


def moments(table: Table, columns: Columns) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation over its observed cells. The latter is never 0."""

    def average(function: Any) -> np.ndarray:
        total = count = np.zeros(len(columns))
        for _, block in table.blocks():
            values = function(columns.encode(block, float))
            total, count = total + np.nansum(values, 0), count + (~np.isnan(values)).sum(0)
        return total / np.maximum(count, 1)

    mean = average(lambda values: values)
    std = np.sqrt(average(lambda values: (values - mean) ** 2))
    is_constant = std <= 1e-12 * np.abs(mean)
    return mean, np.where(is_constant, np.maximum(np.abs(mean), 1), std)
