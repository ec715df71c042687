"""`sort` and `top_k`. Both find the order of each row's elements, and then gather by it."""

from collections.abc import Callable, Sequence

from branchax._kernels.arrays import Array, Index, Int, Symbol
from branchax._kernels.dtypes import I32, I64
from branchax._kernels.emitter import Emitter, Rule
from branchax._kernels.folds import Fold
from branchax._kernels.program import Operation, Value

_MAX_PASSES = 8  # `top_k` finds up to this many by a pass each, and more by sorting.


def _sorted_rows(
    emitter: Emitter,
    arrays: Sequence[Array],
    values: Sequence[Value],
    axis: int,
    is_less: Callable[[Index, Index], str],
) -> list[Array]:
    """Returns the first elements of each row in a stable order, as many as `values` hold."""
    code = emitter.code
    shape = arrays[0].shape
    results = [emitter.allocate(value.shape, value.dtype) for value in values]
    orders = emitter.allocate((2, shape[axis]), I32, row_major=True)
    team = "0, 1" if orders.is_private or code.team == 1 else f"member, {code.team}"
    with code.serial((*shape[:axis], 1, *shape[axis + 1 :])) as row:

        def at(position: Int) -> Index:
            return [*row[:axis], position, *row[axis + 1 :]]

        order, less, i, j = map(code.name, ("order", "less", "i", "j"))
        with code.block(f"auto {less} = [&](i32 {i}, i32 {j})", "};"), code.divergent():
            code.line(f"return {is_less(at(Symbol(i)), at(Symbol(j)))};")
        code.line(
            f"i32* {order} = merge_sort(&{orders.place([0, 0])}, {shape[axis]}, {team}, {less});"
        )
        for result, array in zip(results, arrays):
            gathered = array.view((result.shape[axis],), lambda k: at(Symbol(f"{order}[{k[0]}]")))
            emitter.write(result, gathered, lambda k: at(k[0]))
    code.widest_loop = max(code.widest_loop, shape[axis])
    return results


def _sort(emitter: Emitter, op: Operation) -> list[Array]:
    arrays = [emitter.rereadable(emitter[value]) for value in op.operands]

    def is_less(i: Index, j: Index) -> str:
        items = (array.element(index) for array in arrays for index in (i, j))
        return emitter.apply(op.regions[0], *items)[0]

    axis = op.attributes.get("dimension", -1) % len(arrays[0].shape)
    return _sorted_rows(emitter, arrays, op.results, axis, is_less)


def _top_k(emitter: Emitter, op: Operation) -> list[Array]:
    array = emitter.rereadable(emitter[op.operands[0]])
    if (
        op.results[0].size <= _MAX_PASSES
        and len(array.shape) == 1
        and array.dtype.numpy.itemsize <= 4
    ):
        return _top_k_by_passes(emitter, op, array)

    def is_less(i: Index, j: Index) -> str:
        return f"total_order({array.element(i)}) > total_order({array.element(j)})"

    positions = Array(array.shape, I32, lambda index: f"i32({index[-1]})")
    return _sorted_rows(emitter, [array, positions], op.results, len(array.shape) - 1, is_less)


def _top_k_by_passes(emitter: Emitter, op: Operation, array: Array) -> list[Array]:
    """Finds the few largest elements by one pass each.

    It ranks by keys that hold an element above its position, so that no two are equal.
    """
    code = emitter.code
    values, positions = (emitter.allocate(x.shape, x.dtype, private=True) for x in op.results)
    limit = code.let(I64, I64.literal(2**63 - 1))
    lowest = I64.literal(-(2**63))

    def keys_below_limit(_: Index, index: Index) -> list[str]:
        key = code.let(I64, f"rank_key({array.element(index)}, {index[0]})")
        return [f"select({key} < {limit}, {key}, {lowest})"]

    fold = Fold(
        emitter, array.shape, keys_below_limit, lambda x, y: [f"maximum({x}, {y})"], [lowest], [I64]
    )
    with code.serial(values.shape) as rank:
        (best,) = fold.into([Value((), I64)], along_rows=True)
        code.line(f"{limit} = {best.first()};")
        position = code.let_index(f"position_in_key({limit})")
        code.line(f"{positions.place(rank)} = {position};")
        code.line(f"{values.place(rank)} = {array.element([position])};")
    return [values, positions]


RULES: dict[str, Rule] = {"sort": _sort, "top_k": _top_k}
