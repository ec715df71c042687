"""Hidden Chow-Liu trees: Liu and Van den Broeck, "Tractable Regularization of Probabilistic
Circuits" (2021). Each variable depends on a latent one, and those form the data's Chow-Liu tree.
"""

from typing import Any

import numpy as np
from jax import Array
from scipy.sparse import csgraph
from scipy.special import xlogy

from branchax._base import checks
from branchax.circuits import _tables
from branchax.circuits._circuit import Circuit
from branchax.circuits._parts import Part, Region, assemble
from branchax.circuits._starts import Start
from branchax.circuits._tables import Columns, NumValues, Table

_MOST_BINS = 8
_SAMPLED_ROWS = 10_000  # For the bins' edges.


def hidden_chow_liu(
    data: Any, *, key: Array, num_latents: int = 32, num_values: NumValues = None
) -> Circuit:
    """Learns a structure from a table, gaps and all. Its weights are a start for `fit`.

    Args:
        data: `[rows, V]`.
        key: Draws the weights.
        num_latents: The number of states of each latent variable.
        num_values: Each column's number of values, or None for a Gaussian one: one number, a
            list, or a dict for some columns, by name or position. Any other column is Gaussian
            if it has a fraction, and categorical if it has whole numbers below 256.
    """
    width = checks.check_count("num_latents", num_latents, 1)
    table = _tables.read_rows("data", data)
    columns = _tables.columns_of(table, num_values)
    start = Start(key, columns, table)
    order, parents = _spanning_tree(mutual_information(table, columns))
    # State k of every latent starts near the same row, and tends to hand itself on. EM then
    # starts from a clustering of the whole table, and ends far higher than from random weights.
    rows = table.cells[start.rng.choice(len(table.cells), width, replace=width > len(table.cells))]
    examples = columns.encode(rows, float).T
    factors: list[list[Part]] = [[start.leaf_near(v, cells)] for v, cells in enumerate(examples)]
    for variable in order[:0:-1]:
        # A categorical tip needs no latent of its own: a mixture of categoricals is one too.
        if len(factors[variable]) == 1 and columns.num_values[variable]:
            factors[parents[variable]] += factors[variable]
        else:
            logits = np.log(5 * width) * np.eye(width) + start.rng.normal(0, 0.5, (1, width, width))
            factors[parents[variable]].append(Region([[factors[variable]]], logits))
    return assemble(Region([[factors[order[0]]]], np.zeros((1, 1, width))), columns)


def mutual_information(table: Table, columns: Columns) -> np.ndarray:
    """Between all pairs of binned columns, each over the rows in which both are observed."""
    sample = columns.encode(table.cells[:: -(-len(table.cells) // _SAMPLED_ROWS)], float)
    edges = [_bin_edges(*column) for column in zip(sample.T, columns.num_values)]
    starts = np.cumsum([0] + [len(each) + 1 for each in edges])
    owners = np.repeat(np.arange(len(edges)), np.diff(starts))
    low = np.concatenate([[-np.inf, *each] for each in edges])[None]
    high = np.concatenate([[*each, np.inf] for each in edges])[None]
    joint = np.zeros((len(owners), len(owners)))
    for _, block in table.blocks():
        values = columns.encode(block, float)[:, owners]
        ones = ((low <= values) & (values < high)).astype(np.float32)
        joint += ones.T @ ones

    def total(counts: np.ndarray, *axes: int) -> np.ndarray:
        for axis in axes:
            counts = np.add.reduceat(counts, starts[:-1], axis, dtype=float)
        return counts

    marginal = total(joint, 1)
    rows, own = total(marginal, 0), total(xlogy(marginal, marginal), 0)
    information = total(xlogy(joint, joint), 0, 1) - own - own.T + xlogy(rows, rows)
    # Without Miller and Madow's correction, pairs that are seldom seen together would look best.
    freedom = np.maximum(total(marginal > 0, 0) - 1, 0)
    return (information - freedom * freedom.T / 2) / np.maximum(rows, 1)


def _bin_edges(values: np.ndarray, count: int | None) -> np.ndarray:
    if count is not None and count <= _MOST_BINS:
        return np.arange(1, count)
    seen = values[~np.isnan(values)]
    if len(distinct := np.unique(seen)) <= _MOST_BINS:
        return distinct[1:]
    # Each quantile's own value goes below the edge, so that a column of mostly zeros is split.
    return np.nextafter(np.unique(np.quantile(seen, np.arange(1, _MOST_BINS) / _MOST_BINS)), np.inf)


def _spanning_tree(information: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The variables from the root down, and each one's parent."""
    tree = csgraph.minimum_spanning_tree(np.triu(information.max() + 1 - information, 1))
    hub = ((tree + tree.T) > 0).sum(0).argmax()
    return csgraph.breadth_first_order(tree, hub, directed=False)
