"""A loop that masks its own finished lanes, so that no `vmap` has to copy its carry to do so."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from branchax._compat import AnyJaxpr

S = TypeVar("S")


def while_live(is_live: Callable[[S], Array], turn: Callable[[S], S], state: S) -> S:
    """A `lax.while_loop` whose `turn` may be applied to a finished state, and must keep its result.

    Under `jax.vmap` it turns until no lane is live. Under ours it sheds finished lanes too.
    """

    def body(carry: tuple[Array, S]) -> tuple[Array, S]:
        state = turn(carry[1])
        return is_live(state), state

    start = is_live(state), state
    return lax.while_loop(lambda carry: _any_live_p.bind(carry[0]), body, start)[1]


def is_live_loop(cond: AnyJaxpr) -> bool:
    """Recognises such a loop, whose first carry tells which lanes are live."""
    return [eqn.primitive for eqn in cond.eqns] == [_any_live_p]


_any_live_p = Primitive("any_live")
_any_live_p.def_impl(jnp.any)
_any_live_p.def_abstract_eval(
    lambda aval: aval.update(shape=(), sharding=aval.sharding.update(spec=()))
)
batching.primitive_batchers[_any_live_p] = lambda args, dims: (_any_live_p.bind(*args), None)
mlir.register_lowering(_any_live_p, mlir.lower_fun(jnp.any, multiple_results=False))
