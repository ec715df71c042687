"""The parallel schedules. Each scans leaves along their first axis.

None pads its input: an operator has no identity to pad with, and on made-up operands it could
return a NaN that reaches the gradient. Values only move by slicing and joining, which works for
every dtype and keeps the sign of zero.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from branchax._scan.sequential import Combine, Leaves, sequential


def hillis_steele(combine: Combine, xs: Leaves) -> Leaves:
    """ceil(log2 n) steps. In each, every element takes in as many earlier ones as it holds."""
    for level in range(_levels(xs)):
        reach = 1 << level
        xs = _join(_slice(xs, 0, reach), combine(_slice(xs, 0, -reach), _slice(xs, reach)))
    return xs


def brent_kung(combine: Combine, xs: Leaves) -> Leaves:
    """Under 2 log2 n steps and 2n operations. Scans the pairs, then fills in between them."""
    length = len(xs[0])
    if length < 2:
        return xs
    odd = brent_kung(combine, combine(_slice(xs, 0, -1, 2), _slice(xs, 1, None, 2)))
    even = _slice(xs, 0, 1)
    if length > 2:
        even = _join(even, combine(_slice(odd, 0, (length - 1) // 2), _slice(xs, 2, None, 2)))
    return list(map(_alternate, even, odd))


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


def blocked(combine: Combine, xs: Leaves) -> Leaves:
    """Under 3 sqrt(n) steps and 2n operations, in code whose size does not grow with n.

    One loop scans all blocks side by side, another scans their totals, and a last step gives each
    block the total before it.
    """
    size = math.isqrt(len(xs[0]))
    if size < 2:
        return sequential(combine, xs)
    # Keeping at least one element ahead of the blocks gives the first block a total to take in.
    num_blocks = (len(xs[0]) - 1) // size
    ahead = len(xs[0]) - num_blocks * size

    def combine_blocks(left: Leaves, right: Leaves) -> Leaves:
        return [y[None] for y in combine([x[0] for x in left], [x[0] for x in right])]

    blocks = [x[ahead:].reshape(num_blocks, size, *x.shape[1:]).swapaxes(0, 1) for x in xs]
    within = sequential(combine_blocks, blocks)
    totals = sequential(combine, _join(_slice(xs, 0, ahead), [x[-1, :-1] for x in within]))
    before = [jnp.repeat(x, size, axis=0) for x in _slice(totals, ahead - 1)]
    rest = combine(before, [lax.collapse(x.swapaxes(0, 1), 0, 2) for x in within])
    return _join(_slice(totals, 0, ahead), rest)


PARALLEL = {run.__name__: run for run in (hillis_steele, brent_kung, sklansky, blocked)}


def _levels(xs: Leaves) -> int:
    return max(len(xs[0]) - 1, 0).bit_length()


def _slice(xs: Leaves, start: int, stop: int | None = None, stride: int = 1) -> Leaves:
    return [lax.slice_in_dim(x, start, stop, stride) for x in xs]


def _join(heads: Leaves, tails: Leaves) -> Leaves:
    return [lax.concatenate(pair, 0) for pair in zip(heads, tails)]


def _alternate(even: Array, odd: Array) -> Array:
    """Returns `even[0], odd[0], even[1], ...`. There may be one more of the even."""
    if len(even) > len(odd):
        return lax.concatenate([_alternate(even[:-1], odd), even[-1:]], 0)
    return lax.collapse(lax.concatenate([lax.expand_dims(x, [1]) for x in (even, odd)], 1), 0, 2)
