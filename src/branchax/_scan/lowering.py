"""Chooses between kernels and plain JAX when a scan's primitive is lowered, and says why."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import mlir

from branchax._kernels.program import Unsupported
from branchax._lanes.kernel_choice import SHARDED, KernelRequest, check_context, current_mode
from branchax._lanes.notes import Step, note
from branchax._scan.kernels import Kernels
from branchax._tracing.eager import run_eagerly
from branchax._tracing.jaxprs import has_symbolic_shape
from branchax._tracing.platform import expected_platform
from branchax._tracing.sharding import (
    call_unvarying,
    spans_devices,
    with_axes,
)
from branchax._tracing.traits import Traits, declare

TURNED_OFF = "a schedule is named, or kernels are turned off"


def request_for(name: str, schedule: str) -> KernelRequest:
    """A schedule that is named is plain JAX, whatever the setting for kernels."""
    return KernelRequest(name, current_mode() if schedule == "auto" else "never")


def define(primitive: Primitive, **traits: Any) -> None:
    """Registers a primitive whose parameter `form` has a `request`, and two methods.

    `form.kernels(types, platform)` returns `Kernels` or raises `Unsupported`, and
    `form.plain(platform, *operands)` computes the same results in JAX.
    """
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(run_eagerly, primitive))
    for platform in "cpu", "cuda", None:
        lowering = functools.partial(_lower, platform=platform or "another")
        mlir.register_lowering(primitive, lowering, platform=platform)
    declare(primitive, Traits(explain=_explain, **traits))


def note_refusal(request: KernelRequest, reason: str) -> None:
    """Records, when tracing, that a scan is plain JAX. Raises if the user has ruled that out."""
    request.refuse(Unsupported(reason))
    note(_refusal(request, reason))


def _refusal(request: KernelRequest, reason: str) -> Step:
    return Step(request.name, 1, False, "no kernel", reason)


def _lower(ctx: mlir.LoweringRuleContext, *args: Any, form: Any, platform: str, **_: Any) -> Any:
    try:
        check_context(ctx.module_context)
        run = functools.partial(call_unvarying, _kernels(form, ctx.avals_in, platform).run)
    except Unsupported as reason:
        form.request.refuse(reason)
        run = functools.partial(form.plain, platform)
    return mlir.lower_fun(run)(ctx, *args)


def obstacle(avals: Sequence[Any]) -> str:
    """Returns what rules out a kernel for any scan of these arrays, or else nothing."""
    if has_symbolic_shape(avals):
        return "a shape is symbolic"
    return SHARDED if spans_devices(avals) else ""


def _kernels(form: Any, avals: Sequence[Any], platform: str) -> Kernels:
    if form.request.mode == "never":
        raise Unsupported(TURNED_OFF)
    if reason := obstacle(avals):
        raise Unsupported(reason)
    if any(aval.size == 0 for aval in avals):
        raise Unsupported("an array is empty")
    with jax.numpy_dtype_promotion("standard"):
        return form.kernels([with_axes(aval, frozenset()) for aval in avals], platform)


def _explain(eqn: JaxprEqn) -> list[Step]:
    form, platform = eqn.params["form"], expected_platform().replace("gpu", "cuda")
    try:
        launches = _kernels(form, [x.aval for x in eqn.invars], platform).launches
    except Unsupported as reason:
        return [_refusal(form.request, str(reason))]
    return [
        Step(
            form.request.name,
            math.prod(launch.grid),
            False,
            "one kernel" if len(launches) == 1 else f"kernel {number} of {len(launches)}",
            f"built for {launch.kernel.dialect.description}",
            kernel=launch.kernel.source,
        )
        for number, launch in enumerate(launches, 1)
    ]
