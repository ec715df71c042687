"""Proves that a batched function's lanes depend on neither their position nor each other.

Two traces, at different numbers of lanes, are walked side by side. They must be the same program
with the same constants. The one axis on which a variable's two shapes differ is its lane axis, and
every operation must treat that axis as a plain batch. What is not understood fails the proof.
"""

import contextlib
import contextvars
import enum
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from branchax._base.checks import is_key
from branchax._lanes import positions
from branchax._lanes.axis_rules import AXIS_RULES
from branchax._lanes.batch_function import BatchFunction
from branchax._lanes.positions import Fact, Indices
from branchax._tracing.compat import AnyJaxpr, ArrayEqn, is_jaxpr
from branchax._tracing.derivative_rules import Enclosing, differentiable_operands, rule_of
from branchax._tracing.fingerprint import fingerprint
from branchax._tracing.jaxprs import (
    CALLS,
    inner_jaxprs,
    is_callback,
    source_line,
    without_dead_code,
)
from branchax._tracing.masks import pick
from branchax._tracing.traits import AxisRule, traits_of

_CONTROL_FLOW = {"cond", "scan", "while"}
_PASS_THROUGH = {"device_put", "optimization_barrier"}  # Output `i` is operand `i`.
_SHAPE_PARAMS = {"limit_indices", "new_sizes", "shape", "slice_sizes"}
_MIXES = "mixes lanes"
_POSITION = "gives each lane a value that depends on its position"

# A reshape can merge the lane axis with its neighbours, as in [B, T, D] -> [B * T, D]. A
# variable's stride is then the distance between two lanes along the merged axis. It is None where
# any stride would be true: without a lane axis, or if the variable is constant along it.
Stride = int | None
Known = Stride | Fact | Indices

# Set while functions are traced for a proof, which cannot follow a loop that drops finished lanes.
is_under_proof = contextvars.ContextVar("is_under_proof", default=False)


class Claim(enum.Enum):
    """What is to be proved."""

    INDEPENDENT_VALUES = "a lane's values depend on that lane alone, and there are no effects"
    INDEPENDENT = "so do its derivatives; callbacks are the caller's concern"
    ROW_BY_ROW = "as that, but lanes may depend on their position and their number"


class Unproved(Exception):
    """Why a claim could not be proved."""

    def __init__(self, eqn: JaxprEqn | None, problem: str) -> None:
        self.eqn, self.problem = eqn, problem
        self.line = "" if eqn is None else source_line(eqn)

    @property
    def mixes_lanes(self) -> bool:
        """Whether a lane was seen to read others, where something else was just not understood."""
        return self.problem == _MIXES

    def __str__(self) -> str:
        if self.eqn is None:
            return f"it {self.problem}"
        name = traits_of(self.eqn.primitive).label or self.eqn.primitive.name
        return f"`{name}` at {self.line} {self.problem}"


@contextlib.contextmanager
def under_proof(is_on: bool) -> Iterator[None]:
    """Sets `is_under_proof` for a block, if `is_on`."""
    token = is_under_proof.set(is_on or is_under_proof.get())
    try:
        yield
    finally:
        is_under_proof.reset(token)


def find_dependence(function: BatchFunction, sizes: Sequence[int]) -> str | None:
    """Traces a function at `sizes`. Returns None if it can run at them, or else the reason."""
    failure = try_to_prove(function, sizes, Claim.INDEPENDENT_VALUES)
    return None if failure is None else str(failure)


def try_to_prove(function: BatchFunction, sizes: Sequence[int], claim: Claim) -> Unproved | None:
    """Traces a function at `sizes`, and returns None if the claim is proved for them."""
    full = function.num_lanes
    if full == 1:
        return None  # There is no other position, and no other lane.
    # Lanes are reordered even in a chunk as large as the batch, and a proof takes two sizes.
    for size in [size for size in sizes if size != full] or [2 * full]:
        try:
            function.trace_at(size)
        except Exception as error:  # The user's code may raise anything at a size it cannot take.
            first_line = str(error).strip().partition("\n")[0]
            return Unproved(None, f"fails on {size} lanes ({first_line})")
        try:
            _Comparison((full, size), claim).jaxprs(
                function.jaxpr, function.traces[size], None, None
            )
        except Unproved as failure:
            return failure.with_traceback(None)
    return None


@dataclass
class _Comparison:
    """Walks a jaxpr beside `resized`, the same function traced at another number of lanes."""

    sizes: tuple[int, int]
    claim: Claim
    rules: Enclosing = frozenset()
    _resized: dict[Any, Any] = field(default_factory=dict)
    _known: dict[Any, Known] = field(default_factory=dict)
    _consts: tuple[dict[Any, Any], ...] = ()

    @property
    def _allows_position(self) -> bool:
        return self.claim is Claim.ROW_BY_ROW

    def _inner(self, rules: Enclosing | None = None) -> "_Comparison":
        return _Comparison(self.sizes, self.claim, rules or self.rules)

    def jaxprs(
        self,
        jaxpr: AnyJaxpr,
        resized: AnyJaxpr,
        known: list[Known] | None,
        caller: JaxprEqn | None,
        wanted: Sequence[bool] | None = None,
    ) -> list[Known]:
        """Returns what is known of the `wanted` outputs.

        With nothing `known`, the inputs' strides are taken to be 1, and no output may depend on
        a lane's position.
        """
        (jaxpr, consts), (resized, resized_consts) = (
            without_dead_code(j, wanted) for j in (jaxpr, resized)
        )
        self._consts = dict(zip(jaxpr.invars, consts)), dict(zip(resized.invars, resized_consts))
        inputs = jaxpr.invars[len(consts) :]
        self._define(inputs, resized.invars[len(resized_consts) :], known or [1] * len(inputs))
        for eqn, resized_eqn in zip(jaxpr.eqns, resized.eqns):
            try:
                self._define(eqn.outvars, resized_eqn.outvars, self._equation(eqn, resized_eqn))
            except Unproved as failure:
                # Inside `jax.numpy`'s own jitted functions, no line is the user's.
                failure.line = failure.line or source_line(eqn)
                raise
        if len(jaxpr.eqns) != len(resized.eqns):
            raise Unproved(caller, "runs other code for another number of lanes")
        outputs = self._read(jaxpr.outvars, resized.outvars, caller)
        if known is None and any(map(positions.depends_on_position, outputs)):
            raise Unproved(caller, _POSITION)
        return outputs

    def _define(
        self, variables: Sequence[Any], all_resized: Sequence[Any], known: list[Known]
    ) -> None:
        self._resized.update(zip(variables, all_resized))
        self._known.update(zip(variables, known))

    def _read(
        self, atoms: Sequence[Any], all_resized: Sequence[Any], eqn: JaxprEqn | None
    ) -> list[Known]:
        if len(atoms) != len(all_resized):
            raise Unproved(eqn, "is replaced by other code for another number of lanes")
        return [self._read_one(atom, resized, eqn) for atom, resized in zip(atoms, all_resized)]

    def _read_one(self, atom: Any, resized: Any, eqn: JaxprEqn | None) -> Known:
        value, resized_value = (
            x.val if isinstance(x, Literal) else consts.get(x)
            for x, consts in zip((atom, resized), self._consts)
        )
        if value is None or resized_value is None:
            if value is None and self._resized[atom] is resized:
                return self._known[atom]
        elif self._allows_position or _same_value(value, resized_value):
            return None
        elif fact := positions.of_constants(value, resized_value, self.sizes):
            return fact
        elif eqn is not None and self._wraps_position(eqn):
            return None
        raise Unproved(eqn, "uses a value that changes with the number of lanes")

    def _wraps_position(self, eqn: JaxprEqn) -> bool:
        """Whether this adds to a position, whose sum is then marked as depending on it."""
        if eqn.primitive.name != "add" or isinstance(first := eqn.invars[0], Literal):
            return False
        value = self._consts[0].get(first)
        is_range = value is not None and positions.of_constants(value, value, (self.sizes[0],) * 2)
        return Fact.POSITION in (self._known.get(first), is_range)

    def _lane_axis(self, atom: Any, resized: Any, eqn: JaxprEqn) -> int | None:
        """Returns the one axis whose size follows the number of lanes, or None if none does."""
        shape, resized_shape = getattr(atom.aval, "shape", ()), getattr(resized.aval, "shape", ())
        if shape == resized_shape:
            return None
        axis, *more = (
            i for i, (a, b) in enumerate(zip((*shape, 0), (*resized_shape, 0))) if a != b
        )
        if more or len(shape) != len(resized_shape):
            raise Unproved(eqn, _MIXES)
        multiple, remainder = divmod(shape[axis], self.sizes[0])
        if remainder or resized_shape[axis] != multiple * self.sizes[1]:
            raise Unproved(eqn, _MIXES)
        return axis

    def _equation(self, eqn: JaxprEqn, resized: Any) -> list[Known]:
        """Returns what is known of an equation's outputs, or raises `Unproved`."""
        name = eqn.primitive.name
        traits = traits_of(eqn.primitive)
        if eqn.primitive is not resized.primitive or len(eqn.outvars) != len(resized.outvars):
            raise Unproved(eqn, "is replaced by other code for another number of lanes")
        known = self._read(eqn.invars, resized.invars, eqn)
        if name in CALLS:
            (body,), (resized_body,) = inner_jaxprs(eqn), inner_jaxprs(resized)
            self._check_derivative_rule(eqn, resized, known)
            return self._inner().jaxprs(body, resized_body, known, eqn)
        if name in _PASS_THROUGH:
            return known
        if traits.is_bookkeeping:
            return [None] * len(eqn.outvars)
        if self.claim is not Claim.INDEPENDENT_VALUES and is_callback(eqn):
            return [1] * len(eqn.outvars)
        if eqn.effects and (self.claim is Claim.INDEPENDENT_VALUES or not inner_jaxprs(eqn)):
            raise Unproved(eqn, "has a side effect")

        in_axes = [self._lane_axis(a, b, eqn) for a, b in zip(eqn.invars, resized.invars)]
        out_axes = [self._lane_axis(a, b, eqn) for a, b in zip(eqn.outvars, resized.outvars)]
        if out_axes and not self._allows_position:
            if fact := positions.derive(eqn, known, out_axes[0], self.sizes[0]):
                return [fact]
            if positions.picks_own_rows(eqn, known, in_axes, out_axes[0], self.sizes[0]):
                self._compare_params(eqn, resized, _SHAPE_PARAMS)
                return [1]
        if any(map(positions.depends_on_position, known)):
            raise Unproved(eqn, "uses the position of a lane")
        strides = [each if isinstance(each, int) else None for each in known]
        return [*self._operation(eqn, resized, in_axes, out_axes, strides)]

    def _operation(
        self,
        eqn: JaxprEqn,
        resized: Any,
        in_axes: list[int | None],
        out_axes: list[int | None],
        strides: list[Stride],
    ) -> Sequence[Known]:
        name = eqn.primitive.name
        traits = traits_of(eqn.primitive)
        lanes = [(i, axis) for i, axis in enumerate(in_axes) if axis is not None]
        rule = traits.axis_rule or AXIS_RULES.get(name)
        if traits.reference and not (rule and lanes and None not in (rule(eqn, *x) for x in lanes)):
            return self._inner().jaxprs(_expanded(eqn), _expanded(resized), [*strides], eqn)
        if lanes and not rule and name not in (*_CONTROL_FLOW, "reshape"):
            raise Unproved(eqn, "is not known to keep lanes apart")
        if lanes or not self._allows_position:
            has_lanes = any(axis is not None for axis in (*in_axes, *out_axes))
            self._compare_params(eqn, resized, _SHAPE_PARAMS if has_lanes else set())

        if name in _CONTROL_FLOW:
            return self._control_flow(eqn, [*in_axes, *out_axes])
        if not lanes:
            if out_axes and not self._allows_position:
                _check_source(eqn, out_axes[0])
            return [None] * len(out_axes)
        if rule is None:
            return [self._reshaped(eqn, lanes[0][1], out_axes[0], strides[0] or 1)]
        return [_batched(rule, eqn, resized, lanes, out_axes, strides)] * len(out_axes)

    def _check_derivative_rule(self, eqn: JaxprEqn, resized: Any, known: list[Known]) -> None:
        if self.claim is Claim.INDEPENDENT_VALUES or not (rule := rule_of(eqn, self.rules)):
            return
        if not (resized_rule := rule_of(resized, self.rules)):
            raise Unproved(eqn, "has a derivative rule that fails on another number of lanes")
        jaxpr, rules = rule
        wanted = None
        perturbed = differentiable_operands(eqn)
        if "bwd" in eqn.params:
            # The cotangent of a shared value is a sum over lanes. What follows it is not followed.
            operands = pick(perturbed, list(zip(eqn.invars, resized.invars)))
            has_lanes = [self._lane_axis(x, other, eqn) is not None for x, other in operands]
            is_constant = [isinstance(x, Literal) for x, _ in operands]
            if not (self._allows_position or all(map(max, has_lanes, is_constant))):
                raise Unproved(eqn, "has a backward rule for a value that all lanes share")
            wanted = [True] * (len(jaxpr.out_avals) - len(operands)) + has_lanes
        seeds = [None] * (len(jaxpr.in_avals) - len(known))
        outputs = self._inner(rules).jaxprs(jaxpr, resized_rule[0], [*known, *seeds], eqn, wanted)
        if any(map(positions.depends_on_position, outputs)):
            raise Unproved(eqn, _POSITION)

    def _compare_params(self, eqn: JaxprEqn, resized: Any, ignored: set[str]) -> None:
        if identity := traits_of(eqn.primitive).lane_identity:
            if not self._allows_position and fingerprint(identity(eqn)) != fingerprint(
                identity(resized)
            ):
                raise Unproved(eqn, "runs other code for another number of lanes")
            return
        for name in eqn.params.keys() - ignored - {"computation"}:
            value = eqn.params[name]
            resized_value = resized.params.get(name)
            if is_jaxpr(value) or name == "branches":
                continue
            if not _same_param(value, resized_value):
                is_scanned = name == "length"
                changes = f"has a `{name}` that changes with the number of lanes"
                raise Unproved(eqn, _MIXES if is_scanned else changes)
        for body, resized_body in zip(inner_jaxprs(eqn), inner_jaxprs(resized), strict=True):
            # A loop that is written for a batch goes on while any lane needs it.
            if not (self._allows_position and body is eqn.params.get("cond_jaxpr")):
                self._inner().jaxprs(body, resized_body, None, eqn)

    def _control_flow(self, eqn: ArrayEqn, axes: list[int | None]) -> list[Stride]:
        """Checks that no merged axis enters a loop or branch, whose body assumed strides of 1."""
        for atom, axis in zip((*eqn.invars, *eqn.outvars), axes):
            if axis is not None and atom.aval.shape[axis] != self.sizes[0]:
                raise Unproved(eqn, "carries an array whose lanes are merged with another axis")
        return [1] * len(eqn.outvars)

    def _reshaped(self, eqn: ArrayEqn, axis: int, new_axis: int | None, stride: int) -> int:
        shape, new_shape = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
        if new_axis is None or eqn.params["dimensions"] is not None or 0 in shape:
            raise Unproved(eqn, _MIXES)
        flat_stride = stride * math.prod(shape[axis + 1 :])
        new_stride, remainder = divmod(flat_stride, math.prod(new_shape[new_axis + 1 :]))
        if remainder or new_shape[new_axis] % (new_stride * self.sizes[0]):
            raise Unproved(eqn, _MIXES)
        return new_stride


def _expanded(eqn: JaxprEqn) -> AnyJaxpr:
    """Traces one of our own primitives in terms of simpler ones."""
    reference = traits_of(eqn.primitive).reference
    assert reference is not None
    with under_proof(True):
        return jax.make_jaxpr(lambda *xs: reference(*xs, **eqn.params))(
            *(x.aval for x in eqn.invars)
        )


def _check_source(eqn: JaxprEqn, axis: int | None) -> None:
    """Raises unless an operation that reads no lanes creates lanes that are all alike."""
    name = eqn.primitive.name
    is_uniform = name in ("broadcast_in_dim", "empty") or (
        name == "iota" and eqn.params["dimension"] != axis
    )
    if axis is not None and not is_uniform:
        raise Unproved(eqn, _POSITION)


def _batched(
    rule: AxisRule,
    eqn: JaxprEqn,
    resized: Any,
    lanes: list[tuple[int, int]],
    out_axes: list[int | None],
    strides: list[Stride],
) -> Stride:
    """Returns the outputs' stride if the rule keeps the lane axis a batch, and otherwise raises."""
    targets = {rule(each, operand, axis) for each in (eqn, resized) for operand, axis in lanes}
    known = {strides[operand] for operand, _ in lanes} - {None}
    if None in targets or len(targets.union(out_axes)) > 1 or len(known) > 1:
        raise Unproved(eqn, _MIXES)
    return known.pop() if known else None


def _same_param(value: Any, resized: Any) -> bool:
    if isinstance(value, (float, np.generic, np.ndarray)):
        return _same_value(value, resized)  # A fill value of NaN is not equal to itself.
    return value is resized or bool(value == resized)


def _same_value(value: Any, resized: Any) -> bool:
    if value is resized:
        return True
    if isinstance(value, jax.core.Tracer) or isinstance(resized, jax.core.Tracer):
        return False
    value, resized = _as_numpy(value), _as_numpy(resized)
    return (value.shape, value.dtype, value.tobytes()) == (
        resized.shape,
        resized.dtype,
        resized.tobytes(),
    )


def _as_numpy(value: Any) -> np.ndarray:
    if isinstance(value, jax.Array) and is_key(value):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    return np.asarray(value)
