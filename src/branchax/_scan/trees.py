"""The schedules of logarithmic depth. Each scans leaves along their first axis.

None pads its input: an operator has no identity to pad with, and on made-up operands it could
return a NaN that reaches the gradient. Values only move by slicing and joining, which works for
every dtype and keeps the sign of zero.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from branchax._scan.loop import Combine, Leaves, even_and_odd


def in_direction(
    scan: Callable[[Combine, Leaves], Leaves], combine: Combine, xs: Leaves, reverse: bool
) -> Leaves:
    """Applies a scan that runs forward, from the end if `reverse`."""

    def in_order(leaves: Leaves) -> Leaves:
        return [lax.rev(x, [0]) for x in leaves] if reverse else leaves

    return in_order(scan(combine, in_order(xs)))


def hillis_steele(combine: Combine, xs: Leaves) -> Leaves:
    """ceil(log2 n) steps. In each, every element takes in as many earlier ones as it holds."""
    for level in range(_levels(xs)):
        reach = 1 << level
        xs = joined(rows_of(xs, 0, reach), combine(rows_of(xs, 0, -reach), rows_of(xs, reach)))
    return xs


def brent_kung(combine: Combine, xs: Leaves) -> Leaves:
    """Under 2 log2 n steps and 2n operations. Scans the pairs, then fills in between them."""
    length = len(xs[0])
    if length < 2:
        return xs
    even, odd = even_and_odd(rows_of(xs, 0, length // 2 * 2))
    odd = brent_kung(combine, combine(even, odd))
    if length % 2:
        even = joined(even, rows_of(xs, length - 1))
    if length > 2:
        even = joined(
            rows_of(even, 0, 1), combine(rows_of(odd, 0, (length - 1) // 2), rows_of(even, 1))
        )
    return list(map(alternate, even, odd))


def sklansky(combine: Combine, xs: Leaves) -> Leaves:
    """ceil(log2 n) steps. In each, the upper half of every block takes in its lower half."""
    for level in range(_levels(xs)):
        half = 1 << level
        num_blocks, rest = divmod(len(xs[0]), 2 * half)
        block, offset = jnp.divmod(jnp.arange(num_blocks * half + max(rest - half, 0)), half)
        middle = (2 * block + 1) * half
        upper = combine([x[middle - 1] for x in xs], [x[middle + offset] for x in xs])
        xs = [x.at[middle + offset].set(y, unique_indices=True) for x, y in zip(xs, upper)]
    return xs


def _levels(xs: Leaves) -> int:
    return max(len(xs[0]) - 1, 0).bit_length()


def rows_of(xs: Leaves, start: int, stop: int | None = None) -> Leaves:
    return [lax.slice_in_dim(x, start, stop) for x in xs]


def joined(heads: Leaves, tails: Leaves) -> Leaves:
    return [lax.concatenate(pair, 0) for pair in zip(heads, tails)]


def alternate(even: Array, odd: Array) -> Array:
    """Returns `even[0], odd[0], even[1], ...`. There may be one more of the even."""
    if len(even) > len(odd):
        return lax.concatenate([alternate(even[:-1], odd), even[-1:]], 0)
    return lax.collapse(lax.concatenate([lax.expand_dims(x, [1]) for x in (even, odd)], 1), 0, 2)
