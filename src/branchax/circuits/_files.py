"""Saving a circuit's structure and weights."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from branchax._base import checks, store
from branchax.circuits import _tables
from branchax.circuits._circuit import Circuit, check_circuit
from branchax.circuits._layers import Layers
from branchax.circuits._leaves import CategoricalLeaves, GaussianLeaves, Leaves
from branchax.circuits._parts import bottom_up, take_apart
from branchax.circuits._scopes import check_scopes
from branchax.circuits._static import Indices
from branchax.circuits._tables import Columns


def save(path: store.StrPath, circuit: Circuit) -> None:
    """Writes one safetensors file, whole or not at all. It replaces any file at `path`."""
    check_circuit("circuit", circuit)
    _check(circuit)
    arrays = {}
    for section, groups in [("leaves", circuit.leaves), ("stacks", circuit.stacks)]:
        for index, group in enumerate(groups):
            for field, value in vars(group).items():
                array = value.array if isinstance(value, Indices) else np.asarray(value)
                arrays[f"{section}.{index}.{field}"] = array
    details = {"num_values": circuit.num_values, "names": circuit.names}
    store.save(path, "circuit", arrays, details)


def load(path: store.StrPath) -> Circuit:
    """Reads a circuit, and checks it as it would a hand-built one."""
    arrays, details = store.load(path, "circuit")

    def groups(section: str) -> list[dict[str, np.ndarray]]:
        fields: dict[int, dict[str, np.ndarray]] = {}
        for name, array in arrays.items():
            if name.startswith(f"{section}."):
                _, index, field = name.split(".")
                fields.setdefault(int(index), {})[field] = array
        return [fields[index] for index in range(len(fields))]

    with store.reading(path):
        names = details["names"] and tuple(map(str, details["names"]))
        columns = _tables.declared_columns(details["num_values"], names)
        leaves = tuple(_leaves(**fields) for fields in groups("leaves"))
        circuit = Circuit(leaves, tuple(_stack(**fields) for fields in groups("stacks")), columns)
        circuit = jax.tree.map(_as_computed, circuit)
        _check(circuit)
    return jax.tree.map(jnp.asarray, circuit)


def _as_computed(weights: np.ndarray) -> np.ndarray:
    """Casts before the checks, so that they see a float64 weight that float32 cannot hold."""
    with np.errstate(over="ignore"):
        return weights if weights.dtype == "float32" else weights.astype(jnp.result_type(float))


def _leaves(variables: np.ndarray, **fields: Any) -> Leaves:
    if "mean" in fields:
        return GaussianLeaves(fields["mean"], fields["log_std"], Indices.of(variables))
    return CategoricalLeaves(
        fields["logits"], Indices.of(variables), Indices.of(fields["num_values"])
    )


def _stack(logits: Any, input_widths: np.ndarray, **indices: np.ndarray) -> Layers:
    wiring = {name: Indices.of(values) for name, values in indices.items()}
    return Layers(logits, tuple(map(operator.index, input_widths)), **wiring)


def _check(circuit: Circuit) -> None:
    """The passes trust every index and size, so each is held against the arrays themselves."""
    for name, weights in checks.named_leaves("circuit", circuit):
        _require(
            weights.size > 0 and (np.asarray(weights) < np.inf).all(),
            f"{name} is empty, NaN or inf",
        )
    widths: list[int] = []  # Of each slot, or 0 if it may not be a child.
    for group in circuit.leaves:
        _check_leaves(group, circuit.columns)
        widths += [group.width] * len(group.variables.array)
    for stack in circuit.stacks:
        widths += np.where(np.append(stack.continues[1:], False), 0, stack.width).tolist()
        _check_stack(stack, np.array(widths))
    _require(len(circuit.stacks) > 0 and widths[-1] == 1, "the root is not one sum")
    num_variables = check_scopes(bottom_up(take_apart(circuit)), lambda _: "A layer")
    _require(num_variables == len(circuit.columns), "a variable has no leaf")
    _require(num_variables == len(circuit.names or circuit.columns), "a column has no name")


def _check_leaves(group: Leaves, columns: Columns) -> None:
    variables = group.variables.array
    _require(((variables >= 0) & (variables < len(columns))).all(), "a leaf has no variable")
    counts = columns.counts[variables]
    if isinstance(group, GaussianLeaves):
        for field in group.mean, group.log_std:
            checks.check_shape("A Gaussian leaf's weights", field, [len(counts), group.width])
            _require(np.isfinite(field).all(), "a Gaussian leaf's weights are not finite")
        _require(not counts.any(), "a categorical variable has a Gaussian leaf")
    else:
        checks.check_shape("A leaf's logits", group.logits, [len(counts), counts.max(), "K"])
        sizes = group.num_values.array
        _require(counts.all() and np.array_equal(counts, sizes), "a leaf has the wrong values")
        in_use = np.arange(counts.max())[:, None] < counts[:, None, None]
        is_possible = in_use & np.isfinite(group.logits)
        _require(is_possible.any(1).all(), "a leaf's probabilities are all zero")


def _check_stack(stack: Layers, widths: np.ndarray) -> None:
    children, bounds, regions = stack.children.array, stack.bounds.array, stack.regions.array
    count, num_inputs, sizes = len(regions), len(stack.input_widths), np.diff(bounds)
    checks.check_shape(
        "A stack's logits", stack.logits, [count, "K", math.prod(stack.input_widths)]
    )
    _require(regions[0] == 0 and set(np.diff(regions)) <= {0, 1}, "the regions are out of order")
    has_weight = np.isfinite(stack.logits).any(-1)
    has_weight = np.logical_or.reduceat(has_weight, np.flatnonzero(~stack.continues))
    _require(has_weight.all(), "a sum's weights are all zero")
    _require(len(sizes) == count * num_inputs > 0 and sizes.min() > 0, "a layer lacks an input")
    _require(bounds[0] == 0 and bounds[-1] == len(children), "the children are miscounted")
    readers = np.repeat(len(widths) - count + np.arange(len(sizes)) // num_inputs, sizes)
    _require(((children >= 0) & (children < readers)).all(), "a child comes after its parent")
    wanted = np.repeat(np.tile(stack.input_widths, count), sizes)
    _require((widths[children] == wanted).all(), "a child has the wrong width")


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(f"This is not a valid circuit: {fault}.")
