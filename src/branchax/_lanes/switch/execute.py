"""Runs a switch in plain JAX operations. This is what the primitive compiles to."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from branchax._base.checks import is_concrete
from branchax._lanes.plan import Machine, Plan, plan_branch
from branchax._lanes.rows import chunk_of, group_lanes, in_chunks, put_rows, take_rows, where_rows
from branchax._lanes.stand_ins import any_lane, with_stand_ins
from branchax._lanes.switch.branch import Branch, Role, resized
from branchax._tracing.compat import AnyJaxpr, in_plain_primitives, split_consts
from branchax._tracing.jaxprs import FOREIGN_CALLS, OPEN_ENDED, find_eqn, without_dead_code
from branchax._tracing.masks import fill, pick
from branchax._tracing.sharding import axes_of, keep_sums_local, vary

# The outputs so far. None stands for zeros that no branch has touched.
Outputs = list[Any]


@dataclass(frozen=True, repr=False)
class Switch:
    """All that is static about one switch."""

    name: str
    branches: tuple[Branch, ...]
    in_roles: tuple[Role, ...]
    out_roles: tuple[Role, ...]
    out_avals: tuple[Any, ...]
    effects: frozenset[Any]
    strategy: str

    def __repr__(self) -> str:
        return f"<{len(self.branches)} branches, strategy {self.strategy}>"

    # JAX's caches hold a callable parameter weakly, and so keep nothing alive through this one.
    def __call__(self, index: Array, *args: Array) -> list[Array]:
        """Computes the switch without moving lanes. No branch meets a lane that is not its own."""
        run = _Run(self, args, is_guarded=True)
        outputs: Outputs = [None] * len(self.out_avals)
        for k, branch in enumerate(self.branches):
            outputs = run.on_all_lanes(branch, index == k, outputs, k == 0)
        return [_or_zeros(out, aval) for out, aval in zip(outputs, self.out_avals)]

    def read_by(self, branch: Branch, args: Sequence[Any]) -> list[tuple[Any, Role]]:
        return pick(branch.reads, list(zip(args, self.in_roles)))

    def trace(self, branch: Branch, size: int, avals: Sequence[Any]) -> tuple[AnyJaxpr, Any]:
        """Returns a branch's jaxpr on `size` lanes of the arguments it reads, and its shapes."""
        sized = (resized(aval, role, size) for aval, role in self.read_by(branch, avals))
        return jax.make_jaxpr(_at_size(branch, size), return_shape=True)(*sized)

    def plan(self, branch: Branch, num_lanes: int, avals: Sequence[Any], machine: Machine) -> Plan:
        if branch.origin.plan is not None:
            return branch.origin.plan
        jaxpr, shapes = self.trace(branch, num_lanes, avals)
        ports = [*self.read_by(branch, avals), *zip(shapes, self.out_roles)]
        lane_bytes = [
            0 if role is Role.SHARED else x.size * x.dtype.itemsize
            for x, role in ports
            if x is not None
        ]
        wished = plan_branch(
            jaxpr, lane_bytes, num_lanes, len(self.branches), self.strategy, machine
        )
        possible = {min(g * -(-size // g) for g in branch.granules) for size in wished.sizes}
        return wished._replace(sizes=tuple(sorted(possible, reverse=True)))


def _at_size(branch: Branch, size: int) -> Callable[..., Outputs]:
    def function(*args: Array) -> Outputs:
        return branch(size, *fill(branch.reads, args))

    return branch.origin.functions.setdefault((branch, size), function)


def execute(index: Array, *args: Array, switch: Switch, machine: Machine) -> list[Array]:
    run = _Run(switch, args)
    plans = [switch.plan(branch, len(index), run.avals, machine) for branch in switch.branches]
    outputs: Outputs = [None] * len(switch.out_avals)

    # Branches on all lanes go first: their results are the buffers that chunks are written into.
    on_all_lanes = [k for k, plan in enumerate(plans) if not plan.sizes]
    for k in on_all_lanes:
        outputs = run.on_all_lanes(switch.branches[k], index == k, outputs, k == on_all_lanes[0])
    if compacted := [k for k, plan in enumerate(plans) if plan.sizes]:
        order, bounds = group_lanes(index[None] == jnp.array(compacted, jnp.int32)[:, None])
        if len(plans) == 2 and all(_covers(plans[k], len(index)) for k in compacted):
            groups = [(switch.branches[k], plans[k]) for k in compacted]
            return run.in_one_chunk_each(groups, order, bounds, outputs)
        for group, k in enumerate(compacted):
            span = bounds[group : group + 2]
            outputs = run.on_span(switch.branches[k], plans[k], order, span, outputs)
    return [_or_zeros(out, aval) for out, aval in zip(outputs, switch.out_avals)]


def _covers(plan: Plan, num_lanes: int) -> bool:
    """Whether a branch has a choice of sizes, one of which holds any number of lanes."""
    return len(plan.sizes) > 1 and plan.sizes[0] >= num_lanes and not plan.is_exact


class _Run:
    """One switch applied to its arguments."""

    def __init__(self, switch: Switch, args: Sequence[Array], is_guarded: bool = False) -> None:
        self.switch, self.args, self.is_guarded = switch, args, is_guarded
        self.avals = [jax.typeof(x) for x in args]

    def on_all_lanes(self, branch: Branch, own: Array, outputs: Outputs, first: bool) -> Outputs:
        """Runs a branch on the full batch and keeps the lanes that are its `own`."""
        results = self._dense_results(branch, own)

        def merge(old: Any, new: Any, role: Role, aval: Any) -> Any:
            if role is Role.SHARED:
                return old if new is None else _add(old, jnp.where(own.any(), new, 0))
            if first or (old is None and new is None):
                return new
            return where_rows(own, _or_zeros(new, aval), _or_zeros(old, aval))

        return list(map(merge, outputs, results, self.switch.out_roles, self.switch.out_avals))

    def _dense_results(self, branch: Branch, own: Array) -> Outputs:
        jaxpr, shapes = self.switch.trace(branch, len(own), self.avals)
        if (
            self.is_guarded
            or jaxpr.effects
            or find_eqn(in_plain_primitives(jaxpr), FOREIGN_CALLS | OPEN_ENDED)
        ):
            # With no lane of its own to copy, the branch must not run at all.
            nothing = self._buffers([None] * len(shapes), shapes)
            run = functools.partial(self._with_stand_ins, branch, own)
            if is_concrete(has_lanes := any_lane(own)):  # Then `debug_nans` can name the operation.
                return run() if has_lanes else nothing
            return lax.cond(has_lanes, run, lambda: nothing)
        # Other lanes' results are discarded, so only a sum over lanes could show them.
        if Role.SHARED in self.switch.out_roles:
            return self._with_stand_ins(branch, own)
        return self._call(branch, own, lambda x: x)

    def _with_stand_ins(self, branch: Branch, own: Array) -> Outputs:
        call = functools.partial(self._call, branch, own, functools.partial(with_stand_ins, own))
        if branch.origin.plan is None:
            return call()
        # A stand-in's slope may depend on its position, and so dwarf those of all real lanes.
        results = call(jnp.zeros_like)
        ports = zip(results, self.switch.out_roles)
        sums = [y for y, role in ports if role is Role.SHARED and y is not None]
        if not sums or Role.COTANGENT not in self.switch.in_roles:
            return results

        def restore_infinity(exact: Array, scaled: Array) -> Array:
            return jnp.where(jnp.isnan(exact) & jnp.isinf(scaled), scaled, exact)

        has_nan = any_lane(jnp.stack([jnp.isnan(total).any() for total in sums]).any())
        return lax.cond(
            has_nan, lambda: jax.tree.map(restore_infinity, results, call()), lambda: results
        )

    def _on_chunk(self, branch: Branch, outputs: Outputs, lanes: Array, real: Array) -> Outputs:
        results = self._call(branch, real, lambda x: take_rows(x, lanes))

        def merge(old: Any, new: Any, role: Role) -> Any:
            if role is Role.SHARED or old is None:
                return old if new is None else old + new
            # Padding repeats the last lane, but with other cotangents: it must not land.
            rows = jnp.where(real, lanes, len(old))
            return put_rows(old, rows, jnp.zeros((), old.dtype) if new is None else new)

        return list(map(merge, outputs, results, self.switch.out_roles))

    def on_span(
        self, branch: Branch, plan: Plan, order: Array, span: Array, outputs: Outputs
    ) -> Outputs:
        """Runs a branch on `order[span[0] : span[1]]`, in chunks of falling sizes."""
        (start, stop), visit = span, functools.partial(self._on_chunk, branch)
        for size, smaller in zip(plan.sizes, [*plan.sizes[1:], 0]):
            shapes = self.switch.trace(branch, size, self.avals)[1]
            # Carrying the other branches' sums too would make the code grow as their square.
            ports = zip(shapes, self.switch.out_roles)
            own = [shape is not None or role is not Role.SHARED for shape, role in ports]
            carry = fill(own, pick(own, self._buffers(outputs, shapes)))
            # The next size takes a remainder that fits it, or is under half of this one.
            leave = max(smaller, size // 2) if smaller else 0
            if plan.is_exact:
                leave = size - 1
            start, carry = in_chunks(visit, carry, order, (start, stop), size, leave)
            outputs = fill(own, pick(own, carry), outputs)
        return outputs

    def in_one_chunk_each(
        self, groups: Sequence[tuple[Branch, Plan]], order: Array, bounds: Array, outputs: Outputs
    ) -> list[Array]:
        """Runs one branch on `order[: bounds[1]]`, and any second branch on all the other lanes.

        One conditional picks both sizes, so a GPU makes one trip to the host, and on a CPU the
        branches run side by side.
        """
        num_lanes, buffers = len(order), list(map(_or_zeros, outputs, self.switch.out_avals))

        def run(*most_lanes: int) -> list[Array]:
            outputs = buffers
            for group, ((branch, plan), count) in enumerate(zip(groups, most_lanes)):
                if count:
                    size = min(size for size in plan.sizes if size >= count)
                    chunk = chunk_of(order, bounds[group], bounds[group + 1], size)
                    outputs = self._on_chunk(branch, outputs, *chunk)
            return outputs

        # In case `k`, the first branch has more lanes than `limits[k - 1]`, and up to `limits[k]`.
        # A branch with no lanes has none to pad with, so those cases stand apart.
        limits = sorted({0, *(min(size, num_lanes - 1) for size in groups[0][1].sizes), num_lanes})
        cases = [
            functools.partial(run, most, num_lanes - (below + 1))
            for below, most in zip([-1, *limits], limits)
        ]
        return lax.switch(jnp.sum(bounds[1] > jnp.array(limits, jnp.int32), dtype=jnp.int32), cases)

    def _call(
        self,
        branch: Branch,
        real: Array,
        gather: Callable[[Array], Array],
        mute: Callable[[Array], Array] | None = None,
    ) -> Outputs:
        """Calls a branch on gathered lanes, of which those not `real` are padding.

        `mute` makes the padding's cotangents. By default they are negligible, but not zero.
        """

        def prepare(x: Array, role: Role) -> Array:
            rows = x if role is Role.SHARED else gather(x)
            if role is not Role.COTANGENT:
                return rows
            return where_rows(real, rows, (mute or _negligible)(rows))

        jaxpr, shapes = self.switch.trace(branch, len(real), self.avals)
        inputs = (prepare(*port) for port in self.switch.read_by(branch, self.args))
        # JAX drops no dead code when lowering, and what is shown to `checkify` would multiply.
        bare, consts = split_consts(jaxpr) if self.is_guarded else without_dead_code(jaxpr)
        results = jax.core.eval_jaxpr(keep_sums_local(bare), [], *consts, *inputs)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def _buffers(self, outputs: Outputs, shapes: Outputs) -> Outputs:
        """Allocates the outputs that a branch with these result shapes writes to."""
        return [
            out if shape is None else _or_zeros(out, aval)
            for out, shape, aval in zip(outputs, shapes, self.switch.out_avals)
        ]


def _negligible(cotangent: Array) -> Array:
    """Scales a cotangent to far below its rounding. Zero would turn an infinite slope into NaN."""
    if not jnp.issubdtype(cotangent.dtype, jnp.inexact):
        return jnp.zeros_like(cotangent)
    eps = min(float(jnp.finfo(dtype).eps) for dtype in (cotangent.dtype, jnp.float32))
    return cotangent * eps**2


def _or_zeros(value: Any, aval: Any) -> Array:
    if value is not None:
        return value
    sharding = aval.sharding if any(aval.sharding.spec) else None
    return vary(jnp.zeros(aval.shape, aval.dtype, out_sharding=sharding), axes_of(aval))


def _add(total: Any, value: Array) -> Array:
    return value if total is None else total + value
