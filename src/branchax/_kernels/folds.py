"""The loops of a reduction, in the order that suits the target.

Reductions, products, windows and convolutions all compute, for each index of a result, the
combination of some terms. Where their order does not matter, a vector or a warp shares them out.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from branchax._kernels.arrays import Array, Index, Int, Shape, last_long_axis
from branchax._kernels.dtypes import DType
from branchax._kernels.emitter import Emitter, scalar
from branchax._kernels.program import Unsupported, Value

# XLA adds in a tree. A running total of more floats than this would be visibly less accurate.
MAX_FLOAT_TERMS = 2**14
_REGISTERS = 8  # Of running totals, on a CPU.

# Which order terms must be combined in. `argmax` gives the first NaN if each pair is "by index".
Order = Literal["any", "by index", "fixed"]


@dataclass(frozen=True)
class Fold:
    """One reduction, of one or more arrays at once. Its functions write code, and return C++."""

    emitter: Emitter
    term_shape: Shape
    terms: Callable[[Index, Index], Sequence[str]]  # Of an index of the result, and one of a term.
    combine: Callable[..., Sequence[str]]  # Of the totals, then the terms.
    identities: Sequence[str]
    dtypes: Sequence[DType]  # Of the totals.
    order: Order = "any"

    def into(self, values: Sequence[Value], *, along_rows: bool) -> list[Array]:
        """Computes the results. If `along_rows`, one result's terms lie next to each other."""
        code = self.emitter.code
        shape = values[0].shape
        check_accuracy(math.prod(self.term_shape), self.dtypes)
        code.widest_loop = max(code.widest_loop, math.prod(self.term_shape))
        results = [self.emitter.allocate(shape, value.dtype) for value in values]
        is_private = all(result.is_private for result in results)
        is_shared = self.order != "fixed" and math.prod(self.term_shape) > code.dialect.private_size
        if code.team > 1 and is_private and is_shared:
            with code.serial(shape) as index:
                self._store(results, index, self._by_warp(index))
        elif code.dialect.vector == 1:
            if not is_private and any(result.is_private for result in results):
                raise Unsupported("its arrays do not fit on a thread's stack")
            with code.parallel(shape, private=is_private) as index:
                self._store(results, index, self._by_loop(index))
        elif along_rows or math.prod(shape) == 1:
            with code.serial(shape) as index:
                self._store(results, index, self._by_vector(index))
        else:
            self._by_columns(results)
        return results

    def _store(self, results: Sequence[Array], index: Index, totals: Sequence[str]) -> None:
        for result, total in zip(results, totals):
            self.emitter.code.line(f"{result.place(index)} = {result.dtype}({total});")

    def _start(self) -> list[str]:
        """Declares a running total for each result, at its identity."""
        return list(map(self.emitter.code.let, self.dtypes, self.identities))

    def _add(self, totals: Sequence[str], first: Sequence[str], second: Sequence[str]) -> None:
        """Sets `totals` to the combination of `first` and `second`."""
        for total, new in zip(totals, self.combine(*first, *second)):
            self.emitter.code.line(f"{total} = {new};")

    def _merge(self, totals: Sequence[str], first: Sequence[str], second: Sequence[str]) -> None:
        """Combines two partial totals, whose terms were interleaved."""
        if self.order == "by index":
            let = self.emitter.code.let
            swap = f"{second[1]} < {first[1]}"
            first, second = (
                [let(dtype, f"select({swap}, {y}, {x})") for dtype, x, y in zip(self.dtypes, *pair)]
                for pair in ((first, second), (second, first))
            )
        self._add(totals, first, second)

    def _by_loop(self, index: Index) -> list[str]:
        """Returns the totals of one result, by a plain loop over its terms."""
        totals = self._start()
        with self.emitter.code.serial(self.term_shape) as term:
            self._add(totals, totals, self.terms(index, term))
        return totals

    def _by_warp(self, index: Index) -> list[str]:
        """Shares one result's terms among a warp, whose totals meet in a butterfly exchange."""
        code = self.emitter.code
        totals = self._start()
        with code.parallel(self.term_shape) as term:
            self._add(totals, totals, self.terms(index, term))
        distance = code.name("distance")
        with code.block(f"for (i32 {distance} = 1; {distance} < {code.team}; {distance} *= 2)"):
            # Both threads of a pair combine in the same order, so all end with the same bits.
            first, second = (
                [
                    code.let(dtype, f"exchange({x}, {member})")
                    for dtype, x in zip(self.dtypes, totals)
                ]
                for member in (f"member & ~{distance}", f"member | {distance}")
            )
            self._merge(totals, first, second)
        return totals

    def _partial_totals(self, count: int) -> list[Array]:
        partials = [self.emitter.allocate((count,), dtype, private=True) for dtype in self.dtypes]
        for partial, identity in zip(partials, self.identities):
            self.emitter.write(partial, scalar(identity, partial.dtype, partial.shape))
        return partials

    def _add_at(self, partials: Sequence[Array], slot: Index, terms: Sequence[str]) -> None:
        self._add([x.place(slot) for x in partials], [x.element(slot) for x in partials], terms)

    def _by_vector(self, index: Index) -> list[str]:
        """Keeps a vector of partial totals along the last axis, and then halves it."""
        code = self.emitter.code
        width = code.dialect.vector
        axis = last_long_axis(self.term_shape)
        if axis is None or self.term_shape[axis] < 2 * width or self.order == "fixed":
            return self._by_loop(index)
        partials = self._partial_totals(width)
        padding = [0] * (len(self.term_shape) - axis - 1)
        with code.serial(self.term_shape[:axis]) as outer:
            for start, count in self._chunks(self.term_shape[axis], width):
                with code.parallel((count,)) as slot:
                    term = [*outer, start + slot[0], *padding]
                    self._add_at(partials, slot, self.terms(index, term))
        while width := width // 2:
            with code.parallel((width,)) as slot:
                halves = ([x.element([slot[0] + k]) for x in partials] for k in (0, width))
                self._merge([x.place(slot) for x in partials], *halves)
        return [partial.first() for partial in partials]

    def _by_columns(self, results: Sequence[Array]) -> None:
        """Keeps the totals of neighbouring results in registers while going through the terms."""
        code = self.emitter.code
        shape = results[0].shape
        axis = last_long_axis(shape)
        assert axis is not None
        padding = [0] * (len(shape) - axis - 1)
        width = code.dialect.vector
        with code.serial(shape[:axis]) as outer:
            for start, count in self._chunks(shape[axis], _REGISTERS * width):
                offsets = range(0, count, width)
                groups = [self._partial_totals(min(width, count - offset)) for offset in offsets]
                with code.serial(self.term_shape) as term:
                    for offset, partials in zip(offsets, groups):
                        with code.parallel(partials[0].shape) as slot:
                            index = [*outer, start + offset + slot[0], *padding]
                            self._add_at(partials, slot, self.terms(index, term))
                for offset, partials in zip(offsets, groups):
                    with code.parallel(partials[0].shape) as slot:
                        index = [*outer, start + offset + slot[0], *padding]
                        self._store(results, index, [x.element(slot) for x in partials])

    def _chunks(self, length: int, size: int) -> Iterator[tuple[Int, int]]:
        """Yields `(start, count)` inside a loop over the full chunks, and then for the rest."""
        num_full, rest = divmod(length, size)
        if num_full:
            with self.emitter.code.serial((num_full,)) as (number,):
                yield number * size, size
        if rest:
            yield length - rest, rest


def check_accuracy(num_terms: int, dtypes: Sequence[DType]) -> None:
    """Raises `Unsupported` if a running total of so many terms would be inaccurate."""
    if num_terms > MAX_FLOAT_TERMS and any(dtype.is_float for dtype in dtypes):
        raise Unsupported(f"a lane combines more than {MAX_FLOAT_TERMS:,} floats into one")
