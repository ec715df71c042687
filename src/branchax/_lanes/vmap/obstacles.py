"""What keeps a branch or a loop from running on a subset of its lanes."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, primitives

from branchax._base.checks import is_key
from branchax._lanes.axis_rules import AXIS_RULES
from branchax._lanes.vmap.intercept import Site
from branchax._tracing.compat import AnyJaxpr, in_plain_primitives
from branchax._tracing.derivative_rules import Enclosing, rule_of
from branchax._tracing.jaxprs import (
    COLLECTIVES,
    has_symbolic_shape,
    holds_tracers,
    inner_jaxprs,
    is_callback,
    source_line,
)
from branchax._tracing.sharding import spans_devices
from branchax._tracing.traits import is_declared

# JAX's batching rules treat lanes alike and apart, except those for collectives and for these.
_ACROSS_LANES = {"rng_bit_generator", "rng_uniform", "sharding_constraint"}
_KNOWN = {
    *(
        value.name
        for module in (lax, lax.linalg, primitives)
        for value in vars(module).values()
        if isinstance(value, Primitive)
    ),
    *AXIS_RULES,
    *("empty", "platform_index", "stage", "symmetric_product"),
} - _ACROSS_LANES

# Equinox's ways to look across the batch, and the check that raises its errors.
_EQUINOX = {"maybe_set", "select_if_vmap", "unvmap_all", "unvmap_any", "unvmap_max"}
_EQUINOX |= {"nonbatchable", "nondifferentiable_backward"}
_EQUINOX_ERROR_CHECK = "branched_error_if_impl"


def find_obstacle(
    site: Site, jaxprs: Iterable[AnyJaxpr], trust_equinox: bool = False
) -> str | None:
    """Returns why a site must take JAX's own rule, if it must."""
    if has_symbolic_shape(map(jax.typeof, site.args)) or site.num_lanes == 0:
        return "the batch is empty, or a shape is symbolic"
    if site.axis_data.spmd_name or spans_devices(site.args):
        return "the batch may be sharded; under shard_map, each shard would compact its own lanes"
    for jaxpr in jaxprs:
        if holds_tracers(jaxpr):
            return "a custom derivative rule closes over a traced value"
        for eqn in _eqns_to_check(jaxpr, trust_equinox, frozenset()):
            if problem := _problem(eqn, site):
                place = f" at {line}" if (line := source_line(eqn)) else ""
                return f"`{eqn.primitive.name}`{place} {problem}"
    return None


def _eqns_to_check(
    jaxpr: AnyJaxpr, trust_equinox: bool, enclosing: Enclosing
) -> Iterator[JaxprEqn]:
    """Yields the innermost first, so that the operation named is the cause, not its container."""
    for eqn in in_plain_primitives(jaxpr).eqns:
        is_equinoxs = (
            eqn.primitive.name in _EQUINOX or eqn.params.get("name") == _EQUINOX_ERROR_CHECK
        )
        if not (trust_equinox and is_equinoxs):
            for inner in inner_jaxprs(eqn) if _is_known(eqn) else ():
                yield from _eqns_to_check(inner, trust_equinox, enclosing)
            if rule := rule_of(eqn, enclosing):
                yield from _eqns_to_check(rule[0], trust_equinox, rule[1])
            yield eqn


def _is_known(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _KNOWN or is_declared(eqn.primitive)


def _problem(eqn: Any, site: Site) -> str | None:
    name = eqn.primitive.name
    if name in COLLECTIVES:
        return "is a collective"
    if eqn.effects:
        return "has a side effect"
    if is_callback(eqn):
        return "would be called on other rows"
    if name in _EQUINOX:
        return "is Equinox's, and looks across the batch (see equinox_loops=True)"
    if not _is_known(eqn):
        return "is not known to keep lanes apart"
    if has_symbolic_shape(var.aval for var in eqn.outvars):
        return "has a symbolic shape"
    if name == "custom_vjp_call" and _sums_cotangents_over_shards(site):
        return "may be given a cotangent that is summed over shards"
    if name.startswith("random_") and not all(map(_has_own_stream, (*eqn.invars, *eqn.outvars))):
        return "uses keys whose numbers depend on the batch"
    return None


def _sums_cotangents_over_shards(site: Site) -> bool:
    is_in_shard = bool(jax.sharding.get_abstract_mesh().manual_axes)
    return is_in_shard and site.stock is lax.cond_p  # A loop has no backward pass.


def _has_own_stream(atom: Any) -> bool:
    """The "rbg" generators draw for a whole batch from its first key."""
    return not is_key(atom.aval) or atom.aval.dtype == jax.random.key_dtype("threefry2x32")
