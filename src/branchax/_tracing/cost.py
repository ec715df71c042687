"""A rough estimate of how long a jaxpr runs, in nanoseconds on one CPU core.

It only has to tell work that is worth gathering lanes for from work that is not, so a factor of
two does no harm.
"""

import math
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from branchax._tracing.compat import AnyJaxpr
from branchax._tracing.jaxprs import FOREIGN_CALLS, inner_jaxprs, is_callback

_MULTIPLY_ADD = 0.025
_MATRIX_READ = 0.08
_ASSUMED_LOOP_TURNS = 32
_OPAQUE = 1e7  # Code that we cannot see into is assumed to be worth compacting.

_PER_ELEMENT = {
    **dict.fromkeys(["broadcast_in_dim", "convert_element_type", "iota", "reshape"], 0.0),
    **dict.fromkeys(["pvary", "random_unwrap", "random_wrap", "squeeze", "stop_gradient"], 0.0),
    **dict.fromkeys(["div", "exp", "log", "logistic", "rem", "rsqrt", "sqrt", "tanh"], 0.5),
    **dict.fromkeys(["argmax", "argmin", "cumsum", "gather", "scatter", "scatter-add"], 1.0),
    **dict.fromkeys(["atan2", "cos", "erf", "erf_inv", "expm1", "log1p", "pow", "sin"], 3.0),
    **dict.fromkeys(["random_bits", "random_fold_in", "random_split", "threefry2x32"], 5.0),
    **dict.fromkeys(["cholesky", "fft", "lgamma", "lu", "top_k", "triangular_solve"], 20.0),
    **dict.fromkeys(["eig", "eigh", "qr", "random_gamma", "sort", "svd"], 100.0),
}
_PLAIN_ELEMENT = 0.1


class Cost(NamedTuple):
    total: float
    matmul: float  # The part that is spent in matrix products and convolutions.

    def times(self, factor: float) -> "Cost":
        return Cost(self.total * factor, self.matmul * factor)


def estimate_cost(jaxpr: AnyJaxpr) -> Cost:
    return _sum(list(map(_eqn_cost, jaxpr.eqns)))


def duration(nanoseconds: float) -> str:
    """Prints an estimate with the two digits that it deserves."""
    return f"{float(f'{nanoseconds / 1e3:.2g}'):,.12g} us"


def _sum(costs: list[Cost]) -> Cost:
    return Cost(sum(cost.total for cost in costs), sum(cost.matmul for cost in costs))


def _eqn_cost(eqn: JaxprEqn) -> Cost:
    name = eqn.primitive.name
    if name in ("dot_general", "conv_general_dilated"):
        time = _MULTIPLY_ADD * _multiply_adds(eqn) + _MATRIX_READ * sum(_sizes(eqn.invars))
        return Cost(time, time)
    if name in FOREIGN_CALLS or is_callback(eqn):
        return Cost(_OPAQUE, 0)
    if name not in _PER_ELEMENT and (inner := list(map(estimate_cost, inner_jaxprs(eqn)))):
        if name == "cond":
            return max(inner)
        turns = _ASSUMED_LOOP_TURNS if name == "while" else eqn.params.get("length", 1)
        return _sum(inner).times(turns)
    return Cost(_PER_ELEMENT.get(name, _PLAIN_ELEMENT) * _elements_touched(eqn), 0)


def _multiply_adds(eqn: JaxprEqn) -> float:
    (outputs,), weights = _sizes(eqn.outvars), eqn.invars[1].aval.shape  # type: ignore[attr-defined]
    dimensions = eqn.params["dimension_numbers"]
    if eqn.primitive.name == "dot_general":
        (_, contracted), _ = dimensions
        return outputs * math.prod(weights[axis] for axis in contracted)
    return outputs * math.prod(weights[axis] for axis in dimensions.rhs_spec[1:])


def _elements_touched(eqn: JaxprEqn) -> int:
    name = eqn.primitive.name
    if name.startswith("scatter"):
        return _sizes(eqn.invars)[2]
    if name.startswith(("reduce", "arg", "top_k")):
        return _sizes(eqn.invars)[0]
    return sum(_sizes(eqn.outvars))


def _sizes(atoms: list) -> list[int]:
    return [getattr(atom.aval, "size", 0) for atom in atoms]
