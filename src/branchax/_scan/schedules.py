"""The parallel schedules by name, and the one that is made of loops."""

import functools
import math

import jax.numpy as jnp
from jax import lax

from branchax._scan.loop import Combine, Leaves, Loop
from branchax._scan.sequential import sequential
from branchax._scan.trees import brent_kung, hillis_steele, joined, rows_of, sklansky


def blocked(combine: Combine, xs: Leaves) -> Leaves:
    """Under 3 sqrt(n) steps and 2n operations, in code whose size does not grow with n.

    One loop scans all blocks side by side, another scans their totals, and a last step gives each
    block the total before it.
    """
    in_a_loop = functools.partial(sequential, reverse=False, loop=Loop())
    size = math.isqrt(len(xs[0]))
    if size < 2:
        return in_a_loop(combine, xs)
    # Keeping at least one element ahead of the blocks gives the first block a total to take in.
    num_blocks = (len(xs[0]) - 1) // size
    ahead = len(xs[0]) - num_blocks * size

    def combine_blocks(left: Leaves, right: Leaves) -> Leaves:
        return [y[None] for y in combine([x[0] for x in left], [x[0] for x in right])]

    blocks = [x[ahead:].reshape(num_blocks, size, *x.shape[1:]).swapaxes(0, 1) for x in xs]
    within = in_a_loop(combine_blocks, blocks)
    totals = in_a_loop(combine, joined(rows_of(xs, 0, ahead), [x[-1, :-1] for x in within]))
    before = [jnp.repeat(x, size, axis=0) for x in rows_of(totals, ahead - 1)]
    rest = combine(before, [lax.collapse(x.swapaxes(0, 1), 0, 2) for x in within])
    return joined(rows_of(totals, 0, ahead), rest)


PARALLEL = {run.__name__: run for run in (hillis_steele, brent_kung, sklansky, blocked)}
