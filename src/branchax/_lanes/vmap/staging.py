"""Stages what a mapped function does with its lanes, and runs the rest as `jax.vmap` would.

So a value that is the same in all lanes stays concrete outside `jit`, may be kept by the function,
as a cache or a stateful library does, and is computed once and not in each lane of a kernel.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend import core

from branchax._tracing.compat import AnyJaxpr, split_consts

_FREE = {"broadcast_in_dim", "convert_element_type", "iota", "reshape", "stage"}


def stage_lanes(thunk: Callable[[], list[Array]], lanes: Any) -> tuple[AnyJaxpr, list[Array]]:
    """Returns a jaxpr of one lane and its inputs. `lanes` is the batching trace."""
    with core.take_current_trace() as outer:
        pass

    def staged() -> list[Array]:
        with core.take_current_trace() as staging:
            trace = _StagingTrace(staging, outer, lanes)
        with core.set_current_trace(trace):
            return list(map(trace.staged, thunk()))

    return split_consts(jax.make_jaxpr(staged)())


def belongs_to(x: Any, trace: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and x._trace is trace


class _StagingTrace(jax.core.Trace):
    """Has no tracers of its own, and hands each operation to one of two other traces."""

    def __init__(self, staging: Any, outer: Any, lanes: Any) -> None:
        super().__init__()
        self._staging, self._outer, self._lanes = staging, outer, lanes
        self.requires_low = outer.requires_low
        # Constants such as `jnp.zeros(9)` are made in both, so that a kernel's compiler sees them.
        self._constants: dict[int, tuple[Any, Any]] = {}

    def staged(self, x: Any) -> Any:
        return self._constants.get(id(x), (x, x))[1]

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        staged = list(map(self.staged, args))
        if any(map(self._may_differ_by_lane, args)) or _has_effects(primitive, args, params):
            return self._staging.process_primitive(primitive, staged, params)
        result = self._outer.process_primitive(primitive, args, params)
        if primitive.name in _FREE and all(map(self._is_constant, args)):
            copy = self._staging.process_primitive(primitive, staged, params)
            self._constants[id(result)] = result, copy
        return result

    def _may_differ_by_lane(self, x: Any) -> bool:
        return belongs_to(x, self._staging) or belongs_to(x, self._lanes)

    def _is_constant(self, x: Any) -> bool:
        return id(x) in self._constants or not isinstance(x, jax.core.Tracer)

    # These may close over anything.
    def process_custom_jvp_call(self, *args: Any, **params: Any) -> Any:
        return self._staging.process_custom_jvp_call(*args, **params)

    def process_custom_vjp_call(self, *args: Any, **params: Any) -> Any:
        return self._staging.process_custom_vjp_call(*args, **params)

    def process_call(self, *args: Any) -> Any:
        return self._staging.process_call(*args)

    def stage_value(self, value: Any) -> Any:
        if self._may_differ_by_lane(value):
            return value
        result = self._outer.stage_value(value)
        if self._is_constant(value):
            self._constants[id(result)] = result, self._staging.stage_value(self.staged(value))
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._staging, name)


def _has_effects(primitive: Any, args: Any, params: Any) -> bool:
    """Such operations must keep their order."""
    return bool(primitive.abstract_eval(*map(jax.typeof, args), **params)[1])
