"""One conditional that picks a chunk size for every branch, from how many lanes each has."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

T = TypeVar("T")
Sizes = tuple[int, ...]


class Cases(NamedTuple):
    sizes: list[Sizes]  # In each case, a size for each branch. With 0, it does not run.
    chosen: Int[Array, ""]

    def apply(self, run: Callable[[Sizes], T]) -> T:
        return lax.switch(self.chosen, [functools.partial(run, sizes) for sizes in self.sizes])


def for_two_branches(choices: Sequence[Sizes], num_lanes: int, count: Int[Array, ""]) -> Cases:
    """Returns the cases for a first branch of `count` lanes, and a second of all the others.

    Args:
        choices: The sizes of the first branch, and those of the second if it runs in chunks.
    """

    def case(*most_lanes: int) -> Sizes:
        pairs = zip(choices, most_lanes)
        return tuple(min(size for size in (0, *choice) if size >= most) for choice, most in pairs)

    # In case `k`, the first branch has more lanes than `limits[k - 1]`, and up to `limits[k]`.
    limits = sorted({0, *(min(size, num_lanes - 1) for size in choices[0]), num_lanes})
    sizes = [case(most, num_lanes - (below + 1)) for below, most in zip([-1, *limits], limits)]
    return Cases(sizes, jnp.sum(count > jnp.array(limits, jnp.int32), dtype=jnp.int32))


def top_ups(totals: Sequence[Sizes], counts: Int[Array, "branches"]) -> Cases:
    """Chooses the cheapest second chunks that hold the `counts` of lanes that the first did not.

    Either all branches are topped up alike, or one alone takes all that is left. So the code grows
    in step with the branches, and one common branch among rare ones does not cost a select.

    Args:
        totals: For each branch, what its two chunks may add up to, largest first. The smallest is
            the size of its first chunk.
    """
    extras = [[total - each[-1] for total in each] for each in totals]
    num_levels = max(map(len, extras))
    cases = {tuple(each[min(i, len(each) - 1)] for each in extras) for i in range(num_levels)}
    if num_levels > 2:  # With fewer, the plan is to keep the code small.
        numbers = range(len(extras))
        cases |= {tuple(extras[k][0] * (k == alone) for k in numbers) for alone in numbers}
    sizes = sorted(cases, key=lambda case: (sum(case), case))
    fits = (counts[None] <= jnp.array(sizes, jnp.int32)).all(axis=1)
    return Cases(sizes, jnp.argmax(fits))
