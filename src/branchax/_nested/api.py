"""`nested`: a function's derivative, taken in an inner pass and handed outward as a Jacobian."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

import jax
from jax import Array

from branchax._base import checks
from branchax._lanes.kernel_choice import KernelRequest, current_mode
from branchax._lanes.lane_function import ArrayResults, LaneFunction
from branchax._lanes.lane_map import call_per_lane
from branchax._nested import zero_tangents
from branchax._tracing import jacobians
from branchax._tracing.checking import show_to_checkify, without_checks
from branchax._tracing.closures import Hoister, replicated, sharded_like
from branchax._tracing.compat import split_consts
from branchax._tracing.jaxprs import used_inputs
from branchax._tracing.masks import pick
from branchax._tracing.sharding import with_axes

F = TypeVar("F", bound=Callable[..., Any])


def nested(fun: F, *, max_jacobian_size: int = jacobians.MAX_SIZE) -> F:
    """Returns `fun`, with its derivative taken in an inner pass of forward mode.

    That pass covers only the arguments and closed-over values that are being differentiated, and
    the outer derivative sees nothing but its Jacobian. So reverse mode works through
    `lax.while_loop`, and stores nothing for its iterations.

    >>> def doubled_past_100(x):
    ...     return jax.lax.while_loop(lambda x: x < 100, lambda x: 2 * x, x)
    >>> float(jax.grad(nested(doubled_past_100))(1.0))  # Seven doublings.
    128.0

    It is the derivative of the iterations that ran. Where a loop seeks a fixed point, its
    derivative may not have converged when it stops: wrap that loop in `lax.custom_root`.

    Args:
        fun: A function that can be traced, as for `jax.jit`, and differentiated in forward mode.
        max_jacobian_size: Refuses a derivative in `P` numbers of `N` outputs if `P * (P + N)` is
            more than this.
    """
    checks.check_function("fun", fun)
    limit = checks.check_count("max_jacobian_size", max_jacobian_size)

    @functools.wraps(fun, updated=())
    def nested_fun(*args: Any, **kwargs: Any) -> Any:
        return _call(lambda: fun(*args, **kwargs), limit)

    return cast(F, nested_fun)


def _call(thunk: Callable[[], Any], limit: int) -> Any:
    results, hoister = ArrayResults(thunk), Hoister()
    closure = hoister.trace("nested's function", lambda: list(map(replicated, results())))
    mode = current_mode()
    request = KernelRequest("nested", mode, only_if_faster=mode == "auto")
    program = Nested(closure.jaxpr, request, limit=limit)
    show_to_checkify(program.run, *hoister.inputs, runs=[closure.jaxpr])
    outputs = call_per_lane(replace(program, jaxpr=without_checks(closure.jaxpr)), *hoister.inputs)
    return results.restore(list(map(sharded_like, outputs, results.types)))


@dataclass(frozen=True)
class Nested(LaneFunction):
    """A function of one lane whose derivative is a product with its Jacobian."""

    limit: int = field(kw_only=True)

    def jvp(self, primals: list[Array], tangents: list[Any]) -> tuple[list[Array], list[Any]]:
        used = used_inputs(self.jaxpr)
        perturbed = [is_used and t is not None for is_used, t in zip(used, tangents)]
        moving = pick(perturbed, primals)
        if not jacobians.count_columns(moving):
            return call_per_lane(self, *primals), [None] * len(self.out_avals)
        jacobians.check_size("nested", moving, self.out_avals, self.limit, "do without nested")

        def inner_pass(*inputs: Array) -> tuple[list[Array], list[Any]]:
            return zero_tangents.push(self.run, inputs, jacobians.identity(inputs, perturbed))

        avals = [with_axes(jax.typeof(x), frozenset()) for x in primals]
        reason = f"nested {jacobians.ALWAYS_FORWARD}"
        with jacobians.forward_mode_only(reason, "move it out of the nested function"):
            traced, shapes = jax.make_jaxpr(inner_pass, return_shape=True)(*avals)
        jaxpr, consts = split_consts(traced)
        results = call_per_lane(replace(self, jaxpr=jaxpr), *consts, *primals)
        outputs, matrices = jax.tree.unflatten(jax.tree.structure(shapes), results)
        direction = jacobians.coordinates(pick(perturbed, tangents))
        return outputs, [j if j is None else _contract(j, direction) for j in matrices]


def _contract(jacobian: Array, direction: Array) -> Array:
    return zero_tangents.times_slope(jacobians.along_last(direction, jacobian), jacobian).sum(-1)
