"""The schedules of logarithmic depth. Each scans leaves along their first axis.

None pads its input: an operator has no identity to pad with, and on made-up operands it could
return a NaN that reaches the gradient. Values only move by slicing and joining, which works for
every dtype and keeps the sign of zero.

They are the prefix networks of Hillis and Steele (1986), Brent and Kung (1982) and Sklansky (1960).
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
    """Takes ceil(log2 n) steps. Each doubles the run of elements that every row holds."""
    for level in range(_levels(xs)):
        reach = 1 << level
        xs = concatenate_rows(
            slice_rows(xs, 0, reach), combine(slice_rows(xs, 0, -reach), slice_rows(xs, reach))
        )
    return xs


def brent_kung(combine: Combine, xs: Leaves) -> Leaves:
    """Takes under 2 log2 n steps and 2n operations. Scans the pairs, then fills in between them."""
    length = len(xs[0])
    if length < 2:
        return xs
    even, odd = even_and_odd(slice_rows(xs, 0, length // 2 * 2))
    odd = brent_kung(combine, combine(even, odd))
    if length % 2:
        even = concatenate_rows(even, slice_rows(xs, length - 1))
    if length > 2:
        even = concatenate_rows(
            slice_rows(even, 0, 1),
            combine(slice_rows(odd, 0, (length - 1) // 2), slice_rows(even, 1)),
        )
    return list(map(interleave, even, odd))


def sklansky(combine: Combine, xs: Leaves) -> Leaves:
    """Takes ceil(log2 n) steps. In each, the upper half of every block takes in its lower half."""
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


def slice_rows(xs: Leaves, start: int, stop: int | None = None) -> Leaves:
    return [lax.slice_in_dim(x, start, stop) for x in xs]


def concatenate_rows(heads: Leaves, tails: Leaves) -> Leaves:
    return [lax.concatenate(pair, 0) for pair in zip(heads, tails)]


def interleave(even: Array, odd: Array) -> Array:
    """Returns `even[0], odd[0], even[1], ...`. There may be one more of the even."""
    if len(even) > len(odd):
        return lax.concatenate([interleave(even[:-1], odd), even[-1:]], 0)
    return lax.collapse(lax.concatenate([lax.expand_dims(x, [1]) for x in (even, odd)], 1), 0, 2)
