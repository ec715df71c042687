"""Runs a switch in plain JAX operations. This is what the primitive compiles to."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from branchax._lanes.plan import Machine, Plan, plan_branch
from branchax._lanes.rows import group_lanes, in_chunks, put_rows, repeat_row, take_rows, where_rows
from branchax._lanes.switch.branch import Branch, Role, resized
from branchax._tracing.compat import AnyJaxpr
from branchax._tracing.jaxprs import FOREIGN_CALLS, OPEN_ENDED, find_eqn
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

    def read_by(self, branch: Branch, args: Sequence[Any]) -> list[tuple[Any, Role]]:
        return pick(branch.reads, list(zip(args, self.in_roles)))

    def trace(self, branch: Branch, size: int, avals: Sequence[Any]) -> tuple[AnyJaxpr, Any]:
        """Returns a branch's jaxpr on `size` lanes of the arguments it reads, and its shapes."""
        sized = (resized(aval, role, size) for aval, role in self.read_by(branch, avals))
        return jax.make_jaxpr(_at_size(branch, size), return_shape=True)(*sized)

    def inner_jaxprs(self, eqn: JaxprEqn) -> list[AnyJaxpr]:
        index, *avals = (atom.aval for atom in eqn.invars)
        return [self.trace(branch, index.size, avals)[0] for branch in self.branches]  # type: ignore[attr-defined]

    def plan(self, branch: Branch, num_lanes: int, avals: Sequence[Any], machine: Machine) -> Plan:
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


@functools.lru_cache(maxsize=1024)
def _at_size(branch: Branch, size: int) -> Callable[..., Outputs]:
    """One function object per branch and size, which is what JAX caches traces by."""
    return lambda *args: branch(size, *fill(branch.reads, args))


def execute(index: Array, *args: Array, switch: Switch, machine: Machine) -> list[Array]:
    run = _Run(switch, args)
    plans = [
        switch.plan(branch, len(index), run.avals, machine).sizes for branch in switch.branches
    ]
    outputs: Outputs = [None] * len(switch.out_avals)

    # Branches on all lanes go first: their results are the buffers that chunks are written into.
    on_all_lanes = [k for k, sizes in enumerate(plans) if not sizes]
    for k in on_all_lanes:
        outputs = run.on_all_lanes(switch.branches[k], index == k, outputs, k == on_all_lanes[0])
    if compacted := [k for k, sizes in enumerate(plans) if sizes]:
        order, bounds = group_lanes(index[None] == jnp.array(compacted, jnp.int32)[:, None])
        for group, k in enumerate(compacted):
            span = bounds[group : group + 2]
            outputs = run.on_span(switch.branches[k], plans[k], order, span, outputs)
    return [_or_zeros(out, aval) for out, aval in zip(outputs, switch.out_avals)]


class _Run:
    """One switch applied to its arguments."""

    def __init__(self, switch: Switch, args: Sequence[Array]) -> None:
        self.switch, self.args = switch, args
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
        if jaxpr.effects or find_eqn(jaxpr, FOREIGN_CALLS | OPEN_ENDED):
            # With no lane of its own to copy, the branch must not run at all.
            nothing = self._buffers([None] * len(shapes), shapes)
            return lax.cond(own.any(), lambda: self._with_stand_ins(branch, own), lambda: nothing)
        # Other lanes' results are discarded, so only a sum over lanes could show them.
        if Role.SHARED in self.switch.out_roles:
            return self._with_stand_ins(branch, own)
        return self._call(branch, own, lambda x: x)

    def _with_stand_ins(self, branch: Branch, own: Array) -> Outputs:
        stand_in = jnp.argmax(own)
        return self._call(
            branch, own, lambda x: where_rows(own, x, repeat_row(x, stand_in, len(x)))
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
        self, branch: Branch, sizes: Sequence[int], order: Array, span: Array, outputs: Outputs
    ) -> Outputs:
        """Runs a branch on `order[span[0] : span[1]]`, in chunks of falling sizes."""
        (start, stop), visit = span, functools.partial(self._on_chunk, branch)
        for size, smaller in zip(sizes, [*sizes[1:], 0]):
            shapes = self.switch.trace(branch, size, self.avals)[1]
            # Carrying the other branches' sums too would make the code grow as their square.
            ports = zip(shapes, self.switch.out_roles)
            own = [shape is not None or role is not Role.SHARED for shape, role in ports]
            carry = fill(own, pick(own, self._buffers(outputs, shapes)))
            # The next size takes a remainder that fits it, or is under half of this one.
            leave = max(smaller, size // 2) if smaller else 0
            start, carry = in_chunks(visit, carry, order, (start, stop), size, leave)
            outputs = fill(own, pick(own, carry), outputs)
        return outputs

    def _call(self, branch: Branch, real: Array, gather: Callable[[Array], Array]) -> Outputs:
        """Calls a branch on gathered lanes, of which those not `real` are padding."""

        def prepare(x: Array, role: Role) -> Array:
            if role is Role.COTANGENT:
                return where_rows(real, gather(x), jnp.zeros((), x.dtype))
            return gather(x) if role is Role.LANE else x

        jaxpr, shapes = self.switch.trace(branch, len(real), self.avals)
        inputs = (prepare(*port) for port in self.switch.read_by(branch, self.args))
        results = jaxpr_as_fun(keep_sums_local(jaxpr))(*inputs)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def _buffers(self, outputs: Outputs, shapes: Outputs) -> Outputs:
        """Allocates the outputs that a branch with these result shapes writes to."""
        return [
            out if shape is None else _or_zeros(out, aval)
            for out, shape, aval in zip(outputs, shapes, self.switch.out_avals)
        ]


def _or_zeros(value: Any, aval: Any) -> Array:
    if value is not None:
        return value
    sharding = aval.sharding if any(aval.sharding.spec) else None
    return vary(jnp.zeros(aval.shape, aval.dtype, out_sharding=sharding), axes_of(aval))


def _add(total: Any, value: Array) -> Array:
    return value if total is None else total + value
