"""Twins of `cond` and `while`, which differ from them in their batching rule alone.

A twin lives only until the batching trace reaches it, so it needs no other rule. It holds the
user's jaxprs untouched: its rule decides how the branches and loops inside them are to be treated.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array, lax
from jax.extend import linear_util
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import batching

from branchax._lanes.notes import Step, note
from branchax._tracing.compat import AnyJaxpr
from branchax._tracing.jaxprs import CALLS, CUSTOM_RULES, map_eqns, map_jaxprs

# JAX batches every jaxpr that these hold, so no twin is left behind in one.
_CONTAINERS = CALLS | {"custom_linear_solve", "scan"}


class Options(NamedTuple):
    strategy: str
    # Returns the results of a loop or branch from a kernel, or None. Without it, none is offered.
    as_kernel: Callable[["Site"], list[Array] | None] | None = None
    fewest_lanes: float = 0  # That a loop must have to shrink.


twin_p = Primitive("lane_aware")
twin_p.multiple_results = True
twin_p.def_effectful_abstract_eval(
    lambda *avals, stock, options, **params: stock.abstract_eval(*avals, **params)
)

# JAX caches traces and executables by jaxpr, so one jaxpr must always give the same twin.
_twinned: weakref.WeakKeyDictionary[Any, dict[Options, Any]] = weakref.WeakKeyDictionary()


def swap_in_twins(
    primitive: Primitive, params: dict[str, Any], options: Options
) -> tuple[Primitive, dict[str, Any]]:
    if primitive in (lax.cond_p, lax.while_p) and "branches_platforms" not in params:
        return twin_p, {**params, "stock": primitive, "options": options}
    if primitive.name in _CONTAINERS or primitive is lax.cond_p:
        return primitive, map_jaxprs(lambda jaxpr: with_twins(jaxpr, options), params)
    return primitive, params


def with_twins(jaxpr: AnyJaxpr, options: Options) -> AnyJaxpr:
    def swapped(eqn: JaxprEqn) -> JaxprEqn:
        primitive, params = swap_in_twins(eqn.primitive, eqn.params, options)
        if eqn.primitive.name in CUSTOM_RULES:
            params = _with_twins_in_rules(params, options)
        return eqn if params is eqn.params else eqn.replace(primitive=primitive, params=params)

    known = _twinned.setdefault(jaxpr, {})
    if options not in known:
        twinned = map_eqns(swapped, jaxpr)
        known[options] = None if twinned is jaxpr else twinned  # Or it would keep its key alive.
    return known[options] or jaxpr


def _with_twins_in_rules(params: dict[str, Any], options: Options) -> dict[str, Any]:
    """Reaches a `custom_jvp`'s rule, or a `custom_vjp`'s forward pass, once it is traced."""
    name = "jvp_jaxpr_fun" if "jvp_jaxpr_fun" in params else "fwd_jaxpr_thunk"
    return params | {name: _twinning(params[name], options)}


@linear_util.transformation2
def _twinning(trace_rule: Callable[..., Any], options: Options, *zeros: bool) -> tuple[Any, ...]:
    jaxpr, *rest = trace_rule(*zeros)
    return with_twins(jaxpr, options), *rest


@dataclass(frozen=True)
class Site:
    """A `cond` or a `while`, as its batching rule sees it."""

    stock: Primitive
    axis_data: Any
    args: list[Array]
    dims: list[int | None]
    params: dict[str, Any]
    options: Options

    @property
    def num_lanes(self) -> int:
        return self.axis_data.size

    def by_jaxs_rule(self) -> Any:
        """Applies `jax.vmap`'s rule here, and ours further in."""
        params = map_jaxprs(lambda jaxpr: with_twins(jaxpr, self.options), self.params)
        rule = batching.fancy_primitive_batchers[self.stock]
        return rule(self.axis_data, self.args, self.dims, **params)

    def as_kernel(self) -> Any:
        """Returns the batching rule's result if a kernel is taken, and otherwise None."""
        outputs = self.options.as_kernel and self.options.as_kernel(self)
        return (outputs, [0] * len(outputs)) if outputs else None

    def leave_to_jax(self, reason: str) -> Any:
        note(Step(self.stock.name, self.num_lanes, False, "left to jax.vmap", reason))
        return self.by_jaxs_rule()

    def lanes_first(self, mapped: list[bool]) -> list[Array]:
        """Returns the arguments, of which those `mapped` have a leading lane axis."""
        return [
            batching.bdim_at_front(x, dim, self.num_lanes) if is_mapped else x
            for x, dim, is_mapped in zip(self.args, self.dims, mapped)
        ]
