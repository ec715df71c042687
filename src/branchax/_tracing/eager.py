"""Outside `jit`, compiles a program once, however often it is traced anew.

A function that makes fresh closures for its branches gives a fresh jaxpr at each call, which JAX
would compile again. Here programs are compared by what they compute.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from branchax._tracing.compat import AnyJaxpr, is_jaxpr, split_consts
from branchax._tracing.jaxprs import CUSTOM_RULES, find_eqn, inner_jaxprs


def call_compiled(fun: Callable[..., list[Array]], *args: Any) -> list[Array]:
    """Returns `fun(*args)`, for a function that closes over no tracer."""
    if any(isinstance(x, jax.core.Tracer) for x in args):
        return fun(*args)
    bare, consts = split_consts(jax.make_jaxpr(fun)(*args))
    with jax.disable_jit(False):
        return _run(_Program(_fingerprint(bare), bare), *consts, *args)


@dataclass(frozen=True)
class _Program:
    fingerprint: Hashable
    jaxpr: AnyJaxpr = field(compare=False)


@functools.partial(jax.jit, static_argnums=0)
def _run(program: _Program, *args: Any) -> list[Array]:
    return jax.core.eval_jaxpr(program.jaxpr, [], *args)


def _fingerprint(jaxpr: AnyJaxpr) -> Hashable:
    jaxpr, consts = split_consts(jaxpr)
    defined = [*jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    number = {var: i for i, var in enumerate(defined)}

    def atoms(values: list[Any]) -> Hashable:
        return tuple(
            (x.aval, _value(x.val)) if isinstance(x, Literal) else number[x] for x in values
        )

    return (
        tuple(map(_value, consts)),
        tuple(var.aval for var in defined),
        tuple((eqn.primitive, eqn.ctx, atoms(eqn.invars), _params(eqn)) for eqn in jaxpr.eqns),
        atoms(jaxpr.outvars),
    )


def _params(eqn: JaxprEqn) -> Hashable:
    name = eqn.primitive.name
    if name in CUSTOM_RULES:
        # Their rules are fresh objects in each trace, and concrete values are not differentiated.
        return _value(eqn.params["call_jaxpr"])
    if name == "batched_switch":
        switch = eqn.params["switch"]
        wiring = switch.in_roles, switch.out_roles, *(branch.reads for branch in switch.branches)
        return switch.strategy, wiring, _value(inner_jaxprs(eqn))
    if name == "lane_map":
        # Tracing the program is slow, but only that shows the custom rules that it has applied.
        has_rules = any(find_eqn(j, CUSTOM_RULES) for j in eqn.params["batch"].program.jaxprs)
        return _value(inner_jaxprs(eqn) if has_rules else eqn.params["batch"])
    return tuple((key, _value(value)) for key, value in eqn.params.items())


def _value(value: Any) -> Hashable:
    if is_jaxpr(value):
        return _fingerprint(value)
    if isinstance(value, (tuple, list)):
        return type(value), *map(_value, value)
    if isinstance(value, jax.Array):
        return id(value)  # Immutable, and kept alive by the jaxpr beside this fingerprint.
    if is_dataclass(value) and type(value).__eq__ not in (object.__eq__, type.__eq__):
        return _value([type(value), *(getattr(value, each.name) for each in fields(value))])
    if isinstance(value, (float, complex, np.generic, np.ndarray)):
        array = np.asarray(value)  # NaN and -0.0 go by their bits.
        return array.dtype, array.shape, array.tobytes()
    return value
