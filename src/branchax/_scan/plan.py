"""Chooses a schedule from the length, the size and cost of one step, and the platform."""

import math
from typing import Any, NamedTuple

from branchax._base.checks import is_narrow_float
from branchax._lanes.plan import ACCELERATOR
from branchax._scan.schedules import PARALLEL
from branchax._tracing.compat import AnyJaxpr
from branchax._tracing.cost import estimate_cost
from branchax._tracing.jaxprs import all_eqns, find_eqn

SCHEDULES = ("auto", "sequential", *PARALLEL)

# On a CPU, these are calls to a library, which take microseconds however small their operands.
_LIBRARY_CALLS = {"cholesky", "eig", "eigh", "fft", "lu", "qr", "sort", "svd", "triangular_solve"}
_DWARFS_A_CALL = 1e4
_WORTH_BLOCKS = 64
# JAX 0.10 compiles only a tiny loop into one function, so unrolling more than this would slow it.
_UNROLLED_BYTES = 32
# Not measured: a kernel launch is put at a quarter of a loop's trip to the host.
_LAUNCH = ACCELERATOR.turn / 4


class Plan(NamedTuple):
    schedule: str
    unroll: int = 1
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
    """A loop does half the work of any parallel schedule, and passes over memory once."""
    expand = find_eqn(step, {"dot_general"}) is not None
    mostly_calls = find_eqn(step, _LIBRARY_CALLS) and _cost(step) < _DWARFS_A_CALL
    if mostly_calls and length >= _WORTH_BLOCKS:
        return Plan("blocked", expand_products=expand)
    is_tiny = _bytes(_arrays(step)) <= _UNROLLED_BYTES
    return Plan("sequential", 4 if is_tiny else 1, expand)


def _plan_for_accelerator(step: AnyJaxpr, length: int) -> Plan:
    """Trades work for fewer launches, as long as the device has work to spare."""
    work, levels = length * _cost(step), math.ceil(math.log2(length))
    times = {
        "hillis_steele": levels * (_LAUNCH + work),
        "brent_kung": 2 * (levels * _LAUNCH + work),
        "sequential": length * ACCELERATOR.turn + work,
    }
    return Plan(min(times, key=times.__getitem__))


def _cost(step: AnyJaxpr) -> float:
    return estimate_cost(step).total + ACCELERATOR.byte * _bytes(step.in_avals)


def _arrays(step: AnyJaxpr) -> list[Any]:
    """The types of a step's operands, and of every array that it makes."""
    made = [y.aval for eqn in all_eqns(step) for y in eqn.outvars]
    return [aval for aval in (*step.in_avals, *made) if hasattr(aval, "dtype")]


def _bytes(avals: list[Any]) -> int:
    return sum(aval.size * aval.dtype.itemsize for aval in avals)
