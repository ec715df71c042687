"""`vmap`: JAX's own, with other batching rules for `cond` and `while`.

A thin trace sits on top of JAX's batching trace, and swaps those two for their twins as they pass.
Nothing is staged that `jax.vmap` would not stage, so concrete values stay concrete, and custom
derivative rules keep their closures.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

import jax
from jax.extend import core, linear_util
from jax.interpreters import batching

from branchax._base import checks
from branchax._lanes.plan import STRATEGIES
from branchax._lanes.vmap.cond_rule import batch_cond
from branchax._lanes.vmap.intercept import Options, Site, swap_in_twins, twin_p
from branchax._lanes.vmap.while_rule import batch_while

F = TypeVar("F", bound=Callable[..., Any])


def vmap(
    fun: F,
    in_axes: int | Sequence[Any] | None = 0,
    out_axes: Any = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    spmd_axis_name: Hashable | tuple[Hashable, ...] | None = None,
    sum_match: bool = False,
    *,
    strategy: str = "auto",
    equinox_loops: bool = False,
) -> F:
    """`jax.vmap`, in which each lane pays only for its own branches and loop turns.

    >>> import jax.numpy as jnp
    >>> def halvings(x):
    ...     return jax.lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))[1]
    >>> vmap(halvings)(jnp.array([1.0, 8.0, 1000.0])).tolist()
    [0, 3, 10]

    Args:
        strategy: "auto" compacts the branches and loops that cost enough, "compact" all that can
            be, and "select" none. What could not be kept equal always takes JAX's own rule.
        equinox_loops: Also sheds finished lanes from Equinox's loops, such as Diffrax's solves.
            This trusts their promise that a lane's result does not depend on its batch.

    The other arguments are `jax.vmap`'s. `explain` tells what was done to each branch and loop.
    """
    checks.check_choice("strategy", strategy, STRATEGIES)
    checks.check_function("fun", fun)
    options = Options(strategy, equinox_loops, has_named_axis=axis_name is not None)

    @functools.wraps(fun, updated=())
    def with_twins(*args: Any, **kwargs: Any) -> Any:
        return _intercepted(fun, options, *args, **kwargs)

    mapped = jax.vmap(
        with_twins, in_axes, out_axes, axis_name, axis_size, spmd_axis_name, sum_match
    )
    return cast(F, mapped)


def _intercepted(fun: Callable[..., Any], options: Options, /, *args: Any, **kwargs: Any) -> Any:
    with core.take_current_trace() as batch_trace:
        trace = _SwappingTrace(batch_trace, options)
    with core.set_current_trace(trace):
        return fun(*args, **kwargs)


_intercepted_subfun = linear_util.transformation2(_intercepted)


class _SwappingTrace(jax.core.Trace):
    """Has no tracers of its own, and hands everything on to the batching trace below it."""

    def __init__(self, parent_trace: Any, options: Options) -> None:
        super().__init__()
        self.parent_trace, self._options = parent_trace, options
        self.requires_low = parent_trace.requires_low

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        primitive, params = swap_in_twins(primitive, params, self._options)
        return self.parent_trace.process_primitive(primitive, args, params)

    def process_custom_jvp_call(self, primitive: Any, fun: Any, *rest: Any, **params: Any) -> Any:
        fun = _intercepted_subfun(fun, self._options)
        return self.parent_trace.process_custom_jvp_call(primitive, fun, *rest, **params)

    def process_custom_vjp_call(self, primitive: Any, fun: Any, *rest: Any, **params: Any) -> Any:
        fun = _intercepted_subfun(fun, self._options)
        return self.parent_trace.process_custom_vjp_call(primitive, fun, *rest, **params)

    def process_call(self, *args: Any) -> Any:
        return self.parent_trace.process_call(*args)

    def stage_value(self, value: Any) -> Any:
        return self.parent_trace.stage_value(value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parent_trace, name)


def _batch_twin(
    axis_data: Any, args: Any, dims: Any, *, stock: core.Primitive, options: Options, **params: Any
) -> Any:
    rule = batch_cond if stock is jax.lax.cond_p else batch_while
    return rule(Site(stock, axis_data, list(args), list(dims), params, options))


batching.fancy_primitive_batchers[twin_p] = _batch_twin
