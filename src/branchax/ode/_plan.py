"""How a solve runs on a platform: as a kernel or in XLA, and with what precision of products."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from branchax._lanes.kernel_cost import Verdict
from branchax._lanes.vmap.obstacles import find_kernel_obstacle
from branchax._tracing import cost
from branchax._tracing.compat import FUSES_ONLY_TINY_LOOPS, AnyJaxpr
from branchax._tracing.jaxprs import map_eqns, map_jaxprs
from branchax.ode._problem import Problem

# Sizes count the numbers that are integrated: the state and its sensitivities.
_MOST_FOR_A_THREAD = 64
_MOST_FOR_A_KERNEL = 4096
# Nanoseconds of matrix products in one slope. XLA is better at more. A GPU's is not measured.
_MOST_PRODUCTS = {"cpu": 100, "cuda": 1000}


def weigh_kernel(problem: Problem, size: int, grid: tuple[int, ...], platform: str) -> Verdict:
    """Judges one kernel for solves that each integrate `size` numbers."""
    objection = next(filter(None, map(find_kernel_obstacle, problem.jaxprs)), None)
    if size > _MOST_FOR_A_KERNEL:
        objection = f"it integrates {size:,} numbers, which XLA spreads better"
    elif cost.estimate_cost(problem.dynamics.jaxpr).matmul > _MOST_PRODUCTS.get(platform, 0):
        objection = "f has matrix products that XLA does better"
    elif platform == "cpu" and math.prod(grid) == 1 and not FUSES_ONLY_TINY_LOOPS:
        objection = "XLA compiles a single solve into one function already"
    reason = objection or f"it integrates {size:,} numbers"
    return Verdict(objection is None, reason, is_wide=size > _MOST_FOR_A_THREAD)


def with_full_precision(fun: Callable[..., list[Array]], *args: Array) -> list[Array]:
    """Returns `fun(*args)`, with all bits kept in each product whose precision was not chosen.

    On a GPU, a float32 matrix product has 10 bits by default, and no tolerance could be met. On a
    CPU it has them all, and asking for them selects slower code.
    """
    return jaxpr_as_fun(_at_full_precision(jax.make_jaxpr(fun)(*args)))(*args)


def _at_full_precision(jaxpr: AnyJaxpr) -> AnyJaxpr:
    def change(eqn: JaxprEqn) -> JaxprEqn:
        params: dict[str, Any] = map_jaxprs(_at_full_precision, eqn.params)
        if params.get("precision", ()) is None:
            params = {**params, "precision": (lax.Precision.HIGHEST,) * 2}
        return eqn if params is eqn.params else eqn.replace(params=params)

    return map_eqns(change, jaxpr)
