"""Gives a `jax.custom_vjp` function a forward derivative, for the solver's own use.

That derivative chooses steps and times crossings. What the user gets still comes from their rule.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.extend.core.primitives import closed_call_p

from branchax._tracing import jacobians
from branchax._tracing.compat import AnyJaxpr, split_consts
from branchax._tracing.jaxprs import (
    FOREIGN_CALLS,
    apply_eqn,
    find_eqn,
    map_eqns,
    map_jaxprs,
    trace_and_rewrite,
)
from branchax._tracing.masks import fill, pick


def with_forward_rules(fun: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `fun`, which `jax.jvp` can now be applied to."""

    def rewritten(*args: Any) -> Any:
        return trace_and_rewrite(lambda jaxpr: split_consts(_rewritten(jaxpr)), fun, *args)(*args)

    return rewritten


def _rewritten(jaxpr: AnyJaxpr) -> AnyJaxpr:
    def change(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive.name != "custom_vjp_call":
            params = map_jaxprs(_rewritten, eqn.params)
            return eqn if params is eqn.params else eqn.replace(params=params)
        body = _rewritten(eqn.params["call_jaxpr"])
        if find_eqn(body, FOREIGN_CALLS):
            body = jax.make_jaxpr(_by_its_rule(eqn))(*body.in_avals)
        return eqn.replace(primitive=closed_call_p, params={"call_jaxpr": body})

    return map_eqns(change, jaxpr)


def _by_its_rule(eqn: Any) -> Callable[..., list[Array]]:
    """Code that JAX cannot see has only its rule, which is run once for each number it returns."""
    call = jax.custom_jvp(lambda *args: apply_eqn(eqn, args))

    def jvp(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
        perturbed = [not isinstance(t, jax.custom_derivatives.SymbolicZero) for t in tangents]
        direction = jacobians.coordinates(pick(perturbed, tangents))
        results, vjp = jax.vjp(
            lambda *xs: apply_eqn(eqn, fill(perturbed, xs, primals)), *pick(perturbed, primals)
        )

        def row(seed: Array) -> Array:
            return jacobians.coordinates(vjp(jacobians.from_coordinates(seed, results)))

        seeds = jnp.eye(jacobians.count_columns(results), dtype=direction.dtype)
        moved = jacobians.contract(lax.map(row, seeds), direction)
        return results, jacobians.from_coordinates(moved, results)

    call.defjvp(jvp, symbolic_zeros=True)
    return call
