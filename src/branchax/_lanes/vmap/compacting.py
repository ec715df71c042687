"""JAX's `vmap`, with other batching rules for `cond` and `while`.

A thin trace sits on top of JAX's batching trace, and swaps those two for replacement primitives as
they pass. Nothing is staged that `jax.vmap` would not stage, so concrete values stay concrete, and
custom derivative rules keep their closures.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core, linear_util
from jax.interpreters import batching

from branchax._lanes.vmap.cond_rule import batch_cond
from branchax._lanes.vmap.intercept import Options, Site, replace_primitive, replacement_p
from branchax._lanes.vmap.tape import evaluated
from branchax._lanes.vmap.while_rule import batch_while


def compacting_vmap(
    fun: Callable[..., Any], options: Options, *axes: Any, **named_axes: Any
) -> Callable[..., Any]:
    """Returns `jax.vmap(fun, *axes, **named_axes)`, whose branches and loops are compacted."""

    @functools.wraps(fun, updated=())
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        return _intercepted(fun, options, *args, **kwargs)

    return jax.vmap(intercepted, *axes, **named_axes)


def _intercepted(fun: Callable[..., Any], options: Options, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `fun` with a `_SwappingTrace` on top of the current batching trace."""
    with core.take_current_trace() as batch_trace:
        trace = _SwappingTrace(batch_trace, options)
    with core.set_current_trace(trace):
        return fun(*args, **kwargs)


@linear_util.transformation2
def _intercepted_subfun(fun: Callable[..., Any], options: Options, /, *args: Any) -> Any:
    return jax.tree.map(evaluated, _intercepted(fun, options, *args))


class _SwappingTrace(jax.core.Trace):
    """Has no tracers of its own, and hands everything on to the batching trace below it.

    A custom rule may close over a result on a tape, which is replaced by its value here.
    """

    def __init__(self, parent_trace: Any, options: Options) -> None:
        super().__init__()
        self.parent_trace, self._options = parent_trace, options
        self.requires_low = parent_trace.requires_low

    def process_primitive(self, primitive: core.Primitive, args: Any, params: Any, /) -> Any:
        primitive, params = replace_primitive(primitive, params, self._options)
        return self.parent_trace.process_primitive(primitive, list(map(evaluated, args)), params)

    def process_custom_jvp_call(
        self, primitive: core.Primitive, fun: Any, jvp: Any, args: Any, /, **params: Any
    ) -> Any:
        fun, jvp = (_intercepted_subfun(each, self._options) for each in (fun, jvp))
        args = list(map(evaluated, args))
        return self.parent_trace.process_custom_jvp_call(primitive, fun, jvp, args, **params)

    def process_custom_vjp_call(
        self, primitive: core.Primitive, fun: Any, fwd: Any, bwd: Any, args: Any, /, **params: Any
    ) -> Any:
        fun, fwd, bwd = (_intercepted_subfun(each, self._options) for each in (fun, fwd, bwd))
        args = list(map(evaluated, args))
        return self.parent_trace.process_custom_vjp_call(primitive, fun, fwd, bwd, args, **params)

    def process_call(self, *args: Any) -> Any:
        return self.parent_trace.process_call(*args)

    def stage_value(self, value: Any) -> Any:
        return self.parent_trace.stage_value(evaluated(value))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parent_trace, name)


def _batch_replacement(
    axis_data: Any,
    args: Any,
    dims: Sequence[int | None],
    *,
    original: core.Primitive,
    options: Options,
    **params: Any,
) -> Any:
    rule = batch_cond if original is jax.lax.cond_p else batch_while
    return rule(Site(original, axis_data, list(args), list(dims), params, options))


batching.fancy_primitive_batchers[replacement_p] = _batch_replacement
