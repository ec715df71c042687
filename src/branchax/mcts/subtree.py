"""What one search hands to the next."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from branchax._base import checks
from branchax.mcts.records import Record


class Subtree(Record):
    """A search's nodes, and which of them is the root of the next one.

    Its shapes stay the same from move to move, so `jax.lax.scan` can carry it.
    """

    root: Int[Array, "B"]  #: -1 in a lane that starts afresh.
    visits: Int[Array, "B N"]
    value: Float[Array, "B N *P"]
    raw_value: Float[Array, "B N *P"]
    # The edge into each node. Outcomes are numbered after the actions.
    parent: Int[Array, "B N"]
    action: Int[Array, "B N"]
    reward: Float[Array, "B N *P"]
    discount: Float[Array, "B N"]
    logits: tuple[Float[Array, "B N width"], ...]  #: Of actions, and then of outcomes.
    invalid: Bool[Array, "B N A"]
    is_end: Bool[Array, "B N"]
    embedding: Any
    proof_bound: Float[Array, "B N"]  #: A value is exact if no return exceeds this.
    proof_length: Int[Array, "B N"]
    max_return: Float[Array, "B"]  #: What counted as a win, or 0 without `prove`.
    sampled_actions: Any = None  #: Leaves of [B, N, A, ...].
    offsets: Float[Array, "B N levels"] | None = None  #: Of stratified draws, or else -1.
    player: Int[Array, "B N"] | None = None
    kind: Int[Array, "B N"] | None = None  #: 1 at afterstates, if an action can skip them.

    def after(self, action: Any, outcome: Any = None, *, reset: Any = None) -> Self:
        """Moves each root to the state that a move has led to. Call it once for each move.

        A lane starts afresh if the search did not reach that state, or found it to be an end.

        Args:
            action: `[B]`, or for sampled actions, the actions themselves.
            outcome: `[B]`, for a stochastic search. A negative one is not known. It is ignored
                where the action led straight to a state.
            reset: `[B]`, true where an episode has ended.

        Returns:
            The subtree to pass to the next search.

        Raises:
            TypeError: If `outcome` is missing, or is given after a search without chance nodes.
            ValueError: If an action or outcome is out of range, or has the wrong shape.
        """
        num_actions, is_stochastic = self.invalid.shape[2], len(self.logits) > 1
        if is_stochastic and outcome is None:
            raise TypeError("A stochastic search's subtree needs the outcome after the action.")
        if outcome is not None and not is_stochastic:
            raise TypeError("This search has no chance nodes, so its subtree takes no outcome.")
        if self.sampled_actions is not None:
            action = self._slot_of(action)
        node = self._child(self.root, self._ids("action", action, num_actions))
        if is_stochastic:
            outcome = self._ids("outcome", outcome, self.logits[1].shape[2])
            drawn = self._child(node, jnp.where(outcome < 0, -1, outcome + num_actions))
            is_afterstate = True if self.kind is None else _at_nodes(self.kind, node) == 1
            node = jnp.where(is_afterstate, drawn, node)
        if reset is not None:
            checks.check_shape("reset", reset := jnp.asarray(reset), self.root.shape)
            node = jnp.where(reset, -1, node)
        return self.replace(root=node)

    def at_roots(self, tables: Any) -> Any:
        """Reads each lane's root from a pytree of `[B, N, ...]`."""
        return _at_nodes(tables, self.root)

    @property
    def is_kept(self) -> Bool[Array, "B"]:
        """Marks the lanes whose next search does not start afresh."""
        return (self.root >= 0) & (self.at_roots(self.visits) > 0)

    def _child(self, node: Array, edge: Array) -> Array:
        is_edge = (self.parent == node[:, None]) & (self.action == edge[:, None])
        return _first(is_edge & (edge >= 0)[:, None] & ~self.is_end)

    def _ids(self, name: str, ids: Any, count: int) -> Array:
        checks.check_shape(name, ids := jnp.asarray(ids), self.root.shape)
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise TypeError(f"{name} must hold integers, got {checks.describe(ids)}.")
        if checks.is_concrete(is_unknown := (ids >= count).any()) and is_unknown:
            raise ValueError(f"{name} must be below {count}, got {ids.max()}.")
        return ids.astype(jnp.int32)

    def _slot_of(self, action: Any) -> Array:
        samples, invalid = self.at_roots((self.sampled_actions, self.invalid))
        one, action = jax.tree.map(lambda x: x[:, 0], samples), jax.tree.map(jnp.asarray, action)
        checks.check_alike("action", action, "a sampled action", one, dtypes=False)
        is_same = are_equal(jax.tree.map(lambda x: x[:, None], action), samples)[:, 0]
        return _first(is_same & ~invalid)


def are_equal(some: Any, others: Any) -> Bool[Array, "B K L"]:
    """Compares the actions of two pytrees, of `[B, K, ...]` and `[B, L, ...]`, pair by pair."""

    def compare(x: Array, y: Array) -> Array:
        return (x[:, :, None] == y[:, None]).all(axis=tuple(range(3, x.ndim + 1)))

    return jax.tree.reduce(jnp.logical_and, jax.tree.map(compare, some, others))


@jax.jit  # Run op by op, the indexing fails on lanes that are split over devices.
def _at_nodes(tables: Any, nodes: Array) -> Any:
    return jax.tree.map(lambda x: jax.vmap(lambda lane, i: lane[i])(x, nodes), tables)


def _first(found: Bool[Array, "B N"]) -> Array:
    return jnp.where(found.any(axis=1), jnp.argmax(found, axis=1), -1).astype(jnp.int32)
