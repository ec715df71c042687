"""Dissolves the calls of `jit` in a jaxpr, so that each operation can be placed on its own."""

import jax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from branchax._tracing.compat import INLINE, AnyJaxpr
from branchax._tracing.jaxprs import map_eqns


def inline_jits(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """Returns a closed jaxpr with each `jit` outside of loops and branches replaced by its body."""

    def opened(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive.name != "jit":
            return eqn
        inner = inline_jits(eqn.params["jaxpr"])
        return eqn.replace(params={**eqn.params, "jaxpr": inner, "inline": INLINE})

    marked = map_eqns(opened, jaxpr)
    return jaxpr if marked is jaxpr else jax.make_jaxpr(jaxpr_as_fun(marked))(*jaxpr.in_avals)
