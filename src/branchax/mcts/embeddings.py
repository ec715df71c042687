"""One embedding a node: states and afterstates share the storage of leaves that are alike."""

from typing import Any

import jax
from jax import Array

from branchax._lanes.rows import where_rows


class SharedStorage:
    """Assigns the leaves of both pytrees to slots. Equal shapes and dtypes share a slot."""

    def __init__(self, state: Any, afterstate: Any) -> None:
        state_leaves, self._state_structure = jax.tree.flatten(state)
        afterstate_leaves, self._afterstate_structure = jax.tree.flatten(afterstate)
        self.types = [(leaf.shape, leaf.dtype) for leaf in state_leaves]
        self._num_state_slots = len(self.types)
        self._afterstate_slots: list[int] = []
        for leaf in afterstate_leaves:
            self._afterstate_slots.append(self._free_slot((leaf.shape, leaf.dtype)))

    def _free_slot(self, leaf_type: Any) -> int:
        for slot, slot_type in enumerate(self.types):
            if slot_type == leaf_type and slot not in self._afterstate_slots:
                return slot
        self.types.append(leaf_type)
        return len(self.types) - 1

    def state(self, slots: list[Array]) -> Any:
        return jax.tree.unflatten(self._state_structure, slots[: self._num_state_slots])

    def afterstate(self, slots: list[Array]) -> Any:
        leaves = [slots[slot] for slot in self._afterstate_slots]
        return jax.tree.unflatten(self._afterstate_structure, leaves)

    def from_state(self, state: Any) -> list[Array]:
        unused = self.types[self._num_state_slots :]
        return [*jax.tree.leaves(state), *(jax.numpy.zeros(*slot_type) for slot_type in unused)]

    def merged(self, is_state: Array, state: Any, afterstate: Any) -> list[Array]:
        """Returns the slots that hold a state in some lanes and an afterstate in the others."""
        slots = self.from_state(state)
        for slot, leaf in zip(self._afterstate_slots, jax.tree.leaves(afterstate)):
            is_shared = slot < self._num_state_slots
            slots[slot] = where_rows(is_state, slots[slot], leaf) if is_shared else leaf
        return slots
