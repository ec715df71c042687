"""Reductions over whole axes, and matrix products."""

import functools
from collections.abc import Callable

from branchax._kernels.arrays import Array, Index, Shape, assemble, last_long_axis, other_axes
from branchax._kernels.dtypes import F32, DType
from branchax._kernels.emitter import Emitter, Rule
from branchax._kernels.folds import Fold, Order
from branchax._kernels.program import Block, Operation

_COMMUTATIVE = {"add", "and", "maximum", "minimum", "multiply", "or", "xor"}
# The sorted operations in the region that JAX writes for `argmax` and `argmin`.
_ARGMAX = ["and", *["compare"] * 4, "or", "or", "select", "select"]


def _reduce(emitter: Emitter, op: Operation) -> list[Array]:
    count = len(op.results)
    axes = sorted(op.attributes["dimensions"])
    arrays = [emitter[value] for value in op.operands]
    shape = op.operands[0].shape
    kept = other_axes(len(shape), axes)

    def terms(index: Index, term: Index) -> list[str]:
        source = assemble(len(shape), (kept, index), (axes, term))
        return [array.element(source) for array in arrays[:count]]

    combine, dtypes, order = combiner(emitter, op.regions[0])
    identities = [array.first() for array in arrays[count:]]
    term_shape = tuple(shape[axis] for axis in axes)
    fold = Fold(emitter, term_shape, terms, combine, identities, dtypes, order)
    return fold.into(op.results, along_rows=emitter.code.vector_axis(shape) in axes)


def combiner(
    emitter: Emitter, region: Block
) -> tuple[Callable[..., list[str]], list[DType], Order]:
    """Returns what writes one step of a reduction, the types of its totals, and their order."""
    apply = functools.partial(emitter.apply, region)
    dtypes = [x.dtype for x in region.results]
    names = [op.name for op in region.operations]
    if sorted(names) == _ARGMAX and len(dtypes) == 2 and not dtypes[1].is_float:
        return apply, dtypes, "by index"
    if len(names) != 1 or set(region.operations[0].operands) != set(region.arguments):
        return apply, dtypes, "fixed"
    if names == ["add"] and dtypes[0].is_half:
        # XLA adds in a tree. A running total of ones in bfloat16 would stop at 256.
        return lambda total, term: [f"f32({total}) + f32({term})"], [F32], "any"
    return apply, dtypes, "any" if names[0] in _COMMUTATIVE else "fixed"


def sum_of_products(
    emitter: Emitter, op: Operation, term_shape: Shape, product: Callable[[Index, Index], str]
) -> Fold:
    """Returns the fold of a matrix product or a convolution, whose terms `product` gives."""
    dtype = op.result.dtype.arithmetic
    return Fold(
        emitter,
        term_shape,
        terms=lambda index, term: [product(index, term)],
        combine=lambda total, term: [f"add({total}, {term})"],
        identities=[dtype.literal(0)],
        dtypes=[dtype],
    )


def _dot_general(emitter: Emitter, op: Operation) -> list[Array]:
    numbers = op.attributes["dot_dimension_numbers"]
    dtype = op.result.dtype.arithmetic
    left, right = (emitter.rereadable(emitter[value]) for value in op.operands)
    left_axes = numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions
    right_axes = numbers.rhs_batching_dimensions, numbers.rhs_contracting_dimensions

    def factor(
        array: Array, axes: tuple[list[int], ...], first: int, index: Index, term: Index
    ) -> str:
        """Returns one factor of a term. Its free axes are those of the result from `first` on."""
        batch, summed = axes
        rank = len(array.shape)
        free = other_axes(rank, [*batch, *summed])
        source = assemble(rank, (batch, index), (summed, term), (free, index[first:]))
        return f"{dtype}({array.element(source)})"

    def product(index: Index, term: Index) -> str:
        x = factor(left, left_axes, len(left_axes[0]), index, term)
        y = factor(right, right_axes, len(left.shape) - len(left_axes[1]), index, term)
        return f"multiply({x}, {y})"

    fold = sum_of_products(emitter, op, tuple(left.shape[axis] for axis in left_axes[1]), product)
    # The loops follow the memory of the larger factor.
    larger, axes = (left, left_axes) if left.size > right.size else (right, right_axes)
    return fold.into(op.results, along_rows=last_long_axis(larger.shape) in axes[1])


RULES: dict[str, Rule] = {"dot_general": _dot_general, "reduce": _reduce}
