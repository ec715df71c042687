"""Operations on sliding windows: pooling, its derivative, cumulative sums and convolutions."""

from dataclasses import dataclass

import numpy as np

from branchax._kernels.arrays import (
    Array,
    Index,
    Int,
    Shape,
    assemble,
    last_long_axis,
    ravel,
    unravel,
)
from branchax._kernels.dtypes import BOOL
from branchax._kernels.emitter import Emitter, Rule, scalar
from branchax._kernels.folds import Fold, check_accuracy
from branchax._kernels.ops.reductions import combiner, sum_of_products
from branchax._kernels.program import MAX_ELEMENTS, Operation, Unsupported


@dataclass(frozen=True)
class _Windows:
    """Where windows lie in an array that is dilated and padded."""

    shape: Shape  # Of the array itself.
    strides: Shape
    padding: list[list[int]]
    base_dilations: Shape
    window_dilations: Shape

    @classmethod
    def of(cls, op: Operation, shape: Shape, base_key: str, window_key: str) -> "_Windows":
        ones = (1,) * len(shape)
        get = op.attributes.get
        padding = get("padding", np.zeros((len(shape), 2), int)).tolist()
        dilations = get(base_key, ones)
        extents = (
            n * k + abs(low) + abs(high) for n, k, (low, high) in zip(shape, dilations, padding)
        )
        if max(extents, default=0) > MAX_ELEMENTS:
            raise Unsupported(f"it pads or dilates an axis to more than {MAX_ELEMENTS:,} elements")
        return cls(shape, get("window_strides", ones), padding, dilations, get(window_key, ones))

    def locate(self, window: Index, offset: Index) -> tuple[list[Int], str]:
        """Returns the index at an offset of a window, and C++ for whether it is not padding."""
        index = []
        tests = []
        for axis, size in enumerate(self.shape):
            low, high = self.padding[axis]
            dilation = self.base_dilations[axis]
            place = (
                window[axis] * self.strides[axis] + offset[axis] * self.window_dilations[axis] - low
            )
            if low > 0 or high > 0:
                tests.append(f"0 <= {place} && {place} <= {(size - 1) * dilation}")
            if dilation > 1:
                tests.append(f"{place % dilation} == 0")
            index.append(place // dilation)
        return index, " && ".join(tests) or "true"


def _read_or(emitter: Emitter, array: Array, index: Index, test: str, default: str) -> str:
    """Returns the C++ for an element, which is read only if `test` holds, or else `default`."""
    if test == "true":
        return array.element(index)
    item = emitter.code.let(array.dtype, default)
    with emitter.code.block(f"if ({test})"):
        emitter.code.line(f"{item} = {array.element(index)};")
    return item


def _reduce_window(emitter: Emitter, op: Operation) -> list[Array]:
    count = len(op.results)
    shape = op.operands[0].shape
    windows = _Windows.of(op, shape, "base_dilations", "window_dilations")
    window_shape = op.attributes["window_dimensions"]
    identities = [emitter[value].first() for value in op.operands[count:]]
    if count == 1 and (axis := _cumulative_axis(windows, window_shape)) is not None:
        return [_accumulate(emitter, op, axis, identities[0], reverse=not windows.padding[axis][0])]
    arrays = [emitter.rereadable(emitter[value]) for value in op.operands[:count]]

    def terms(window: Index, offset: Index) -> list[str]:
        index, test = windows.locate(window, offset)
        return [
            _read_or(emitter, x, index, test, identity) for x, identity in zip(arrays, identities)
        ]

    combine, dtypes, order = combiner(emitter, op.regions[0])
    fold = Fold(emitter, window_shape, terms, combine, identities, dtypes, order)
    return fold.into(op.results, along_rows=False)


def _cumulative_axis(windows: _Windows, window_shape: Shape) -> int | None:
    """Returns the axis of a cumulative operation, or None if the windows are not one.

    JAX writes `cumsum` and the like as windows that are as long as an axis.
    """
    axis = last_long_axis(window_shape)
    steps = *windows.strides, *windows.base_dilations, *windows.window_dilations
    if axis is None or set(steps) != {1} or set(window_shape[:axis]) - {1}:
        return None
    size = windows.shape[axis]
    others = [pair for other, pair in enumerate(windows.padding) if other != axis]
    is_padded_fully = sorted(windows.padding[axis]) == [0, size - 1] and not any(map(any, others))
    return axis if window_shape[axis] == size and is_padded_fully else None


def _accumulate(emitter: Emitter, op: Operation, axis: int, identity: str, reverse: bool) -> Array:
    """Writes a cumulative operation as one running total for each row."""
    code = emitter.code
    array = emitter[op.operands[0]]
    length = array.shape[axis]
    result = emitter.allocate(array.shape, array.dtype)
    combine, (dtype,), _ = combiner(emitter, op.regions[0])
    check_accuracy(length, [dtype])
    rows = *array.shape[:axis], 1, *array.shape[axis + 1 :]
    with code.parallel(rows, private=result.is_private) as row:
        total = code.let(dtype, identity)
        with code.serial((length,)) as (step,):
            index = [*row[:axis], length - 1 - step if reverse else step, *row[axis + 1 :]]
            (new,) = combine(total, array.element(index))
            code.line(f"{result.place(index)} = {array.dtype}({total} = {new});")
    return result


def _select_and_scatter(emitter: Emitter, op: Operation) -> Array:
    """Writes the derivative of pooling: each window's source goes to the element it selects."""
    code = emitter.code
    select, combine = op.regions
    operand, source, initial = (emitter.rereadable(emitter[value]) for value in op.operands)
    windows = _Windows.of(op, operand.shape, "base_dilations", "window_dilations")
    result = emitter.copy(scalar(initial.first(), initial.dtype, operand.shape))
    if not source.size:
        return result
    with code.serial(source.shape) as window:
        chosen = code.let_index(-1)
        best = code.let(operand.dtype, operand.dtype.literal(0))
        with code.serial(op.attributes["window_dimensions"]) as offset:
            index, test = windows.locate(window, offset)
            with code.block(f"if ({test})"):
                item = code.let(operand.dtype, operand.element(index))
                stays = code.let(BOOL, f"{chosen} >= 0 && {emitter.apply(select, best, item)[0]}")
                code.line(
                    f"if (!{stays}) {best} = {item}, {chosen} = {ravel(index, operand.shape)};"
                )
        with code.block(f"if ({chosen} >= 0)"), code.parallel((), private=result.is_private):
            place = unravel(chosen, operand.shape)
            (new,) = emitter.apply(combine, result.element(place), source.element(window))
            code.line(f"{result.place(place)} = {new};")
    return result


def _convolution(emitter: Emitter, op: Operation) -> list[Array]:
    numbers = op.attributes["dimension_numbers"]
    dtype = op.result.dtype.arithmetic
    image, kernel = (emitter.rereadable(emitter[value]) for value in op.operands)
    rank = len(image.shape)
    image_axes = numbers.input_spatial_dimensions
    windows = _Windows.of(
        op, tuple(image.shape[a] for a in image_axes), "lhs_dilation", "rhs_dilation"
    )
    window_shape = tuple(kernel.shape[axis] for axis in numbers.kernel_spatial_dimensions)
    is_reversed = op.attributes.get("window_reversal", (False,) * len(window_shape))
    num_inputs = kernel.shape[numbers.kernel_input_feature_dimension]
    num_outputs = kernel.shape[numbers.kernel_output_feature_dimension]

    def group(output: Int, kind: str) -> Int:
        count = op.attributes[f"{kind}_group_count"]
        return output // (num_outputs // count) if count > 1 else 0

    def product(index: Index, term: Index) -> str:
        *offset, channel = term
        output = index[numbers.output_feature_dimension]
        batch_axis = numbers.output_batch_dimension
        place, test = windows.locate([index[a] for a in numbers.output_spatial_dimensions], offset)
        batch = group(output, "batch") * op.result.shape[batch_axis] + index[batch_axis]
        feature = group(output, "feature") * num_inputs + channel
        image_index = assemble(
            rank,
            (image_axes, place),
            ([numbers.input_batch_dimension, numbers.input_feature_dimension], [batch, feature]),
        )
        taps = [n - 1 - i if flip else i for i, n, flip in zip(offset, window_shape, is_reversed)]
        kernel_index = assemble(
            rank,
            (numbers.kernel_spatial_dimensions, taps),
            ([numbers.kernel_input_feature_dimension], [channel]),
            ([numbers.kernel_output_feature_dimension], [output]),
        )
        pixel = _read_or(emitter, image, image_index, test, image.dtype.literal(0))
        return f"multiply({dtype}({pixel}), {dtype}({kernel.element(kernel_index)}))"

    fold = sum_of_products(emitter, op, (*window_shape, num_inputs), product)
    return fold.into(op.results, along_rows=False)


RULES: dict[str, Rule] = {
    "convolution": _convolution,
    "reduce_window": _reduce_window,
    "select_and_scatter": _select_and_scatter,
}
