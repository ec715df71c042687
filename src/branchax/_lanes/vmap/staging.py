"""Stages what a mapped function does with its lanes, and runs the rest as `jax.vmap` would.

So a value that is the same in all lanes stays concrete outside `jit`, may be kept by the function,
as a cache or a stateful library does, and is computed once and not in each lane of a kernel.
"""

import copy
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend import core

from branchax._tracing.compat import AnyJaxpr, belongs_to, split_consts
from branchax._tracing.jaxprs import is_staging

_FREE = {"broadcast_in_dim", "convert_element_type", "iota", "reshape", "stage"}


def stage_lanes(thunk: Callable[[], list[Array]], lanes: Any) -> tuple[AnyJaxpr, list[Array]]:
    """Returns a jaxpr of one lane and its inputs. `lanes` is the batching trace."""
    with core.take_current_trace() as outer:
        pass
    is_eager = not is_staging()

    def staged() -> list[Array]:
        with core.take_current_trace() as staging:
            trace = _StagingTrace(staging, outer, lanes, is_eager)
        with core.set_current_trace(trace):
            return list(map(trace.staged, thunk()))

    return split_consts(jax.make_jaxpr(staged)())


class _StagingTrace(jax.core.Trace):
    """Has no tracers of its own, and hands each operation to one of two other traces."""

    def __init__(self, staging: Any, outer: Any, lanes: Any, is_eager: bool) -> None:
        super().__init__()
        self._staging, self._outer, self._lanes = staging, outer, lanes
        self.requires_low = outer.requires_low
        # Constants such as `jnp.zeros(9)` are made in both, so that a kernel's compiler sees them.
        self._constants: dict[int, tuple[Any, Any]] = {}
        self._is_eager = is_eager
        self._snapshots: dict[int, np.ndarray] = {}

    def staged(self, x: Any) -> Any:
        """Returns what stands for a value in the jaxpr."""
        if id(x) in self._constants:
            return self._constants[id(x)][1]
        return self._snapshot(x) if self._is_eager and isinstance(x, np.ndarray) else x

    def _snapshot(self, x: np.ndarray) -> np.ndarray:
        """Outside `jit`, `jax.vmap` reads an array at once, so the function may then change it."""
        known = self._snapshots.get(id(x))
        if known is None or jax.typeof(known) != jax.typeof(x) or known.tobytes() != x.tobytes():
            known = self._snapshots[id(x)] = copy.deepcopy(x)
        return known

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        staged = list(map(self.staged, args))
        if any(map(self._may_differ_by_lane, args)) or _has_effects(primitive, args, params):
            return self._staging.process_primitive(primitive, staged, params)
        result = self._outer.process_primitive(primitive, args, params)
        if primitive.name in _FREE and all(map(self._is_constant, args)):
            staged_result = self._staging.process_primitive(primitive, staged, params)
            self._constants[id(result)] = result, staged_result
        return result

    def _may_differ_by_lane(self, x: Any) -> bool:
        return belongs_to(x, self._staging) or belongs_to(x, self._lanes)

    def _is_constant(self, x: Any) -> bool:
        return id(x) in self._constants or not isinstance(x, jax.core.Tracer)

    # These may close over anything.
    def process_custom_jvp_call(
        self, primitive: Any, fun: Any, jvp: Any, args: Any, /, **params: Any
    ) -> Any:
        staged = list(map(self.staged, args))
        return self._staging.process_custom_jvp_call(primitive, fun, jvp, staged, **params)

    def process_custom_vjp_call(
        self, primitive: Any, fun: Any, fwd: Any, bwd: Any, args: Any, /, **params: Any
    ) -> Any:
        staged = list(map(self.staged, args))
        return self._staging.process_custom_vjp_call(primitive, fun, fwd, bwd, staged, **params)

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
