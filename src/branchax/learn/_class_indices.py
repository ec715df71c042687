"""Finds out whether a loss reads an integer target as the index of a class, or as a number.

It is an index if the traced loss selects with it: by indexing, by `lax.switch`, or by comparing it
with the positions along an axis, as `one_hot` does. Shapes alone cannot tell: a loss that takes a
mean and a variance has the shapes of a cross-entropy over two classes.
"""

import enum
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from branchax._base import checks
from branchax._tracing.compat import AnyJaxpr, split_consts
from branchax._tracing.jaxprs import CALLS, inner_jaxprs, without_dead_code
from branchax.learn._parts import Loss

# Optax's losses that multiply by their label, which is the class 0 or 1 all the same.
_BINARY_LOSSES = {"sigmoid_binary_cross_entropy", "sigmoid_focal_loss"}
# The operands with which each primitive selects.
_INDEX_OPERANDS = {
    "cond": slice(0, 1),
    "select_n": slice(0, 1),
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
    "gather": slice(1, 2),
    "scatter": slice(1, 2),
    "scatter-add": slice(1, 2),
}
# After these, a negative target can be a valid index, as in `logits[target + 5]`. JAX's own
# wrapping of a negative index also passes the target on as it is, so that is still seen.
_CAN_CHANGE_SIGN = {"abs", "add", "integer_pow", "neg", "rem", "square", "sub"}
_CAN_CHANGE_SIGN |= {"scan", "while"}  # Such as the search in `digitize`.


class _Role(enum.Enum):
    """What an integer array was made from."""

    OTHER = enum.auto()
    TARGET = enum.auto()
    POSITIONS = enum.auto()  # Such as `arange(num_classes)`.


def takes_class_index(loss: Loss, output: Any, target: jax.ShapeDtypeStruct) -> bool:
    """Traces `loss` on the shapes of one output and one integer target."""
    jaxpr, consts = without_dead_code(jax.make_jaxpr(loss)(output, target))
    others = [_Role.OTHER] * len(jax.tree.leaves(output))
    return _follow(jaxpr, [*map(_role_of_constant, consts), *others, _Role.TARGET]) is None


def _follow(jaxpr: AnyJaxpr, inputs: Sequence[_Role]) -> list[_Role] | None:
    """Returns the roles of a jaxpr's outputs, or None as soon as it selects with the target."""
    jaxpr, consts = split_consts(jaxpr)
    roles = dict(zip(jaxpr.invars, [*map(_role_of_constant, consts), *inputs]))

    def read(atom: Any) -> _Role:
        if isinstance(atom, Literal):
            return _role_of_constant(atom.val)
        return roles.get(atom, _Role.OTHER)

    for eqn in jaxpr.eqns:
        if (outputs := _follow_eqn(eqn, list(map(read, eqn.invars)))) is None:
            return None
        for var, role in zip(eqn.outvars, outputs):
            if jnp.issubdtype(var.aval.dtype, jnp.integer):
                roles[var] = role
    return list(map(read, jaxpr.outvars))


def _follow_eqn(eqn: JaxprEqn, inputs: list[_Role]) -> list[_Role] | None:
    name = eqn.primitive.name
    if _Role.TARGET in inputs[_INDEX_OPERANDS.get(name, slice(0))]:
        return None
    if name in ("eq", "ne") and set(inputs) == {_Role.TARGET, _Role.POSITIONS}:
        return None
    if _Role.TARGET in inputs and _is_in_binary_loss(eqn):
        return None
    if name == "iota":
        return [_Role.POSITIONS]
    for inner in inner_jaxprs(eqn):
        outputs = _follow(inner, inputs[1:] if name == "cond" else inputs)
        if outputs is None or name in CALLS:
            return outputs
    if _Role.TARGET in inputs and (name not in _CAN_CHANGE_SIGN or _only_lowers(eqn)):
        return [_Role.TARGET] * len(eqn.outvars)
    # Positions stay so when they are only reshaped or cast.
    return [_Role.POSITIONS if inputs == [_Role.POSITIONS] else _Role.OTHER] * len(eqn.outvars)


def _is_in_binary_loss(eqn: JaxprEqn) -> bool:
    """Whether one of those losses made the equation, at any depth of the user's own functions."""
    traceback: Any = eqn.source_info.traceback
    return bool(traceback) and any(f.function_name in _BINARY_LOSSES for f in traceback.frames)


def _only_lowers(eqn: JaxprEqn) -> bool:
    """Whether it is like `target - 1`, for classes that count from 1."""
    amount = eqn.invars[-1]
    return eqn.primitive.name == "sub" and isinstance(amount, Literal) and np.min(amount.val) >= 0


def _role_of_constant(value: Any) -> _Role:
    is_array = checks.is_concrete(value) and np.ndim(value) > 0 and not checks.is_key(value)
    if is_array and np.array_equal(np.ravel(value), np.arange(np.size(value))):
        return _Role.POSITIONS
    return _Role.OTHER
