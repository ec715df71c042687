"""Reads and writes at indices that are known only at run time.

No index leaves its array. As in XLA, a slice's start is clamped so that the slice fits, and a
scatter skips each window that does not fit.
"""

from collections.abc import Sequence
from dataclasses import replace

from branchax._kernels.arrays import Array, Index, Int, Shape, Symbol, assemble, other_axes, shifted
from branchax._kernels.emitter import Emitter, Rule
from branchax._kernels.program import Operation, Unsupported, Value


def _clamp(emitter: Emitter, start: str, most: int) -> Int:
    return emitter.code.let_index(f"clamp_index({start}, {most})") if most else 0


def _slice_starts(emitter: Emitter, starts: list[Value], shape: Shape, window: Shape) -> list[Int]:
    """Returns the start of a window along each axis, clamped so that the window fits."""
    return [_clamp(emitter, emitter[s].first(), n - k) for s, n, k in zip(starts, shape, window)]


def _dynamic_slice(emitter: Emitter, op: Operation) -> Array:
    operand, *indices = op.operands
    starts = _slice_starts(emitter, indices, operand.shape, op.result.shape)
    return emitter[operand].view(op.result.shape, lambda index: shifted(starts, index))


def _dynamic_update_slice(emitter: Emitter, op: Operation) -> Array:
    operand, update, *indices = op.operands
    result = emitter.claim(operand)
    starts = _slice_starts(emitter, indices, operand.shape, update.shape)
    emitter.write(result, emitter[update], lambda index: shifted(starts, index))
    return result


def _index_vector(indices: Array, position: Index, vector_axis: int, length: int) -> list[str]:
    """Returns the start indices that a gather or a scatter has at one position of its batch."""
    before, after = position[:vector_axis], position[vector_axis:]
    if vector_axis == len(indices.shape):
        return [indices.element(position)]
    return [indices.element([*before, k, *after]) for k in range(length)]


def _batch_index(position: Index, axes: Sequence[int], vector_axis: int) -> list[Int]:
    """Returns the part of a position that also indexes the operand's batch axes."""
    return [position[axis - (axis > vector_axis)] for axis in axes]


def _gather(emitter: Emitter, op: Operation) -> Array:
    numbers = op.attributes["dimension_numbers"]
    window = op.attributes["slice_sizes"]
    if 0 in window:
        raise Unsupported("it gathers from an empty array")
    operand, indices = (emitter.rereadable(emitter[value]) for value in op.operands)
    rank = len(window)
    vector_axis = numbers.index_vector_dim
    indexed = numbers.start_index_map
    window_axes = other_axes(rank, [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims])

    def source(index: Index) -> Index:
        position = [index[axis] for axis in other_axes(len(index), numbers.offset_dims)]
        vector = _index_vector(indices, position, vector_axis, len(indexed))
        starts = [
            _clamp(emitter, start, operand.shape[axis] - window[axis])
            for axis, start in zip(indexed, vector)
        ]
        if indices.size > len(indexed):  # The starts can differ within one vector.
            starts = [x if x == 0 else x + Symbol("zero") for x in starts]
        batch = _batch_index(position, numbers.start_indices_batching_dims, vector_axis)
        offsets = [index[axis] for axis in numbers.offset_dims]
        inside = assemble(rank, (numbers.operand_batching_dims, batch), (window_axes, offsets))
        return shifted(assemble(rank, (indexed, starts)), inside)

    result = operand.view(op.result.shape, source)
    return replace(result, reads=operand.reads | indices.reads, cost=1)


def _scatter(emitter: Emitter, op: Operation) -> list[Array]:
    """Applies the windows one after another, so that repeated indices combine in order."""
    code = emitter.code
    count = len(op.results)
    numbers = op.attributes["scatter_dimension_numbers"]
    results = [emitter.claim(value) for value in op.operands[:count]]
    indices, *updates = (emitter[value] for value in op.operands[count:])
    shape = results[0].shape
    update_shape = updates[0].shape
    if 0 in update_shape:
        return results
    if len({result.is_private for result in results}) > 1:
        raise Unsupported("it scatters into several arrays at once")
    rank = len(shape)
    vector_axis = numbers.index_vector_dim
    indexed = numbers.scattered_dims_to_operand_dims
    batch_axes = numbers.input_batching_dims
    window_axes = other_axes(rank, [*numbers.inserted_window_dims, *batch_axes])
    position_axes = other_axes(len(update_shape), numbers.update_window_dims)
    window = tuple(update_shape[axis] for axis in numbers.update_window_dims)
    most = [n - dict(zip(window_axes, window)).get(axis, 1) for axis, n in enumerate(shape)]

    with code.serial(tuple(update_shape[axis] for axis in position_axes)) as position:
        vector = _index_vector(indices, position, vector_axis, len(indexed))
        fits = [f"is_in_range({start}, {most[axis]})" for axis, start in zip(indexed, vector)]
        with code.block(f"if ({' && '.join(fits) or 'true'})"):
            starts = assemble(rank, (indexed, [code.let_index(f"i32({x})") for x in vector]))
            batch = _batch_index(position, numbers.scatter_indices_batching_dims, vector_axis)
            with code.parallel(window, private=results[0].is_private) as offsets:
                place = shifted(starts, assemble(rank, (batch_axes, batch), (window_axes, offsets)))
                source = assemble(
                    len(update_shape),
                    (position_axes, position),
                    (numbers.update_window_dims, offsets),
                )
                items = *(x.element(place) for x in results), *(x.element(source) for x in updates)
                for result, new in zip(results, emitter.apply(op.regions[0], *items)):
                    code.line(f"{result.place(place)} = {new};")
    return results


RULES: dict[str, Rule] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": _scatter,
}
