"""`checkify.check` in a branch, which runs beside the switch and not in it."""

import jax
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun
from jaxtyping import PyTree

from branchax._base import checks
from branchax._lanes.batch_function import BatchFunction
from branchax._lanes.stand_ins import any_lane, with_stand_ins
from branchax._lanes.switch.vetting import Placement
from branchax._tracing.checking import can_be_shown, has_checks, show_to_checkify, without_checks


def with_checks_taken_out(function: BatchFunction, operands: PyTree) -> BatchFunction:
    """Returns the function without its checks, which `checkify` would miss in the primitive."""
    if not (has_checks(function.jaxpr) and can_be_shown(function.jaxpr)):
        return function

    def unchecked(*operands: PyTree) -> PyTree:
        jaxpr, shapes = jax.make_jaxpr(function.fun, return_shape=True)(*operands)
        outputs = jaxpr_as_fun(without_checks(jaxpr))(*jax.tree.leaves(operands))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return BatchFunction(function.name, unchecked, operands, function.num_lanes)


def run_checks(function: BatchFunction, own: Array, operands: PyTree, placement: Placement) -> None:
    """Runs a branch for its checks, on the lanes that it is given for its results."""

    def checks_only(*lanes: Array) -> None:
        jaxpr_as_fun(function.jaxpr)(*lanes)

    def run(own: Array, *lanes: Array) -> None:
        seen = lanes if placement.is_outside else [with_stand_ins(own, x) for x in lanes]
        if checks.is_concrete(has_lanes := any_lane(own)):
            return checks_only(*seen) if has_lanes else None
        return lax.cond(has_lanes, checks_only, lambda *_: None, *seen)

    show_to_checkify(run, own, *jax.tree.leaves(operands), runs=[function.jaxpr])
