"""Turns closures into functions of explicit inputs, so that a primitive can take those."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn

from branchax._compat import AnyJaxpr, split_consts
from branchax._lanes.jaxprs import COLLECTIVES, inner_jaxprs, source_line
from branchax._lanes.varying import call_in_shard


@dataclass(frozen=True)
class Closure:
    """A traced function, whose closed-over values are among a shared list of inputs."""

    jaxpr: AnyJaxpr
    places: tuple[int, ...]

    def __call__(self, inputs: Sequence[Array], *args: Array) -> list[Array]:
        return call_in_shard(self.jaxpr, [*(inputs[i] for i in self.places), *args], frozenset())


class Hoister:
    """Collects every array and tracer that its functions close over, once each."""

    def __init__(self) -> None:
        self.inputs: list[Any] = []
        self._places: dict[int, int] = {}

    def trace(self, name: str, fun: Callable[..., list[Array]], *avals: Any) -> Closure:
        jaxpr, consts = split_consts(jax.make_jaxpr(fun)(*avals))
        if collective := _find_collective(jaxpr):
            raise ValueError(
                f"{name} uses the collective `{collective.primitive.name}` at "
                f"{source_line(collective)}, but its derivative is taken in each lane and shard "
                f"apart. Compute that value outside, and pass it in."
            )
        for value in consts:
            if self._places.setdefault(id(value), len(self.inputs)) == len(self.inputs):
                self.inputs.append(value)
        return Closure(jaxpr, tuple(self._places[id(value)] for value in consts))


def _find_collective(jaxpr: AnyJaxpr) -> JaxprEqn | None:
    """Passes over those whose axis is bound inside the function."""
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in COLLECTIVES:
            axes = jax.tree.leaves(eqn.params.get("axes", eqn.params.get("axis_name")))
            if not all(isinstance(axis, int) for axis in axes):
                return eqn
        elif eqn.primitive.name != "shard_map":
            for found in filter(None, map(_find_collective, inner_jaxprs(eqn))):
                return found
    return None
