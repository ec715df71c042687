"""Walks a block's operations, and decides where each array lives and when it may be overwritten.

An operation gives an `Array` that computes its elements on demand. It is put into memory only if
it is read twice. Memory is overwritten in place only through `claim`, which needs its value dead.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from branchax._kernels import analysis
from branchax._kernels.arrays import Array, Index, Shape, Storage, last_long_axis
from branchax._kernels.code import Code
from branchax._kernels.dtypes import DType
from branchax._kernels.program import Block, Operation, Unsupported, Value

Rule = Callable[["Emitter", Operation], Array | Sequence[Array]]

_MAX_FUSED = 64  # Each fused operation is a few frames of Python's stack.


class Emitter:
    """Writes the code of one block. `emitter[value]` is the array that a live value has."""

    def __init__(
        self,
        code: Code,
        rules: Mapping[str, Rule],
        block: Block,
        arrays: Mapping[Value, Array],
        writable: Iterable[Array] = (),
    ) -> None:
        """`arrays` holds the block's arguments and captures. It may overwrite the `writable`."""
        self.code = code
        self._rules = rules
        self._block = block
        self._liveness = analysis.liveness(block)
        self._writable = {array.storage for array in writable}
        self._allocated: list[Storage] = []
        self._position = 0
        self._arrays = {
            value: self._load_scalar(array) if value in block.arguments else array
            for value, array in arrays.items()
            if value in self._liveness.last_use
        }

    def __getitem__(self, value: Value) -> Array:
        return self._arrays[value]

    @contextlib.contextmanager
    def run(self) -> Iterator[list[Array]]:
        """Writes the operations, and yields the block's results, which last until the exit."""
        for position, op in enumerate(self._block.operations):
            self._position = position
            self._emit(op)
        yield [self[value] for value in self._block.results]
        for storage in self._allocated:
            self.code.release(storage)

    def enter(
        self, region: Block, arrays: Mapping[Value, Array], *, writable: bool = False
    ) -> "Emitter":
        """Returns the emitter for a region, which also sees `arrays`, and may overwrite those."""
        claimed = arrays.values() if writable else ()
        return Emitter(self.code, self._rules, region, self._arrays | dict(arrays), claimed)

    def apply(self, region: Block, *scalars: str) -> list[str]:
        """Writes a region that takes and returns scalars, such as a reduction's."""
        pairs = zip(region.arguments, scalars, strict=True)
        arguments = {
            value: scalar(self.code.let(value.dtype, x), value.dtype) for value, x in pairs
        }
        with self.enter(region, arguments).run() as results:
            return [self.code.let(result.dtype, result.first()) for result in results]

    def allocate(
        self, shape: Shape, dtype: DType, *, private: bool = False, row_major: bool = False
    ) -> Array:
        """Returns an uninitialised array. Unless `row_major`, its vector axis is stored last."""
        storage = self.code.allocate(math.prod(shape), dtype, private=private)
        self._writable.add(storage)
        if not storage.is_private:
            self._allocated.append(storage)
        axis = self.code.vector_axis(shape)
        is_usual = row_major or axis == last_long_axis(shape)
        return Array.stored_in(storage, shape, dtype, None if is_usual else axis)

    def write(
        self, target: Array, source: Array, place: Callable[[Index], Index] = lambda i: i
    ) -> None:
        """Copies element `i` of `source`, which must not read `target`, to `target[place(i)]`."""
        if source.size:
            with self.code.parallel(source.shape, private=target.is_private) as index:
                self.code.line(f"{target.place(place(index))} = {source.element(index)};")

    def copy(self, array: Array, *, row_major: bool = False) -> Array:
        """Computes an array into new memory, and returns that."""
        if array.storage is not None and array.storage.is_shared_result:
            raise Unsupported("it copies a result that all lanes write to")
        target = self.allocate(array.shape, array.dtype, row_major=row_major)
        self.write(target, array)
        return target

    def rereadable(self, array: Array) -> Array:
        """Returns the array in a form whose elements cost nothing to read again."""
        return self.copy(array) if array.cost else array

    def claim(self, value: Value) -> Array:
        """Returns memory that holds one of the current operation's inputs, and may be overwritten.

        It is the value's own if nothing else will read that, and otherwise a copy. Arrays that were
        fetched before the claim are stale.
        """
        array = self[value]
        op = self._block.operations[self._position]
        others = {key: other for key, other in self._arrays.items() if key is not value}
        if (
            not array.is_row_major
            or array.storage not in self._writable
            or self._liveness.last_use[value] > self._position
            or op.inputs.count(value) > 1
            or any(other.storage is array.storage for other in others.values())
        ):
            return self.copy(array, row_major=True)
        for key, other in others.items():
            if array.storage in other.reads:
                self._arrays[key] = self.copy(other)
        return array

    def assign(self, targets: Sequence[Array], sources: Sequence[Array]) -> None:
        """Copies arrays as if all at once: each may be computed from any of the targets."""
        pairs = [
            (to, x) for to, x in zip(targets, sources, strict=True) if to.storage is not x.storage
        ]
        overwritten = {target.storage for target, _ in pairs}
        pairs = [(to, self.copy(x) if x.reads & overwritten else x) for to, x in pairs]
        for target, source in pairs:
            self.write(target, source)

    def _emit(self, op: Operation) -> None:
        """Applies an operation's rule, and stores those results that are costly to recompute."""
        if op.name not in self._rules:
            raise Unsupported(f"it uses the operation `{op.name}`")
        if any(value.size for value in op.results):
            results = self._rules[op.name](self, op)
        else:
            results = [
                scalar(value.dtype.literal(0), value.dtype, value.shape) for value in op.results
            ]
        for value, array in zip(op.results, [results] if isinstance(results, Array) else results):
            if value in self._liveness.last_use:
                is_costly = array.cost > (0 if value in self._liveness.reread else _MAX_FUSED)
                self._arrays[value] = (
                    self.copy(array) if is_costly and array.size > 1 else self._load_scalar(array)
                )
        self._drop_dead_values(op)

    def _load_scalar(self, array: Array) -> Array:
        """Puts an array of one element into a variable."""
        if array.size != 1 or not (array.reads or array.cost):
            return array
        element = array.first()
        name = element if element.isidentifier() else self.code.let(array.dtype, element)
        return scalar(name, array.dtype, array.shape)

    def _drop_dead_values(self, op: Operation) -> None:
        """Drops the values that die at an operation, and frees the memory that only they read."""
        for value in op.inputs:
            if self._liveness.last_use[value] == self._position:
                self._arrays.pop(value, None)
        if self._allocated:
            read = frozenset().union(*(array.reads for array in self._arrays.values()))
            for storage in [storage for storage in self._allocated if storage not in read]:
                self._allocated.remove(storage)
                self.code.release(storage)


def scalar(expression: str, dtype: DType, shape: Shape = ()) -> Array:
    """Returns the array whose every element is one C++ expression."""
    return Array(shape, dtype, lambda index: expression)
