"""Converts between what an optimiser sees, one model and one state, and what is kept by part.

A part keeps its piece of each array tree that follows the weights, such as moments, and a copy of
every other array, such as a count.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PyTree

from branchax.learn import _multi_head
from branchax.learn._parts import Arrays, ByPart, Part, Skeleton, floats


class Layout:
    """The conversion for the parts that share one optimiser. The first is above all others."""

    def __init__(
        self, parts: list[Part], optimizer: optax.GradientTransformation, weights: ByPart
    ) -> None:
        self.top = parts[0]
        self.parts = {part.name: part for part in parts}
        shapes = eqx.filter_eval_shape(optimizer.init, self.model(weights))

        # Numbering the state's arrays shows where each part's are in the whole.
        leaves, structure = jax.tree.flatten(shapes)
        numbers = [
            np.array(i) if isinstance(x, jax.ShapeDtypeStruct) else x for i, x in enumerate(leaves)
        ]
        numbered = jax.tree.unflatten(structure, numbers)
        self._state = Skeleton(numbered)
        names = {int(number): name for name, number in self._state.arrays(numbered).items()}
        self._names = {}  # By part, the name in the whole state of each of its arrays.
        for part in parts:
            own = self._state_of(part, numbered)
            arrays = Skeleton(own).arrays(own)
            self._names[part.name] = {name: names[int(i)] for name, i in arrays.items()}

        # `optax.flatten` lays all weights along one axis, in the order of the model's leaves.
        self._spans = {}
        end = 0
        for part in sorted(parts, key=lambda part: part.path.split("/")):
            start = end
            end = end + sum(x.size for x in floats(weights[part.name]).values())
            self._spans[part.name] = slice(start, end)
        others = set.intersection(*(set(each.values()) for each in self._names.values()))
        sized = {n for n, x in self._state.arrays(shapes).items() if x.shape[-1:] == (end,)}
        self._flat = (
            self._grow_with_model(optimizer, weights, sized & others) if parts[1:] else set()
        )
        self.copied = others - self._flat  # The names of the arrays of which each part has a copy.

    def model(self, arrays: ByPart) -> PyTree:
        """Returns the tree that an Equinox user would give Optax: None for all but our floats."""

        def tree(part: Part) -> PyTree:
            own = part.skeleton.learnable(arrays[part.name] if part.name in self.parts else {})
            if not part.heads:
                return own
            shell = jax.tree.map(lambda _: None, part.shell)
            return _multi_head.join(shell, own, {n: tree(head) for n, head in part.heads.items()})

        return tree(self.top)

    def piece(self, part: Part, model: PyTree) -> PyTree:
        """Returns a part's own piece of a tree like `model`'s."""
        for name in filter(None, part.path.removeprefix(self.top.path).split("/")):
            model = _multi_head.split(model)[1][name]
        return _multi_head.split(model)[0] if part.heads else model

    def state(self, states: ByPart) -> optax.OptState:
        """Returns the optimiser's whole state, with the topmost part's copies."""
        arrays: Arrays = {}
        for part, names in reversed(self._names.items()):
            arrays |= {whole: states[part][own] for own, whole in names.items()}
        for name in self._flat:
            arrays[name] = jnp.concatenate([states[part][name] for part in self._spans], axis=-1)
        return self._state.filled(arrays)

    def by_part(self, state: optax.OptState) -> ByPart:
        """Returns each part's arrays of the optimiser's state. It is the inverse of `state`."""
        arrays = self._state.arrays(state)

        def kept(part: str, name: str) -> jax.Array:
            return arrays[name][..., self._spans[part]] if name in self._flat else arrays[name]

        return {
            part: {own: kept(part, whole) for own, whole in names.items()}
            for part, names in self._names.items()
        }

    def _state_of(self, part: Part, state: optax.OptState) -> optax.OptState:
        """Returns the state with the part's piece in place of each tree like the model."""

        def is_model(node: PyTree) -> bool:
            return bool(self.top.heads) and type(node) is type(self.top.shell)

        def cut(node: PyTree) -> PyTree:
            return self.piece(part, node) if is_model(node) else node

        return jax.tree.map(cut, state, is_leaf=is_model)

    def _grow_with_model(
        self, optimizer: optax.GradientTransformation, weights: ByPart, names: set[str]
    ) -> set[str]:
        """Returns which of the named state arrays grow with the model, as `optax.flatten`'s do.

        Others may have the size of all the weights by chance.
        """
        if not names:
            return set()

        def states() -> list[Arrays]:
            model = self.model(weights)
            doubled = jax.tree.map(functools.partial(jnp.tile, reps=2), model)
            return [self._state.arrays(optimizer.init(each)) for each in (model, doubled)]

        small, large = jax.eval_shape(states)
        return {name for name in names if small[name].shape != large[name].shape}
