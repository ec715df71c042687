"""Operations that compute each element from the same element of their operands.

Each calls a function of `include/operations.h`, which gives it XLA's meaning in the edge cases.
"""

import functools
from collections.abc import Callable

from branchax._kernels.arrays import Array, Index, ravel
from branchax._kernels.dtypes import BOOL
from branchax._kernels.emitter import Emitter, Rule
from branchax._kernels.program import Operation, Unsupported

_SAME_NAMES = """
    abs add atan2 cbrt ceil clamp count_leading_zeros divide exp2 floor is_finite log log2 maximum
    minimum multiply negate popcnt power remainder rsqrt shift_left shift_right_arithmetic
    shift_right_logical sign sqrt subtract tan tanh
"""
_FUNCTIONS = {name: name for name in _SAME_NAMES.split()} | {
    "and": "bit_and",
    "or": "bit_or",
    "xor": "bit_xor",
    "not": "bit_not",
    "cosine": "cos",
    "sine": "sin",
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "log_plus_one": "log1p",
    "round_nearest_afz": "round",
    "round_nearest_even": "rint",
}
_RELATIONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}


def _map(emitter: Emitter, op: Operation, formula: Callable[..., str]) -> Array:
    """Applies a formula to the operands' elements. A scalar operand serves every element."""
    operands = [emitter[value] for value in op.operands]
    result = op.result

    def element(index: Index) -> str:
        items = (x.element(index if x.shape else ()) for x in operands)
        return emitter.code.let(result.dtype, formula(*items))

    reads = frozenset().union(*(x.reads for x in operands))
    return Array(result.shape, result.dtype, element, reads, 1 + sum(x.cost for x in operands))


def _call(function: str, emitter: Emitter, op: Operation, *constants: object) -> Array:
    """Applies a C++ function to the operands' elements, followed by any constants.

    Half precisions are computed in single precision, and rounded after each operation.
    """

    def formula(*items: str) -> str:
        if not op.operands[0].dtype.is_half:
            return f"{function}({', '.join(map(str, (*items, *constants)))})"
        arguments = *(f"f32({item})" for item in items), *map(str, constants)
        return f"{op.result.dtype}({function}({', '.join(arguments)}))"

    return _map(emitter, op, formula)


def _compare(emitter: Emitter, op: Operation) -> Array:
    relation = _RELATIONS[op.attributes["comparison_direction"]]
    dtype = op.operands[0].dtype
    is_total = op.attributes.get("compare_type") == "TOTALORDER" and dtype.is_float
    key = "total_order" if is_total else dtype.arithmetic
    return _map(emitter, op, lambda x, y: f"{key}({x}) {relation} {key}({y})")


def _select(emitter: Emitter, op: Operation) -> Array:
    return _map(emitter, op, lambda mask, x, y: f"select({mask}, {x}, {y})")


def _convert(emitter: Emitter, op: Operation) -> Array:
    old = op.operands[0].dtype
    new = op.result.dtype
    if old == new:
        return emitter[op.operands[0]]
    if old.is_float and not new.is_float and new != BOOL:
        return _map(emitter, op, lambda x: f"saturate<{new}>({old.arithmetic}({x}))")
    return _map(emitter, op, lambda x: f"{new}({new.arithmetic}({old.arithmetic}({x})))")


def _bitcast_convert(emitter: Emitter, op: Operation) -> Array:
    (operand,) = op.operands
    result = op.result
    if BOOL in (operand.dtype, result.dtype):
        raise Unsupported("it casts the bits of booleans")
    if operand.shape == result.shape:
        return _map(emitter, op, lambda x: f"bit_cast<{result.dtype}>({x})")
    source = emitter.copy(emitter[operand], row_major=True)

    def element(index: Index) -> str:
        start = f"&{source.place([0] * len(source.shape))}"
        return f"load_bits<{result.dtype}>({start}, {ravel(index, result.shape)})"

    return Array(result.shape, result.dtype, element, source.reads)


def _reduce_precision(emitter: Emitter, op: Operation) -> Array:
    bits = op.attributes["exponent_bits"], op.attributes["mantissa_bits"]
    return _call("reduce_precision", emitter, op, *bits)


RULES: dict[str, Rule] = {
    **{name: functools.partial(_call, function) for name, function in _FUNCTIONS.items()},
    "bitcast_convert": _bitcast_convert,
    "compare": _compare,
    "convert": _convert,
    "reduce_precision": _reduce_precision,
    "select": _select,
}
