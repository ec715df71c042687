"""Operations that make an array, or move its elements to places that are known beforehand."""

import functools

from branchax._kernels.arrays import Array, Index, assemble, ravel, shifted
from branchax._kernels.emitter import Emitter, Rule, scalar
from branchax._kernels.program import Operation


def _constant(emitter: Emitter, op: Operation) -> Array:
    values = op.attributes["value"]
    shape = op.result.shape
    dtype = op.result.dtype
    if values.size == 1 or not any(values.strides):
        return scalar(dtype.literal(values.flat[0]), dtype, shape)
    table = emitter.code.constant(values, dtype)
    return Array(shape, dtype, lambda i: f"bit_cast<{dtype}>({table}[{ravel(i, shape)}])")


def _iota(emitter: Emitter, op: Operation) -> Array:
    axis = op.attributes["iota_dimension"]
    dtype = op.result.dtype
    return Array(op.result.shape, dtype, lambda i: f"{dtype}({dtype.arithmetic}({i[axis]}))")


def _broadcast_in_dim(emitter: Emitter, op: Operation) -> Array:
    operand = emitter[op.operands[0]]
    axes = op.attributes["broadcast_dimensions"]
    if operand.size == op.result.size and list(axes) == sorted(axes):
        return _reshape(emitter, op)
    return emitter.rereadable(operand).view(
        op.result.shape, lambda i: [i[axis] if n > 1 else 0 for axis, n in zip(axes, operand.shape)]
    )


def _reshape(emitter: Emitter, op: Operation) -> Array:
    operand = emitter[op.operands[0]]
    shape = op.result.shape
    old, new = ([axis for axis, n in enumerate(s) if n != 1] for s in (operand.shape, shape))
    if not operand.is_row_major and [operand.shape[a] for a in old] == [shape[a] for a in new]:
        rank = len(operand.shape)
        return operand.view(shape, lambda i: assemble(rank, (old, [i[axis] for axis in new])))
    # Anything else would take a division for each element, so it goes through memory.
    storage = (operand if operand.is_row_major else emitter.copy(operand, row_major=True)).storage
    assert storage is not None
    return Array.stored_in(storage, shape, operand.dtype)


def _transpose(emitter: Emitter, op: Operation) -> Array:
    axes = op.attributes["permutation"]
    return emitter[op.operands[0]].view(op.result.shape, lambda i: assemble(len(i), (axes, i)))


def _reverse(emitter: Emitter, op: Operation) -> Array:
    axes = op.attributes["dimensions"]
    shape = op.result.shape

    def source(index: Index) -> Index:
        return [shape[axis] - 1 - i if axis in axes else i for axis, i in enumerate(index)]

    return emitter[op.operands[0]].view(shape, source)


def _slice(emitter: Emitter, op: Operation) -> Array:
    starts = op.attributes["start_indices"]
    strides = op.attributes["strides"]
    return emitter[op.operands[0]].view(
        op.result.shape, lambda index: [s + i * step for s, i, step in zip(starts, index, strides)]
    )


def _concatenate(emitter: Emitter, op: Operation) -> Array:
    axis = op.attributes["dimension"]
    result = emitter.allocate(op.result.shape, op.result.dtype)
    start = 0
    for part in op.operands:
        starts = assemble(len(part.shape), ([axis], [start]))
        emitter.write(result, emitter[part], functools.partial(shifted, starts))
        start += part.shape[axis]
    return result


def _pad(emitter: Emitter, op: Operation) -> Array:
    operand, fill = (emitter[value] for value in op.operands)
    result = emitter.copy(scalar(fill.first(), op.result.dtype, op.result.shape))
    lows = op.attributes["edge_padding_low"]
    steps = [gap + 1 for gap in op.attributes["interior_padding"]]
    # Negative padding cuts elements off, so only a range of them lands in the result.
    firsts = [max(0, -(low // step)) for low, step in zip(lows, steps)]
    ends = [
        min(old, (new - 1 - low) // step + 1)
        for old, new, low, step in zip(operand.shape, result.shape, lows, steps)
    ]
    kept = operand.view(
        tuple(max(0, end - first) for first, end in zip(firsts, ends)),
        lambda index: [first + i for first, i in zip(firsts, index)],
    )
    starts = [low + first * step for low, first, step in zip(lows, firsts, steps)]
    emitter.write(result, kept, lambda index: [s + i * k for s, i, k in zip(starts, index, steps)])
    return result


RULES: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": _concatenate,
    "constant": _constant,
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "reverse": _reverse,
    "slice": _slice,
    "transpose": _transpose,
}
