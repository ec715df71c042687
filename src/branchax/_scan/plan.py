"""Chooses a schedule from the length, the size and cost of one step, and the platform."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from branchax._base.checks import is_narrow_float
from branchax._lanes.axis_rules import AXIS_RULES
from branchax._scan.loop import BLOCK, LONGEST_PLAIN_LOOP, Loop
from branchax._scan.products import has_batched_products
from branchax._scan.widening import can_widen
from branchax._tracing.compat import FUSES_ONLY_TINY_LOOPS, AnyJaxpr
from branchax._tracing.cost import estimate_cost
from branchax._tracing.jaxprs import CALLS, all_eqns, find_eqn
from branchax._tracing.traits import elementwise

# On a CPU, these are calls to a library, which take microseconds however small their operands.
_LIBRARY_CALLS = {"cholesky", "eig", "eigh", "fft", "lu", "qr", "sort", "svd", "triangular_solve"}
_FREE = CALLS | {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
# An operator that makes its floats with these only picks among its operands, and never rounds.
_EXACT = _FREE | {"concatenate", "gather", "max", "min", "select_n", "slice", "sort"}
_SMOOTH = {"add", "add_any", "div", "dot_general", "integer_pow", "mul", "neg", "reduce_sum", "sub"}
_SMOOTH |= {"cos", "exp", "expm1", "log", "log1p", "logistic", "sin", "sqrt", "square", "tanh"}
_SMOOTH |= {"complex", "conj", "convert_element_type", "imag", "real", "relabel_varying"}
_SMOOTH |= {"broadcast_in_dim", "concatenate", "dynamic_slice", "gather", "pad", "reshape", "rev"}
_SMOOTH |= {"select_n", "slice", "split", "squeeze", "stack", "transpose", "unstack"}
_TRANSCENDENTAL = {"exp", "expm1", "log", "log1p", "logistic", "tanh"}
WORTH_A_KERNEL = 4096  # Numbers in an array, on a CPU.
TOO_SMALL = "on a CPU, XLA's loop is as fast for so small a scan"
_DWARFS_A_CALL = 1e4
_WORTH_A_TREE = 64
# This keeps a loop within what XLA compiles into one function: see `FUSES_ONLY_TINY_LOOPS`.
_SMALL_BUFFER = 128 * 1024


class Plan(NamedTuple):
    schedule: str
    loop: Loop = Loop()
    expand_products: bool = False


def choose_plan(schedule: str, step: AnyJaxpr, length: int, platform: str | None) -> Plan:
    if schedule != "auto":
        return Plan(schedule)
    is_symbolic = not all(isinstance(aval.size, int) for aval in _arrays(step))
    if platform != "cpu" or is_symbolic or has_narrow_floats(step):
        return Plan("brent_kung")  # JAX's own, which needs no sizes and rounds like a tree.
    return _plan_for_cpu(step, length)


def _plan_for_cpu(step: AnyJaxpr, length: int) -> Plan:
    """A loop passes over memory less often than any parallel schedule."""
    expand = find_eqn(step, {"dot_general"}) is not None
    mostly_calls = find_eqn(step, _LIBRARY_CALLS) and estimate_cost(step).total < _DWARFS_A_CALL
    if mostly_calls and length >= _WORTH_A_TREE:
        return Plan("brent_kung" if rounds(step) else "blocked", expand_products=expand)
    needs_care = length > LONGEST_PLAIN_LOOP and rounds(step)
    if needs_care and has_batched_products(step):  # XLA is slow at them in double precision.
        return Plan("brent_kung")
    widen = needs_care and can_widen(step)
    loop = Loop(_segment(step, length), needs_care and not widen, widen)
    return Plan("sequential", loop, expand)


def _segment(step: AnyJaxpr, length: int) -> int:
    """Returns how many rows at a time a loop should work on, or 0 for all."""
    if FUSES_ONLY_TINY_LOOPS or _has_few_kernels(step):
        return 0
    rows = _SMALL_BUFFER // max(1, *(_bytes([aval]) for aval in step.out_avals)) // BLOCK * BLOCK
    return rows if BLOCK < rows < length else 0


def _has_few_kernels(step: AnyJaxpr) -> bool:
    operations = sum(eqn.primitive.name not in _FREE for eqn in all_eqns(step))
    return len(step.out_avals) <= 2 and operations <= 3


def has_narrow_floats(step: AnyJaxpr) -> bool:
    return any(is_narrow_float(aval.dtype) for aval in step.out_avals)


def rounds(step: AnyJaxpr) -> bool:
    """Whether the order of the operations can change a result."""
    return any(
        eqn.primitive.name not in _EXACT and any(map(_is_inexact, eqn.outvars))
        for eqn in all_eqns(step)
    )


def is_smooth(step: AnyJaxpr) -> bool:
    """Whether an operator's slopes are the same, however its operations are grouped."""
    return all(
        eqn.primitive.name == "jit"
        or (eqn.primitive.name in _SMOOTH and all(map(_is_inexact, eqn.outvars)))
        for eqn in all_eqns(step)
        if any(map(_is_inexact, eqn.invars))
    )


def is_elementwise(step: AnyJaxpr) -> bool:
    names = {eqn.primitive.name for eqn in all_eqns(step)} - CALLS - {"broadcast_in_dim"}
    return all(AXIS_RULES.get(name) is elementwise for name in names)


def is_transcendental(step: AnyJaxpr) -> bool:
    return find_eqn(step, _TRANSCENDENTAL) is not None


def is_worth_a_kernel_on_a_cpu(step: AnyJaxpr, size: int) -> bool:
    """Whether a scan of arrays of this size takes long enough beside the call itself."""
    return size * (16 if is_transcendental(step) else 1) >= WORTH_A_KERNEL


def _is_inexact(var: Any) -> bool:
    return hasattr(var.aval, "dtype") and jnp.issubdtype(var.aval.dtype, jnp.inexact)


def _arrays(step: AnyJaxpr) -> list[Any]:
    """The types of a step's operands, and of every array that it makes."""
    made = [y.aval for eqn in all_eqns(step) for y in eqn.outvars]
    return [aval for aval in (*step.in_avals, *made) if hasattr(aval, "dtype")]


def _bytes(avals: list[Any]) -> int:
    return sum(aval.size * aval.dtype.itemsize for aval in avals)
