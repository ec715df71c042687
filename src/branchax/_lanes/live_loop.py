"""A loop that masks its own finished lanes, so that no `vmap` has to copy its carry to do so."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from branchax._lanes.loops import reduction_over_lanes
from branchax._tracing.compat import AnyJaxpr

S = TypeVar("S")


def while_live(is_live: Callable[[S], Array], step: Callable[[S], S], state: S) -> S:
    """A `lax.while_loop` whose `step` may be applied to a finished state, and must keep its result.

    Under `jax.vmap` it iterates until no lane is live. Under ours it drops finished lanes too.
    """

    def body(carry: tuple[Array, S]) -> tuple[Array, S]:
        state = step(carry[1])
        return is_live(state), state

    start = is_live(state), state
    return lax.while_loop(lambda carry: _any_live_p.bind(carry[0]), body, start)[1]


def is_live_loop(cond: AnyJaxpr) -> bool:
    """Recognises such a loop, whose first carry tells which lanes are live."""
    return [eqn.primitive for eqn in cond.eqns] == [_any_live_p]


_any_live_p = reduction_over_lanes("any_live", jnp.any)
