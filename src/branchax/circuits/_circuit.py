"""A circuit, and the queries that users ask of it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Shaped

from branchax._base import checks
from branchax.circuits import _queries, _tables
from branchax.circuits._layers import Layers
from branchax.circuits._leaves import Leaves
from branchax.circuits._passes import Network
from branchax.circuits._queries import Posterior
from branchax.circuits._static import pytree, static
from branchax.circuits._tables import Columns


@pytree
class Circuit:
    """A smooth, decomposable probabilistic circuit over the V columns of a table.

    It is a pytree of unconstrained floats, normalised at each use; its structure is static. Every
    `x` is `[..., V]`: an array, lists or a data frame. NaN, or a negative category, is missing.
    A cell that is out of range raises; under `jit`, its row's result is NaN, or -1 for integers.
    """

    leaves: tuple[Leaves, ...]
    stacks: tuple[Layers, ...]
    columns: Columns = static()

    @property
    def num_values(self) -> tuple[int | None, ...]:
        """Each variable's number of values, or None if it is Gaussian."""
        return self.columns.num_values

    @property
    def names(self) -> tuple[str, ...] | None:
        """The columns' names, if the circuit was built from a data frame."""
        return self.columns.names

    @property
    def dtype(self) -> Any:
        return self.stacks[0].logits.dtype

    def log_prob(self, x: Any, *, given: Any = None) -> Float[Array, "*rows"]:
        """The log-probability, or log-density, of the observed cells of each row.

        With `given`, which broadcasts against `x`, it is conditional on the cells observed there:
        -inf where the two disagree, and NaN where `given` is impossible.
        """
        if given is None:
            return _log_prob(self, self._read("x", x))
        x, given = self._read("x", x), self._read("given", given)
        if any(a != b and 1 not in (a, b) for a, b in zip(x.shape[::-1], given.shape[::-1])):
            raise ValueError(
                f"given must be one row, or one for each row of x; "
                f"got shapes {list(given.shape)} and {list(x.shape)}."
            )
        return _conditional(self, x, given)

    def posterior(self, x: Any) -> Posterior:
        """Every variable's distribution given its row's observed cells; NaN if those cannot be."""
        return _posterior(self, self._read("x", x))

    def mpe(self, x: Any) -> Shaped[Array, "*rows V"]:
        """Fills the missing cells by max-product.

        That gives the most probable completion if at most one input of each sum is nonzero for
        any complete row. Otherwise it is the best completion together with the hidden choices.
        """
        return _complete(self, self._read("x", x), None)

    def impute(self, x: Any, *, key: Array) -> Shaped[Array, "*rows V"]:
        """Draws the missing cells of each row jointly, given its other cells."""
        return _complete(self, self._read("x", x), checks.check_key("key", key))

    def sample(self, n: int, *, key: Array) -> Shaped[Array, "n V"]:
        """Draws `n` rows: integers if every variable is categorical, and else floats."""
        shape = checks.check_count("n", n), len(self.columns)
        nothing = jnp.full(shape, jnp.nan) if None in self.num_values else jnp.full(shape, -1)
        return _complete(self, nothing, checks.check_key("key", key))

    def _read(self, argument: str, x: Any) -> Array:
        """Checks a table, and leaves no 64-bit integer in it that JAX would wrap."""
        cells = self.columns.check(_tables.read(argument, x))
        if None in self.num_values:
            return cells.astype(self.dtype)
        return cells.clip(-1) if cells.dtype == "int64" else cells

    def __repr__(self) -> str:
        layers = sum(len(stack.regions.array) for stack in self.stacks)
        weights = sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(self))
        return f"Circuit({len(self.columns)} variables, {layers:,} layers, {weights:,} weights)"


def check_circuit(name: str, value: Any) -> None:
    """Checks that it is one circuit, whose weights can be read now."""
    if not isinstance(value, Circuit):
        raise TypeError(f"{name} must be a Circuit, got {type(value).__name__}.")
    if any(isinstance(weights, jax.core.Tracer) for weights in jax.tree.leaves(value)):
        raise TypeError(f"{name} is read on the host, so call this outside jax.jit, vmap and grad.")
    if _is_stacked(value):
        raise ValueError(f"{name} is several circuits stacked together. Pass one at a time.")


def _is_stacked(circuit: Circuit) -> bool:
    return circuit.stacks[0].logits.ndim != 3


def _ask(query: Callable, circuit: Circuit, cells: Array, key: Array | None = None) -> Any:
    """Runs `query(network, x, key)` on rows of any leading shape, and blanks the invalid ones."""
    if _is_stacked(circuit):
        raise ValueError("These are several circuits stacked together. Query them under jax.vmap.")
    network, columns = Network.of(circuit), circuit.columns

    rows = cells.reshape(-1, len(columns))
    is_valid = ~columns.invalid(rows).any(-1)
    x = _queries.blank_unless(is_valid, columns.encode(rows, circuit.dtype))
    results = _queries.map_rows(functools.partial(query, network), network, x, key)
    results = _queries.blank_unless(is_valid, results)
    return jax.tree.map(lambda y: y.reshape(cells.shape[:-1] + y.shape[1:]), results)


@jax.jit
def _log_prob(circuit: Circuit, cells: Array) -> Array:
    def query(network: Network, x: Array, _: None) -> Array:
        return jnp.where(_queries.has_data(x), _queries.log_prob(network, x), 0)

    return _ask(query, circuit, cells)


@jax.jit
def _conditional(circuit: Circuit, cells: Array, given: Array) -> Array:
    def query(network: Network, x: Array, _: None) -> tuple[Array, Array]:
        centred: Any = network.centred_on(x)
        return jnp.where(_queries.has_data(x), _queries.log_prob(centred, x), 0), centred.offsets.T

    columns = circuit.columns
    x, known = jnp.broadcast_arrays(*(columns.encode(a, circuit.dtype) for a in (cells, given)))
    joint, offsets = _ask(query, circuit, jnp.where(jnp.isnan(x), known, x))
    evidence = jnp.broadcast_to(_ask(query, circuit, given)[0], joint.shape)
    # The offsets of the given cells are in both terms, so they cancel without being added.
    result = joint - evidence + jnp.where(jnp.isnan(known), offsets, 0).sum(-1)
    result += jnp.where(((x < known) | (x > known)).any(-1), -jnp.inf, 0)
    result = jnp.where(columns.invalid(cells).any(-1), jnp.nan, result)
    return jnp.where(jnp.isfinite(result), result, lax.stop_gradient(result))


@jax.jit
def _posterior(circuit: Circuit, cells: Array) -> Posterior:
    counts = circuit.columns.counts
    return _ask(lambda network, x, _: _queries.posterior(network, x, counts), circuit, cells)


@jax.jit
def _complete(circuit: Circuit, cells: Array, key: Array | None) -> Array:
    filled = _ask(_queries.complete, circuit, cells, key)
    if jnp.issubdtype(cells.dtype, jnp.floating):
        return filled
    return jnp.nan_to_num(filled, nan=-1).astype(jnp.int32)
