"""One embedding a node: states and afterstates share the storage of leaves that are alike."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


class SharedStorage:
    """Assigns the leaves of two pytrees to a list of slots, one for each shape and dtype needed."""

    def __init__(self, state: Any, afterstate: Any) -> None:
        self._types: list[tuple[tuple[int, ...], Any]] = []
        self._state, self._afterstate = self._assign(state), self._assign(afterstate)

    def _assign(self, tree: Any) -> Any:
        """Returns the tree's layout: its structure, and the slot of each leaf."""
        free = dict(enumerate(self._types))

        def slot_for(leaf: Array) -> int:
            wanted = leaf.shape[1:], leaf.dtype
            for slot, slot_type in free.items():
                if slot_type == wanted:
                    del free[slot]
                    return slot
            self._types.append(wanted)
            return len(self._types) - 1

        leaves, structure = jax.tree.flatten(tree)
        return structure, list(map(slot_for, leaves))

    def state(self, slots: list[Array]) -> Any:
        return _unpack(self._state, slots)

    def afterstate(self, slots: list[Array]) -> Any:
        return _unpack(self._afterstate, slots)

    def from_state(self, state: Any, num_lanes: int) -> list[Array]:
        return self._pack(self._state, state, num_lanes)

    def from_afterstate(self, afterstate: Any, num_lanes: int) -> list[Array]:
        return self._pack(self._afterstate, afterstate, num_lanes)

    def _pack(self, layout: Any, tree: Any, num_lanes: int) -> list[Array]:
        leaves = dict(zip(layout[1], jax.tree.leaves(tree)))
        return [
            leaves[slot].astype(dtype) if slot in leaves else jnp.zeros((num_lanes, *shape), dtype)
            for slot, (shape, dtype) in enumerate(self._types)
        ]


def _unpack(layout: Any, slots: list[Array]) -> Any:
    structure, numbers = layout
    return jax.tree.unflatten(structure, [slots[number] for number in numbers])
