"""The evaluator: one pass up a circuit, and two down it. Each is one loop for each stack."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from branchax.circuits._arithmetic import Logs, flat_at_zero, matmul, outer
from branchax.circuits._layers import Layers, Weights
from branchax.circuits._leaves import GaussianLeaves, Leaves, Units

Kept = TypeVar("Kept")


class Network(NamedTuple):
    """A normalised circuit, ready to run. The root is the first unit of the last slot."""

    leaves: tuple[Leaves, ...]
    stacks: tuple[Layers, ...]
    weights: tuple[Weights, ...]
    offsets: Float[Array, "V B"] | None = None  # Taken off each variable's log-densities.

    @classmethod
    def of(cls, circuit: Any) -> "Network":
        stacks = tuple(stack.normalised() for stack in circuit.stacks)
        leaves = tuple(group.normalised() for group in circuit.leaves)
        return cls(leaves, stacks, tuple(stack.weights() for stack in stacks))

    def centred_on(self, x: Array) -> "Network":
        """Divides each Gaussian cell's densities by their largest, which changes no conditional.

        An outlier's log-density is so large that it would round the rest of its row away.
        """
        offsets = jnp.full_like(x.T, -jnp.inf)
        for group in self.leaves:
            if isinstance(group, GaussianLeaves):
                peaks = lax.stop_gradient(group.log_likelihoods(x)).max(1)
                offsets = offsets.at[group.variables.array].max(peaks)
        return self._replace(offsets=jnp.where(offsets == -jnp.inf, 0, offsets))

    @property
    def width(self) -> int:
        return max(group.width for group in self.leaves + self.stacks)

    @property
    def starts(self) -> list[int]:
        """The first slot of each group of leaves, then of each stack; last, the number of slots."""
        indices = [group.variables for group in self.leaves] + [s.regions for s in self.stacks]
        return np.cumsum([0] + [len(each.array) for each in indices]).tolist()

    def at_leaves(self, slots: Array) -> list[Array]:
        return jnp.split(slots, self.starts[1 : len(self.leaves) + 1])[:-1]


class _Layer(NamedTuple):
    """What one turn of a stack's loop sees."""

    slot: Int[Array, ""]
    weights: Weights
    starts: Int[Array, "inputs"]
    stops: Int[Array, "inputs"]
    continues: Array | None  # None if no layer of the stack adds to the one before.


def _sweep(network: Network, step: Callable, state: Any, reverse: bool = False) -> tuple[Any, list]:
    """Scans `step(stack, state, layer)` over all layers."""
    outputs = []
    stacks = list(zip(network.stacks, network.weights, network.starts[len(network.leaves) :]))
    for stack, weights, start in reversed(stacks) if reverse else stacks:
        bounds, count = stack.bounds.array, len(stack.regions.array)
        layers: Any = (
            np.arange(start, start + count, dtype=np.int32),
            weights,
            bounds[:-1].reshape(count, -1),
            bounds[1:].reshape(count, -1),
            stack.continues if stack.continues.any() else None,
        )
        turn = functools.partial(step, stack)
        state, output = lax.scan(turn, state, _Layer(*layers), reverse=reverse)
        outputs.append(output)
    return state, outputs[::-1] if reverse else outputs


def _read(slots: Any, slot: Array, width: int) -> Any:
    def read(table: Array) -> Array:
        units = lax.dynamic_index_in_dim(table, slot, keepdims=False, allow_negative_indices=False)
        return units[:width]

    return jax.tree.map(read, slots)


def _write(slots: Any, slot: Array, value: Any) -> Any:
    def write(table: Array, units: Array) -> Array:
        return lax.dynamic_update_index_in_dim(table, units, slot, 0, allow_negative_indices=False)

    return jax.tree.map(write, slots, value)


def _child(stack: Layers, index: Array) -> Array:
    children = jnp.asarray(stack.children.array)
    return lax.dynamic_index_in_dim(children, index, keepdims=False, allow_negative_indices=False)


def _inputs(arithmetic: Logs, values: Any, stack: Layers, layer: _Layer) -> Iterator[Any]:
    sizes = np.diff(stack.bounds.array)
    fewest = min(int(sizes.min()), 8)
    for start, stop, width in zip(layer.starts, layer.stops, stack.input_widths):

        def times_child(index: Array, product: Any, width: int = width) -> Any:
            return arithmetic.times(product, _read(values, _child(stack, index), width))

        # As many children as every input has are multiplied in one kernel, the rest in a loop.
        product = _read(values, _child(stack, start), width)
        for offset in range(1, fewest):
            product = times_child(start + offset, product)
        if fewest < sizes.max():
            product = lax.fori_loop(start + fewest, stop, times_child, product)
        yield product


def _to_children(
    combine: Callable, slots: Array, stack: Layers, layer: _Layer, parts: Any
) -> Array:
    """Combines each input's part into the slots of all that input's children."""
    for start, stop, part in zip(layer.starts, layer.stops, parts):

        def give(index: Array, slots: Array, part: Array = part) -> Array:
            child = _child(stack, index)
            return _write(slots, child, combine(_read(slots, child, len(part)), part))

        slots = lax.fori_loop(start, stop, give, slots)
    return slots


def upward(arithmetic: Logs, network: Network, x: Array) -> tuple[Float[Array, "B"], Any]:
    """Returns the log of the root's value, and the values of all slots."""

    def with_room(width: int, *groups: Array) -> Array:
        table = jnp.concatenate([_padded(group, 1, width) for group in groups])
        return _padded(table, 0, network.starts[-1])

    def step(stack: Layers, values: Any, layer: _Layer) -> tuple[Any, None]:
        value = arithmetic.layer(layer.weights, list(_inputs(arithmetic, values, stack, layer)))
        if layer.continues is not None:
            before = _read(values, layer.slot - 1, stack.width)
            value = arithmetic.plus(value, before, layer.continues)
        return _write(values, layer.slot, value), None

    def at_leaves(group: Leaves) -> Any:
        units = arithmetic.leaves(group, x)
        if network.offsets is None or not isinstance(group, GaussianLeaves):
            return units
        return units - network.offsets[group.variables.array, None]

    leaves = map(at_leaves, network.leaves)
    values = jax.tree.map(with_room, arithmetic.widths(network.width), *leaves)
    weights = tuple(map(arithmetic.weights, network.weights))
    values, _ = _sweep(network._replace(weights=weights), step, values)
    return arithmetic.log(jax.tree.map(lambda table: table[-1, :1], values))[0], values


def _padded(table: Array, axis: int, size: int) -> Array:
    return jnp.pad(table, [(0, size - n if a == axis else 0) for a, n in enumerate(table.shape)])


class Flows(NamedTuple, Generic[Kept]):
    """For each row, the posterior probability that it passed through each unit and each edge.

    In a layer, that of edge (k, j) is `pulls[k] * weights.ratios[k, j] * terms[j]`.
    """

    leaves: list[Units]
    edges: list[Kept]  # For each stack, what was kept of its layers' pulls and terms.


def flows(
    arithmetic: Logs,
    network: Network,
    values: Any,
    at_root: Float[Array, "B"],
    keep: Callable[[Array, Array], Kept],
) -> Flows[Kept]:
    """Shares out the flow at the root. Each sum is redone, so that its shares add up to 1.

    `keep` gets each layer's pulls `[K, B]` and terms `[J, B]`, while they are in the cache.
    """

    def step(stack: Layers, slots: Array, layer: _Layer) -> tuple[Array, Any]:
        terms, log_scale = arithmetic.terms(list(_inputs(arithmetic, values, stack, layer)))
        ratios, log_peak = layer.weights
        sums, flow = matmul(ratios, terms), _read(slots, layer.slot, stack.width)
        if layer.continues is not None:
            before = arithmetic.log(_read(values, layer.slot - 1, stack.width))
            odds = flat_at_zero(jnp.log(sums)) + log_peak + log_scale - before
            odds = jnp.where(layer.continues & (flow != 0), odds, jnp.inf)
            earlier = _read(slots, layer.slot - 1, stack.width) + flow * jax.nn.sigmoid(-odds)
            slots, flow = _write(slots, layer.slot - 1, earlier), flow * jax.nn.sigmoid(odds)
        pulls = flow / jnp.where(sums == 0, 1, sums)
        shares = (matmul(ratios.T, pulls) * terms).reshape(*stack.input_widths, -1)
        axes = set(range(len(stack.input_widths)))
        parts = [shares.sum(tuple(axes - {axis})) for axis in sorted(axes)]
        return _to_children(jnp.add, slots, stack, layer, parts), keep(pulls, terms)

    slots = jnp.zeros_like(jax.tree.leaves(values)[0]).at[-1, 0].set(at_root)
    slots, edges = _sweep(network, step, slots, reverse=True)
    leaves = zip(network.at_leaves(slots), network.leaves)
    return Flows([flow[:, : group.width] for flow, group in leaves], edges)


class Path(NamedTuple):
    """For each row, one tree through the circuit. A unit is -1 where the tree does not pass."""

    leaves: list[Int[Array, "L B"]]  # Units.
    edges: list[tuple[Int[Array, "N B"], Int[Array, "N B"]]]  # Units and terms.


def descend(network: Network, log_values: Array, key: Array | None) -> Path:
    """At each sum, draws a term in proportion to its value, or takes the best if there is no key.

    A decomposable circuit reaches each slot at most once for a row, so a slot holds one unit.
    """

    def step(stack: Layers, slots: Array, layer: _Layer) -> tuple[Array, Any]:
        unit = _read(slots, layer.slot, 1)[0]
        terms = outer(jnp.add, list(_inputs(Logs(), log_values, stack, layer)))
        scores = layer.weights.log[unit].T + terms
        if layer.continues is not None:  # All earlier layers of the region are one more option.
            before = jnp.take_along_axis(
                _read(log_values, layer.slot - 1, stack.width), unit[None], 0
            )
            scores = jnp.concatenate([scores, jnp.where(layer.continues, before, -jnp.inf)])
        if key is not None:
            scores += jax.random.gumbel(
                jax.random.fold_in(key, layer.slot), scores.shape, scores.dtype
            )
        term = scores.argmax(0).astype(jnp.int32)
        is_taken = (unit >= 0) & (term < len(terms))
        if layer.continues is not None:
            passed = jnp.maximum(
                _read(slots, layer.slot - 1, 1), jnp.where(is_taken, -1, unit)[None]
            )
            slots = _write(slots, layer.slot - 1, passed)
        parts = [
            jnp.where(is_taken, i, -1)[None] for i in jnp.unravel_index(term, stack.input_widths)
        ]
        slots = _to_children(jnp.maximum, slots, stack, layer, parts)
        return slots, (jnp.where(is_taken, unit, -1), term)

    slots = jnp.full_like(log_values[:, :1], -1, jnp.int32).at[-1].set(0)
    slots, edges = _sweep(network, step, slots, reverse=True)
    return Path(network.at_leaves(slots[:, 0]), edges)
