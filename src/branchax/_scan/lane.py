"""What one lane of a scan's kernel does: a loop over the rows of one channel.

A loop that must be as accurate as a tree is restarted after each block of rows, from a state that
pairwise summation gives. As in `loop.py`, that combines only aligned runs of 2^k elements and whole
prefixes, so nothing overflows that overflows in neither of JAX's scans.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from branchax._scan.loop import Leaves, even_and_odd, unless_overflowed
from branchax._scan.sweep import Sweep
from branchax._scan.trees import concatenate_rows, interleave, slice_rows

T = TypeVar("T")
_Carry = tuple[Leaves, Leaves, "_Runs"]  # The outputs, the prefix so far, and its runs.


class Rows(NamedTuple):
    """Where one channel's rows are. Reads are clamped to the arrays, and writes outside dropped."""

    channel: Sequence[Array]  # Its indices along the first axes other than `axis`.
    axis: int
    length: int
    reverse: bool = False

    def read(self, arrays: Leaves, position: Array) -> Leaves:
        """Returns the row at a position. Clamping broadcasts any axis of size 1."""
        return [_read(x, self._indices(position), self._axes(x)) for x in arrays]

    def write(self, arrays: Leaves, position: Array, row: Leaves) -> Leaves:
        """Returns the arrays with a row set. Takes a position and its row, or a vector of each."""
        return [
            _write(x, new, self._indices(position), self._axes(x)) for x, new in zip(arrays, row)
        ]

    def _axes(self, x: Array) -> tuple[int, ...]:
        """Returns the axes of time and of the channel. With too few axes, time is the last."""
        time = min(self.axis, x.ndim - 1)
        return time, *(axis + (axis >= time) for axis in range(len(self.channel)))

    def _indices(self, position: Array) -> Leaves:
        return [self.length - 1 - position if self.reverse else position, *self.channel]


@dataclass(frozen=True)
class Lane:
    """A sweep on one channel. Positions count in the order of the scan."""

    sweep: Sweep
    consts: Leaves
    arrays: Leaves
    rows: Rows

    def element(self, position: Array) -> Leaves:
        """Returns the element that the sweep makes of the row at a position."""
        row, before = (self.rows.read(self.arrays, position - lag) for lag in (0, 1))
        return self.sweep.element(self.consts, position == 0, row, before)

    def combine(self, earlier: Leaves, later: Leaves) -> Leaves:
        return self.sweep.combine(self.consts, earlier, later)

    def extend(self, is_empty: Array, prefix: Leaves, later: Leaves) -> Leaves:
        """Returns `prefix` combined with `later`, or `later` alone if the prefix `is_empty`.

        An operator has no identity, so any element stands in for an empty prefix.
        """
        return [lax.select(is_empty, *pair) for pair in zip(later, self.combine(prefix, later))]

    def total(self, first: Array, count: int) -> Leaves:
        """Combines a power of two of elements by a tree."""
        return _tree(self.combine, [self.element(first + i) for i in range(count)])

    def scan(self, outputs: Leaves, first: Array, count: int, prefix: Leaves, block: int) -> Leaves:
        """Writes `count` results by a plain loop, given the `prefix` before the `first`."""

        def advance(number: Array, carry: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
            start = first + number * block
            return self._scan_block(*carry, start, [self.element(start + i) for i in range(block)])

        return _repeat(-(-count // block), advance, (outputs, prefix))[0]

    def scan_in_jax(self) -> Leaves:
        """Returns all the results of a plain loop, in the form that XLA compiles best."""

        def iteration(prefix: Leaves, position: Array) -> tuple[Leaves, Leaves]:
            prefix = self.extend(position == 0, prefix, self.element(position))
            return prefix, self._result(position, prefix)

        reverse = self.rows.reverse
        positions = lax.iota(np.int32, self.rows.length)
        positions = positions[::-1] if reverse else positions
        return lax.scan(iteration, self.element(jnp.int32(0)), positions, reverse=reverse)[1]

    def scan_with_restarts(self, outputs: Leaves, block: int) -> Leaves:
        """Writes all the results, as accurately as a tree would."""

        def advance(number: Array, carry: _Carry) -> _Carry:
            outputs, prefix, runs = carry
            elements = [self.element(number * block + i) for i in range(block)]
            runs, restart = self._push(runs, number, _tree(self.combine, elements))
            outputs, prefix = self._scan_block(outputs, prefix, number * block, elements)
            return outputs, list(map(unless_overflowed, restart, prefix)), runs

        return self._for_each_block(advance, block, outputs)

    def scan_by_trees(self, outputs: Leaves, block: int) -> Leaves:
        """Writes all the results. Each block is scanned by a tree, whose levels are vectorised."""

        def advance(number: Array, carry: _Carry) -> _Carry:
            outputs, prefix, runs = carry
            positions = number * block + lax.iota(np.int32, block)

            # Up the tree: combine pairs, and keep the left one of each.
            level = jax.vmap(self.element)(positions)
            lefts = []
            while len(level[0]) > 1:
                left, right = even_and_odd(level)
                level = jax.vmap(self.combine)(left, right)
                lefts.append(left)
            runs, last = self._push(runs, number, [x[0] for x in level])

            # Down the tree: find the prefix before each node.
            before = [x[None] for x in prefix]
            for left in reversed(lefts):
                is_empty = (number == 0) & (lax.iota(np.int32, len(left[0])) == 0)
                after_left = jax.vmap(self.extend)(is_empty, before, left)
                before = list(map(interleave, before, after_left))
            prefixes = concatenate_rows(slice_rows(before, 1), [x[None] for x in last])
            results = jax.vmap(self._result)(positions, prefixes)
            return self.rows.write(outputs, positions, results), last, runs

        return self._for_each_block(advance, block, outputs)

    def prefix_before(self, span: Array, size: int, by_tree: Callable[[Array], Leaves]) -> Leaves:
        """Returns `by_tree(span)`, the prefix before a span of `size` rows, unless it overflowed.

        Then a plain loop goes on from an earlier span's prefix that is finite. If the loop's prefix
        stops being finite too, the tree was right.
        """

        def is_finite(prefix: Leaves) -> Array:
            return jnp.stack([jnp.isfinite(prefix[k]).all() for k in self.sweep.guarded]).all()

        def bisect(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = (low + high) >> 1
            is_good = is_finite(by_tree(middle))
            return lax.select(is_good, middle, low), lax.select(is_good, high, middle)

        def by_loop() -> Leaves:
            good, _ = lax.while_loop(lambda x: x[1] - x[0] > 1, bisect, (jnp.int32(0), span))
            _, looped = lax.while_loop(
                lambda x: (x[0] < span * size) & ((x[0] == 0) | is_finite(x[1])),
                lambda x: (x[0] + 1, self.extend(x[0] == 0, x[1], self.element(x[0]))),
                (good * size, by_tree(good)),
            )
            return [lax.select(is_finite(looped), *pair) for pair in zip(looped, prefix)]

        prefix = by_tree(span)
        if not self.sweep.guarded:
            return prefix
        return lax.cond(is_finite(prefix), lambda: prefix, by_loop)

    def _result(self, position: Array, prefix: Leaves) -> Leaves:
        row, after = (self.rows.read(self.arrays, position + lead) for lead in (0, 1))
        return self.sweep.result(self.consts, position == self.rows.length - 1, row, after, prefix)

    def _for_each_block(
        self, advance: Callable[[Array, _Carry], _Carry], block: int, outputs: Leaves
    ) -> Leaves:
        """Runs `advance(block's number, carry)` on every block, and returns the outputs."""
        num_blocks = -(-self.rows.length // block)
        element = self.element(jnp.int32(0))
        stack = [lax.broadcast(x, (num_blocks.bit_length(),)) for x in element]
        return _repeat(num_blocks, advance, (outputs, element, _Runs(stack, stack)))[0]

    def _scan_block(
        self, outputs: Leaves, prefix: Leaves, start: Array, elements: list[Leaves]
    ) -> tuple[Leaves, Leaves]:
        """Writes the results of one block. Returns the outputs, and the prefix that ends it.

        The elements are read before any result is written, so that their loads overlap.
        """
        for i, element in enumerate(elements):
            if i:
                prefix = self.combine(prefix, element)
            else:
                prefix = self.extend(start == 0, prefix, element)
            outputs = self.rows.write(outputs, start + i, self._result(start + i, prefix))
        return outputs, prefix

    def _push(self, runs: "_Runs", number: Array, total: Leaves) -> tuple["_Runs", Leaves]:
        """Adds a block's total to the runs. Returns them, and the prefix that ends with the block.

        As in a binary counter, runs of equal length are merged.
        """
        height = lax.population_count(number)
        top = lax.population_count(number + 1) - 1

        def merge(depth: Array, total: Leaves) -> Leaves:
            return self.combine(_entry(runs.totals, height - 1 - depth), total)

        total = lax.fori_loop(np.int32(0), height - top, merge, total)
        prefix = self.extend(top == 0, _entry(runs.prefixes, top - 1), total)
        stacks = (_with_entry(stack, top, new) for stack, new in zip(runs, (total, prefix)))
        return _Runs(*stacks), prefix


class _Runs(NamedTuple):
    """The blocks so far, as a stack with one run for each bit that is set in their number."""

    totals: Leaves
    prefixes: Leaves  # Each ends with its run.


def _entry(stack: Leaves, level: Array) -> Leaves:
    return [_read(x, [level], (0,)) for x in stack]


def _with_entry(stack: Leaves, level: Array, entry: Leaves) -> Leaves:
    return [_write(x, new, [level], (0,)) for x, new in zip(stack, entry)]


def _tree(combine: Callable[[Leaves, Leaves], Leaves], elements: list[Leaves]) -> Leaves:
    """Combines elements pairwise, in a balanced tree."""
    if len(elements) == 1:
        return elements[0]
    half = len(elements) // 2
    return combine(_tree(combine, elements[:half]), _tree(combine, elements[half:]))


def _repeat(count: int, advance: Callable[[Array, T], T], carry: T) -> T:
    """A `fori_loop` with a counter of 32 bits, from which JAX can prune unused carries."""

    def iteration(state: tuple[Array, T], _: None) -> tuple[tuple[Array, T], None]:
        return (state[0] + 1, advance(*state)), None

    return lax.scan(iteration, (jnp.int32(0), carry), length=count)[0][1]


@functools.partial(jax.jit, static_argnums=2)
def _read(x: Array, indices: Leaves, axes: tuple[int, ...]) -> Array:
    known = dict(zip(axes, indices))
    starts = [known.get(axis, np.int32(0)) for axis in range(x.ndim)]
    sizes = [1 if axis in known else size for axis, size in enumerate(x.shape)]
    return lax.squeeze(lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False), axes)


@functools.partial(jax.jit, static_argnums=3)
def _write(y: Array, row: Array, indices: Leaves, axes: tuple[int, ...]) -> Array:
    window = tuple(range(indices[0].ndim, row.ndim))
    numbers = lax.ScatterDimensionNumbers(window, tuple(sorted(axes)), axes)
    return lax.scatter(y, jnp.stack(jnp.broadcast_arrays(*indices), -1), row, numbers, mode="drop")
