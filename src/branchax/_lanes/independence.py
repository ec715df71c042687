"""Proves that a batched function's lanes depend on neither their position nor each other.

Two traces, at different numbers of lanes, are walked side by side. They must be the same program
with the same constants. The one axis on which a variable's two shapes differ is its lane axis, and
every operation must treat that axis as a plain batch. What is not understood fails the proof.

Known gap: `x[jnp.arange(len(x)), i]` is independent, but reads as a use of position.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from branchax._base.checks import is_key
from branchax._lanes.axis_rules import AXIS_RULES
from branchax._lanes.batch_function import BatchFunction
from branchax._tracing.compat import AnyJaxpr, is_jaxpr
from branchax._tracing.jaxprs import CALLS, inner_jaxprs, source_line, without_dead_code

_CONTROL_FLOW = {"cond", "scan", "while"}
_PASS_THROUGH = {"device_put", "optimization_barrier"}  # Output `i` is operand `i`.
_SHAPE_PARAMS = {"limit_indices", "new_sizes", "shape", "slice_sizes"}
_MIXES = "mixes lanes"

# A reshape can merge the lane axis with its neighbours, as in [B, T, D] -> [B * T, D]. A
# variable's stride is then the distance between two lanes along the merged axis. It is None where
# any stride would be true: without a lane axis, or if the variable is constant along it.
Stride = int | None


class _Unproved(Exception):
    def __init__(self, eqn: JaxprEqn | None, problem: str) -> None:
        self.eqn, self.problem = eqn, problem
        self.line = "" if eqn is None else source_line(eqn)

    def __str__(self) -> str:
        if self.eqn is None:
            return f"it {self.problem}"
        name = self.eqn.primitive.name
        subject = "`ode.solve` or `nested`" if name == "lane_map" else f"`{name}`"
        return f"{subject} at {self.line} {self.problem}"


def find_dependence(function: BatchFunction, sizes: Sequence[int]) -> str | None:
    """Traces a function at `sizes`. Returns None if it can run at them, or else the reason."""
    full = function.num_lanes
    if full == 1:
        return None  # There is no other position, and no other lane.
    # Lanes are reordered even in a chunk as large as the batch, and a proof takes two sizes.
    for size in [size for size in sizes if size != full] or [2 * full]:
        try:
            function.trace_at(size)
        except Exception as error:  # The user's code may raise anything at a size it cannot take.
            return f"it fails on {size} lanes ({str(error).strip().partition(chr(10))[0]})"
        try:
            _Comparison(full, size).jaxprs(function.jaxpr, function.traces[size], None, None)
        except _Unproved as reason:
            return str(reason)
    return None


class _Comparison:
    """Walks one jaxpr beside its twin."""

    def __init__(self, size: int, twin_size: int) -> None:
        self._sizes = size, twin_size
        self._twins: dict[Any, Any] = {}
        self._strides: dict[Any, Stride] = {}
        self._consts: tuple[dict[Any, Any], ...] = ()

    def jaxprs(
        self, jaxpr: AnyJaxpr, twin: AnyJaxpr, strides: list[Stride] | None, caller: JaxprEqn | None
    ) -> list[Stride]:
        """Returns the outputs' strides. With no `strides`, the inputs' are taken to be 1."""
        (jaxpr, consts), (twin, twin_consts) = without_dead_code(jaxpr), without_dead_code(twin)
        self._consts = dict(zip(jaxpr.invars, consts)), dict(zip(twin.invars, twin_consts))
        inputs = jaxpr.invars[len(consts) :]
        self._define(inputs, twin.invars[len(twin_consts) :], strides or [1] * len(inputs))
        for eqn, twin_eqn in zip(jaxpr.eqns, twin.eqns):
            try:
                self._define(eqn.outvars, twin_eqn.outvars, self._equation(eqn, twin_eqn))
            except _Unproved as reason:
                # Inside `jax.numpy`'s own jitted functions, no line is the user's.
                reason.line = reason.line or source_line(eqn)
                raise
        if len(jaxpr.eqns) != len(twin.eqns):
            raise _Unproved(caller, "runs other code for another number of lanes")
        return self._read(jaxpr.outvars, twin.outvars, caller)

    def _define(
        self, variables: Sequence[Any], twins: Sequence[Any], strides: list[Stride]
    ) -> None:
        self._twins.update(zip(variables, twins))
        self._strides.update(zip(variables, strides))

    def _read(
        self, atoms: Sequence[Any], twins: Sequence[Any], eqn: JaxprEqn | None
    ) -> list[Stride]:
        if len(atoms) != len(twins) or not all(map(self._correspond, atoms, twins)):
            raise _Unproved(eqn, "uses a value that changes with the number of lanes")
        return [None if isinstance(atom, Literal) else self._strides.get(atom) for atom in atoms]

    def _correspond(self, atom: Any, twin: Any) -> bool:
        if isinstance(atom, Literal) or isinstance(twin, Literal):
            return type(atom) is type(twin) and _same_value(atom.val, twin.val)
        consts, twin_consts = self._consts
        if atom in consts:
            return twin in twin_consts and _same_value(consts[atom], twin_consts[twin])
        return self._twins[atom] is twin

    def _lane_axis(self, atom: Any, twin: Any, eqn: JaxprEqn) -> int | None:
        shape, twin_shape = getattr(atom.aval, "shape", ()), getattr(twin.aval, "shape", ())
        if shape == twin_shape:
            return None
        axis, *more = (i for i, (a, b) in enumerate(zip((*shape, 0), (*twin_shape, 0))) if a != b)
        if more or len(shape) != len(twin_shape):
            raise _Unproved(eqn, _MIXES)
        multiple, remainder = divmod(shape[axis], self._sizes[0])
        if remainder or twin_shape[axis] != multiple * self._sizes[1]:
            raise _Unproved(eqn, _MIXES)
        return axis

    def _equation(self, eqn: Any, twin: Any) -> list[Stride]:
        name = eqn.primitive.name
        if eqn.primitive is not twin.primitive or len(eqn.outvars) != len(twin.outvars):
            raise _Unproved(eqn, "is replaced by other code for another number of lanes")
        strides = self._read(eqn.invars, twin.invars, eqn)
        if name in CALLS:
            (body,), (twin_body,) = inner_jaxprs(eqn), inner_jaxprs(twin)
            return _Comparison(*self._sizes).jaxprs(body, twin_body, strides, eqn)
        if name == "note":
            return []
        if name in _PASS_THROUGH:
            return strides
        if eqn.effects:
            raise _Unproved(eqn, "has a side effect")

        in_axes = [self._lane_axis(a, b, eqn) for a, b in zip(eqn.invars, twin.invars)]
        out_axes = [self._lane_axis(a, b, eqn) for a, b in zip(eqn.outvars, twin.outvars)]
        lanes = [(i, axis) for i, axis in enumerate(in_axes) if axis is not None]
        has_lanes = any(axis is not None for axis in (*in_axes, *out_axes))
        if lanes and name not in (*AXIS_RULES, *_CONTROL_FLOW, "reshape"):
            raise _Unproved(eqn, "is not known to keep lanes apart")
        self._compare_params(eqn, twin, _SHAPE_PARAMS if has_lanes else set())

        if name in _CONTROL_FLOW:
            return self._control_flow(eqn, [*in_axes, *out_axes])
        if not lanes:
            _check_source(eqn, out_axes[0])
            return [None] * len(out_axes)
        if name == "reshape":
            return [self._reshaped(eqn, lanes[0][1], out_axes[0], strides[0] or 1)]
        return [_batched(eqn, twin, lanes, out_axes, strides)] * len(out_axes)

    def _compare_params(self, eqn: Any, twin: Any, ignored: set[str]) -> None:
        for name in eqn.params.keys() - ignored - {"computation"}:
            value, twin_value = eqn.params[name], twin.params.get(name)
            if is_jaxpr(value) or name == "branches":
                continue
            if not _same_param(value, twin_value):
                raise _Unproved(eqn, f"has a `{name}` that changes with the number of lanes")
        for body, twin_body in zip(inner_jaxprs(eqn), inner_jaxprs(twin), strict=True):
            _Comparison(*self._sizes).jaxprs(body, twin_body, None, eqn)

    def _control_flow(self, eqn: Any, axes: list[int | None]) -> list[Stride]:
        """The bodies have been compared for strides of 1, so no merged axis may cross."""
        for atom, axis in zip((*eqn.invars, *eqn.outvars), axes):
            if axis is not None and atom.aval.shape[axis] != self._sizes[0]:
                raise _Unproved(eqn, "carries an array whose lanes are merged with another axis")
        return [1] * len(eqn.outvars)

    def _reshaped(self, eqn: Any, axis: int, new_axis: int | None, stride: int) -> int:
        shape, new_shape = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
        if new_axis is None or eqn.params["dimensions"] is not None or 0 in shape:
            raise _Unproved(eqn, _MIXES)
        flat_stride = stride * math.prod(shape[axis + 1 :])
        new_stride, remainder = divmod(flat_stride, math.prod(new_shape[new_axis + 1 :]))
        if remainder or new_shape[new_axis] % (new_stride * self._sizes[0]):
            raise _Unproved(eqn, _MIXES)
        return new_stride


def _check_source(eqn: Any, axis: int | None) -> None:
    """An operation that reads no lanes may only create lanes that are all alike."""
    name = eqn.primitive.name
    is_uniform = name in ("broadcast_in_dim", "empty") or (
        name == "iota" and eqn.params["dimension"] != axis
    )
    if axis is not None and not is_uniform:
        raise _Unproved(eqn, "gives each lane a value that depends on its position")


def _batched(
    eqn: Any,
    twin: Any,
    lanes: list[tuple[int, int]],
    out_axes: list[int | None],
    strides: list[Stride],
) -> Stride:
    rule = AXIS_RULES[eqn.primitive.name]
    targets = {rule(each, operand, axis) for each in (eqn, twin) for operand, axis in lanes}
    known = {strides[operand] for operand, _ in lanes} - {None}
    if None in targets or len(targets.union(out_axes)) > 1 or len(known) > 1:
        raise _Unproved(eqn, _MIXES)
    return known.pop() if known else None


def _same_param(value: Any, twin: Any) -> bool:
    if isinstance(value, (float, np.generic, np.ndarray)):
        return _same_value(value, twin)  # A fill value of NaN is not equal to itself.
    return value is twin or bool(value == twin)


def _same_value(value: Any, twin: Any) -> bool:
    if value is twin:
        return True
    if isinstance(value, jax.core.Tracer) or isinstance(twin, jax.core.Tracer):
        return False
    value, twin = _as_numpy(value), _as_numpy(twin)
    return (value.shape, value.dtype, value.tobytes()) == (twin.shape, twin.dtype, twin.tobytes())


def _as_numpy(value: Any) -> np.ndarray:
    if isinstance(value, jax.Array) and is_key(value):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    return np.asarray(value)
