"""Chooses a schedule from the length, the size and cost of one step, and the platform."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp

from branchax._base.checks import is_narrow_float
from branchax._lanes.plan import ACCELERATOR
from branchax._scan.loop import BLOCK, LONGEST_PLAIN_LOOP, Loop
from branchax._scan.schedules import PARALLEL
from branchax._scan.widening import can_widen
from branchax._tracing.compat import FUSES_ONLY_TINY_LOOPS, AnyJaxpr
from branchax._tracing.cost import estimate_cost
from branchax._tracing.jaxprs import CALLS, all_eqns, find_eqn

SCHEDULES = ("auto", "sequential", *PARALLEL)

# On a CPU, these are calls to a library, which take microseconds however small their operands.
_LIBRARY_CALLS = {"cholesky", "eig", "eigh", "fft", "lu", "qr", "sort", "svd", "triangular_solve"}
_FREE = CALLS | {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
# An operator that makes its floats with these only picks among its operands, and never rounds.
_EXACT = _FREE | {"concatenate", "gather", "max", "min", "select_n", "slice", "sort"}
_DWARFS_A_CALL = 1e4
_WORTH_BLOCKS = 64
# These keep a loop within what XLA compiles into one function: see `FUSES_ONLY_TINY_LOOPS`.
_SMALL_BUFFER = 128 * 1024
_UNROLLED_BYTES = 32
# Not measured: a kernel launch is put at a quarter of a loop's trip to the host.
_LAUNCH = ACCELERATOR.turn / 4


class Plan(NamedTuple):
    schedule: str
    loop: Loop = Loop()
    expand_products: bool = False


def choose_plan(schedule: str, step: AnyJaxpr, length: int, platform: str | None) -> Plan:
    if schedule != "auto":
        return Plan(schedule)
    arrays = _arrays(step)
    is_symbolic = not all(isinstance(aval.size, int) for aval in arrays)
    if is_symbolic or any(is_narrow_float(aval.dtype) for aval in step.out_avals):
        return Plan("brent_kung")  # JAX's own, which needs no sizes and rounds like a tree.
    return (_plan_for_cpu if platform == "cpu" else _plan_for_accelerator)(step, length)


def _plan_for_cpu(step: AnyJaxpr, length: int) -> Plan:
    """A loop passes over memory less often than any parallel schedule."""
    expand = find_eqn(step, {"dot_general"}) is not None
    mostly_calls = find_eqn(step, _LIBRARY_CALLS) and _cost(step) < _DWARFS_A_CALL
    if mostly_calls and length >= _WORTH_BLOCKS:
        return Plan("brent_kung" if _rounds(step) else "blocked", expand_products=expand)
    needs_care = length > LONGEST_PLAIN_LOOP and _rounds(step)
    widen = needs_care and can_widen(step)
    loop = Loop(_unroll(step), _segment(step, length), needs_care and not widen, widen)
    return Plan("sequential", loop, expand)


def _unroll(step: AnyJaxpr) -> int:
    if _bytes(_arrays(step)) > _UNROLLED_BYTES or not _has_few_kernels(step):
        return 1
    return 4 if FUSES_ONLY_TINY_LOOPS else 4 // len(step.out_avals)


def _segment(step: AnyJaxpr, length: int) -> int:
    """Returns how many rows at a time a loop should work on, or 0 for all."""
    if FUSES_ONLY_TINY_LOOPS or _has_few_kernels(step):
        return 0
    rows = _SMALL_BUFFER // max(1, *(_bytes([aval]) for aval in step.out_avals)) // BLOCK * BLOCK
    return rows if BLOCK < rows < length else 0


def _has_few_kernels(step: AnyJaxpr) -> bool:
    operations = sum(eqn.primitive.name not in _FREE for eqn in all_eqns(step))
    return len(step.out_avals) <= 2 and operations <= 3


def _plan_for_accelerator(step: AnyJaxpr, length: int) -> Plan:
    """Trades work for fewer launches, as long as the device has work to spare."""
    work, levels = length * _cost(step), math.ceil(math.log2(length))
    times = {"brent_kung": 2 * (levels * _LAUNCH + work)}
    if not _rounds(step):  # It combines runs that JAX's scans do not, and those could overflow.
        times["hillis_steele"] = levels * (_LAUNCH + work)
    if not _rounds(step) or length <= LONGEST_PLAIN_LOOP:
        times["sequential"] = length * ACCELERATOR.turn + work
    return Plan(min(times, key=times.__getitem__))


def _rounds(step: AnyJaxpr) -> bool:
    """Whether the order of the operations can change a result."""
    return any(
        eqn.primitive.name not in _EXACT and any(map(_is_inexact, eqn.outvars))
        for eqn in all_eqns(step)
    )


def _is_inexact(var: Any) -> bool:
    return hasattr(var.aval, "dtype") and jnp.issubdtype(var.aval.dtype, jnp.inexact)


def _cost(step: AnyJaxpr) -> float:
    return estimate_cost(step).total + ACCELERATOR.byte * _bytes(step.in_avals)


def _arrays(step: AnyJaxpr) -> list[Any]:
    """The types of a step's operands, and of every array that it makes."""
    made = [y.aval for eqn in all_eqns(step) for y in eqn.outvars]
    return [aval for aval in (*step.in_avals, *made) if hasattr(aval, "dtype")]


def _bytes(avals: list[Any]) -> int:
    return sum(aval.size * aval.dtype.itemsize for aval in avals)
