"""Checks a solve's arguments. What is wrong only in a traced value becomes `Status.BAD_INPUT`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from branchax._base import checks
from branchax._tracing import jacobians
from branchax._tracing.closures import replicated


class Layout:
    """Maps between a pytree state and one vector of real numbers."""

    def __init__(self, y0: Any) -> None:
        self.structure: Any = jax.tree.structure(y0)
        leaves = [_numbers(name, leaf) for name, leaf in checks.named_leaves("y0", y0)]
        if not leaves:
            raise ValueError(f"y0 must hold at least one array, got {y0!r}.")
        common = jnp.promote_types(jnp.result_type(*leaves, float), jnp.float32)
        self.dtype = jnp.finfo(common).dtype
        self._leaves = [
            jax.ShapeDtypeStruct(x.shape, common if jnp.iscomplexobj(x) else self.dtype)
            for x in leaves
        ]
        self.size = jacobians.count_columns(self._leaves)

    @property
    def is_one_array(self) -> bool:
        return jax.tree_util.treedef_is_leaf(self.structure)

    def fits(self, array: Any) -> bool:
        """Whether the state is one array of that shape."""
        return self.is_one_array and jnp.asarray(array).shape == self._leaves[0].shape

    def flatten(self, name: str, tree: Any) -> Array:
        return jacobians.coordinates(self._leaves_of(name, tree))

    def unflatten(self, vector: Array) -> Any:
        """Keeps any leading axes."""
        return self.structure.unflatten(jacobians.from_coordinates(vector, self._leaves))

    def spread(self, name: str, tree: Any) -> Array:
        """Returns a value for each number, from one for all, for each leaf or for each element."""
        is_one = jax.tree_util.all_leaves([tree])
        values = [tree] * len(self._leaves) if is_one else self._subtrees(name, tree)
        parts = []
        for value, like in zip(values, self._leaves):
            if np.ndim(value):
                checks.check_shape(name, jnp.asarray(value), like.shape)
            copies = 2 if jnp.iscomplexobj(like) else 1
            parts += [
                jnp.broadcast_to(_numbers(name, value).astype(self.dtype), like.shape)
            ] * copies
        return jacobians.coordinates(parts)

    def rows(self, name: str, tree: Any, count: int) -> list[Array]:
        """Returns the leaves of a stack of `count` states."""
        leaves = [_numbers(name, x) for x in self._subtrees(name, tree)]
        for (path, like), leaf in zip(self._named(name), leaves):
            checks.check_shape(path, leaf, (count, *like.shape))
        return leaves

    def _named(self, name: str) -> list[tuple[str, Any]]:
        return checks.named_leaves(name, self.structure.unflatten(self._leaves))

    def _leaves_of(self, name: str, tree: Any) -> list[Array]:
        leaves = []
        for (path, like), value in zip(self._named(name), self._subtrees(name, tree)):
            leaf = _numbers(path, value)
            if leaf.shape != like.shape or (jnp.iscomplexobj(leaf) and not jnp.iscomplexobj(like)):
                raise TypeError(
                    f"{path} is {checks.describe(leaf)}, but must be like that part of y0, "
                    f"which is {checks.describe(like)}."
                )
            leaves.append(leaf.astype(like.dtype))
        return leaves

    def _subtrees(self, name: str, tree: Any) -> list[Any]:
        """As in SciPy, a list of numbers will do for an array; and a tuple will do for a list."""
        try:
            return self.structure.flatten_up_to(tree)
        except ValueError:
            if isinstance(tree, (tuple, list)) and _is_flat_sequence(self.structure, len(tree)):
                return list(tree)
            is_y0_a_list = _is_flat_sequence(self.structure, len(self._leaves))
            hint = " If y0 is meant as one array, pass jnp.array(y0)." if is_y0_a_list else ""
            raise TypeError(
                f"{name} must have the structure of y0, {self.structure}; "
                f"got {jax.tree.structure(tree)}.{hint}"
            ) from None


def _is_flat_sequence(structure: Any, length: int) -> bool:
    return structure in (jax.tree.structure([0] * length), jax.tree.structure((0,) * length))


def _numbers(name: str, value: Any) -> Array:
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number or an array of them, got {value!r}.") from None
    return replicated(array)


def real_array(name: str, value: Any, shape: tuple[int | str, ...]) -> Array:
    array = _numbers(name, value)
    checks.check_shape(name, array, shape)
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} must be real, got {checks.describe(array)}.")
    return array


def check_range(name: str, tree: Any, *, zero: bool = False, infinite: bool = False) -> None:
    """Checks that numbers are positive and finite, unless they may be `zero` or `infinite`."""
    for path, leaf in checks.named_leaves(name, tree):
        _numbers(path, leaf)
        if (values := concrete(leaf)) is not None:
            fits = (values >= 0 if zero else values > 0) & (infinite | np.isfinite(values))
            if not fits.all():
                wanted = (
                    ("zero or " if zero else "") + "positive" + ("" if infinite else " and finite")
                )
                raise ValueError(f"{path} must be {wanted}, got {leaf}.")


def concrete(value: Any) -> np.ndarray | None:
    """Returns the value in float64, or None if any of it is traced."""
    if not all(map(checks.is_concrete, jax.tree.leaves(value))):
        return None
    return np.asarray(value, float)
