"""Arrays during code generation: each is a place in memory, or a way to compute an element."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from branchax._kernels.dtypes import BOOL, DType


@dataclass(frozen=True)
class Symbol:
    """An integer that is known only at run time. Those that are known now are Python's own."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __add__(self, other: "Int") -> "Symbol":
        return self if other == 0 else Symbol(f"({self} + {other})")

    def __mul__(self, other: "Int") -> "Int":
        return 0 if other == 0 else self if other == 1 else Symbol(f"{self} * {other}")

    def __sub__(self, other: "Int") -> "Symbol":
        return self if other == 0 else Symbol(f"({self} - {other})")

    def __rsub__(self, other: int) -> "Symbol":
        return Symbol(f"({other} - {self})")

    def __floordiv__(self, other: int) -> "Symbol":
        return self if other == 1 else Symbol(f"({self} / {other})")

    def __mod__(self, other: int) -> "Int":
        return 0 if other == 1 else Symbol(f"({self} % {other})")

    __radd__ = __add__
    __rmul__ = __mul__


Int = int | Symbol
Index = Sequence[Int]
Shape = tuple[int, ...]


def ravel(index: Index, shape: Shape) -> Int:
    """Returns an element's offset in row-major order."""
    return sum(i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(index))


def unravel(offset: Int, shape: Shape) -> list[Int]:
    """Returns the index at a row-major offset, which must be in range."""
    quotients = [offset // math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return [
        0 if size == 1 else quotient if math.prod(shape[:axis]) == 1 else quotient % size
        for axis, (quotient, size) in enumerate(zip(quotients, shape))
    ]


def assemble(rank: int, *parts: tuple[Sequence[int], Index]) -> list[Int]:
    """Builds an index from pairs of axes and their indices. Axes that are not given get 0."""
    known = {axis: i for axes, index in parts for axis, i in zip(axes, index)}
    return [known.get(axis, 0) for axis in range(rank)]


def shifted(starts: Index, index: Index) -> list[Int]:
    """Returns the sum of two indices."""
    return [start + i for start, i in zip(starts, index)]


def other_axes(rank: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def with_last(rank: int, axis: int | None) -> list[int]:
    """Returns all the axes in order, except that `axis`, if there is one, comes last."""
    return sorted(range(rank), key=lambda other: other == axis)


def last_long_axis(shape: Shape) -> int | None:
    """Returns the last axis whose length is not 1."""
    return max((axis for axis, length in enumerate(shape) if length != 1), default=None)


@dataclass(eq=False)
class Storage:
    """A C++ array."""

    name: str
    dtype: DType  # Booleans are stored as integers.
    size: int
    is_private: bool  # Each thread of a warp has a copy of its own.
    is_shared_result: bool = False  # Other lanes write to it too, so it must never be copied.


@dataclass(frozen=True, eq=False)
class Array:
    """An array whose elements are computed where they are read, which fuses operations."""

    shape: Shape
    dtype: DType
    # Returns the C++ for one element, having written any statements that it needs.
    element: Callable[[Index], str]
    reads: frozenset[Storage] = frozenset()
    cost: int = 0  # Operations for each element. With none, reading it again is free.
    storage: Storage | None = None  # If the array is the whole of one.
    minor_axis: int | None = None  # If that is not in row-major order: the axis that it has last.

    @classmethod
    def stored_in(
        cls, storage: Storage, shape: Shape, dtype: DType, minor_axis: int | None = None
    ) -> "Array":
        """Returns the array that is the whole of some storage."""

        def element(index: Index) -> str:
            return f"({array.place(index)} != 0)" if dtype == BOOL else array.place(index)

        array = cls(shape, dtype, element, frozenset({storage}), 0, storage, minor_axis)
        return array

    @property
    def is_row_major(self) -> bool:
        return self.storage is not None and self.minor_axis is None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_private(self) -> bool:
        return self.storage is not None and self.storage.is_private

    def first(self) -> str:
        """Returns the C++ for the first element, which for a scalar is its value."""
        return self.element([0] * len(self.shape))

    def place(self, index: Index) -> str:
        """Returns the C++ that an element of a stored array is assigned to."""
        assert self.storage is not None
        axes = with_last(len(self.shape), self.minor_axis)
        offset = ravel([index[axis] for axis in axes], tuple(self.shape[axis] for axis in axes))
        return f"{self.storage.name}[{offset}]"

    def view(self, shape: Shape, source: Callable[[Index], Index]) -> "Array":
        """Returns the array whose element `i` is this one's element `source(i)`."""
        return Array(shape, self.dtype, lambda i: self.element(source(i)), self.reads, self.cost)
