"""The ways to change a circuit's weights. Each sums something over rows, then takes a step."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from branchax.circuits import queries
from branchax.circuits.circuit import Circuit
from branchax.circuits.passes import Network
from branchax.circuits.static import pytree, static


def _sum_over_chunks(function: Callable, network: Network, x: Array) -> tuple[Array, Any]:
    """`function(rows)` gives a result for each row, and a pytree that is summed."""

    def add(total: Any, rows: Array) -> tuple[Any, Array]:
        by_row, part = function(rows)
        return jax.tree.map(jnp.add, total, part), by_row

    chunks, function = queries.in_chunks(network, x), jax.jit(function)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, chunks[0])[1])
    total, by_row = lax.scan(add, zeros, chunks)
    return jnp.where(queries.has_data(x), by_row.ravel()[: len(x)], 0), total


@pytree
class ExpectationMaximisation:
    """Stepwise EM (Cappé and Moulines, 2009). With a rate of 1 and all rows, it is plain EM.

    The running average of the statistics is kept as the weights, and the mass that they rest on.
    """

    smoothing: float
    min_std: Array
    is_hard: bool = static()

    def start(self, circuit: Circuit) -> list[Array]:
        """The starting weights rest on one row, so a value that a batch lacks stays possible."""
        groups = circuit.leaves + circuit.stacks
        return [jnp.ones((len(jax.tree.leaves(g)[0]), g.width), circuit.dtype) for g in groups]

    @jax.jit
    def gather(self, circuit: Circuit, x: Array) -> tuple[Array, Any]:
        network = Network.of(circuit)
        statistics = queries.hard_statistics if self.is_hard else queries.expected_statistics
        return _sum_over_chunks(functools.partial(statistics, network), network, x)

    @jax.jit
    def apply(
        self, circuit: Circuit, masses: Any, total: Any, scale: Any, rate: Any
    ) -> tuple[Circuit, Any]:
        """`scale` turns the batch's total into an estimate of the whole table's."""
        refitted = [
            group.normalised().refit(
                (1 - rate) * mass, rate * scale * part, rate * self.smoothing, self.min_std
            )
            for group, mass, part in zip(circuit.leaves + circuit.stacks, masses, total)
        ]
        (groups, masses), count = zip(*refitted), len(circuit.leaves)
        return Circuit(groups[:count], groups[count:], circuit.columns), list(masses)


@pytree
class GradientDescent:
    """Minimises the mean negative log-likelihood."""

    num_rows: float
    optimizer: optax.GradientTransformation = static()

    def start(self, circuit: Circuit) -> Any:
        return self.optimizer.init(_finite(circuit))

    @jax.jit
    def gather(self, circuit: Circuit, x: Array) -> tuple[Array, Any]:
        network, to_circuit = jax.vjp(Network.of, circuit)

        def gradient(rows: Array) -> tuple[Array, Network]:
            result, to_network = jax.vjp(lambda network: queries.log_prob(network, rows), network)
            return result, to_network(queries.has_data(rows).astype(result.dtype))[0]

        by_row, total = _sum_over_chunks(gradient, network, x)
        return by_row, to_circuit(total)[0]

    @jax.jit
    def apply(
        self, circuit: Circuit, state: Any, total: Any, scale: Any, _: Any
    ) -> tuple[Circuit, Any]:
        gradient = jax.tree.map(lambda part: -part * (scale / self.num_rows), total)
        updates, state = self.optimizer.update(gradient, state, _finite(circuit))
        return optax.apply_updates(circuit, updates), state


def _finite(circuit: Circuit) -> Circuit:
    """Weight decay would turn the logit of a zero weight into NaN."""
    return jax.tree.map(lambda weights: jnp.where(weights == -jnp.inf, 0, weights), circuit)
