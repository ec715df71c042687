"""`sensitivity="adjoint"`: gives JAX a taped solve and its backward pass as a reverse rule."""

import functools
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from branchax._lanes.lane_map import call_per_lane, standard_promotion
from branchax._tracing.compat import AnyJaxpr
from branchax._tracing.masks import fill, pick
from branchax._tracing.sharding import call_in_shard, keep_sums_local, vary, varying_axes, with_axes
from branchax.ode._backward import Backward
from branchax.ode._forward import NUM_SETTINGS, Solve
from branchax.ode._tape import blank_tape, record


def call_with_adjoint(solve: Solve, *args: Array) -> list[Array]:
    return _call(solve, *(vary(x, varying_axes(args)) for x in args))


@dataclass(frozen=True)
class _Pass:
    solve: Solve
    out_avals: tuple[Any, ...]
    takes_split_lanes: ClassVar[bool] = False

    @property
    def jaxprs(self) -> list[AnyJaxpr]:
        return self.solve.jaxprs

    def jvp(self, primals: list[Array], tangents: list[Any]) -> NoReturn:
        raise TypeError(
            "sensitivity='adjoint' gives one derivative, in reverse mode. For a second one, use "
            "sensitivity='forward'."
        )


@dataclass(frozen=True)
class _Taped(_Pass):
    """Gives the solve's outputs, then the tape."""

    def run(self, *args: Array) -> list[Array]:
        integrator = self.solve.integrator(*args)
        walk, tape = record(integrator)
        return [*self.solve.results(integrator, walk), *jax.tree.leaves(tape)]


@dataclass(frozen=True)
class _Swept(_Pass):
    """Takes the solve's arguments, the tape, how many times were reached, and their cotangent."""

    perturbed: tuple[bool, ...]

    def run(self, *args: Array) -> list[Array]:
        # Shards take different steps, so their cotangents may only be summed afterwards.
        return call_in_shard(keep_sums_local(jax.make_jaxpr(self._sweep)(*args)), args, frozenset())

    def _sweep(self, *args: Array) -> list[Array]:
        count = NUM_SETTINGS + len(self.perturbed)
        integrator, (*leaves, reached, to_ys) = self.solve.integrator(*args[:count]), args[count:]
        tape = jax.tree.unflatten(jax.tree.structure(blank_tape(integrator)), leaves)
        return Backward(integrator, self.perturbed, tape, to_ys)(reached)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _call(solve: Solve, *args: Array) -> list[Array]:
    return call_per_lane(solve, *args)


@standard_promotion()
def _forward(solve: Solve, *primals: Any) -> tuple[list[Array], Any]:
    args = [primal.value for primal in primals]
    solve = replace(solve, num_orders=1 + primals[0].perturbed)
    blank = jax.make_jaxpr(lambda *xs: blank_tape(solve.integrator(*xs)))(*_plain_types(args))
    results = call_per_lane(_Taped(solve, (*solve.out_avals, *blank.out_avals)), *args)
    outputs, tape = results[: len(solve.out_avals)], results[len(solve.out_avals) :]
    slopes = outputs.pop(1) if primals[0].perturbed else None
    moving = [primal.value if primal.perturbed else None for primal in primals[NUM_SETTINGS:]]
    return outputs, (args, moving, tape, outputs[1], slopes)


@standard_promotion()
def _backward(solve: Solve, residuals: Any, cotangents: list[Any]) -> tuple[Any, ...]:
    (args, moving, tape, reached, slopes), to_ys = residuals, cotangents[0]
    if isinstance(to_ys, SymbolicZero):
        return (None,) * len(args)
    perturbed = tuple(x is not None for x in moving)
    sweep = _Swept(solve, _plain_types(pick(perturbed, moving)), perturbed)
    to_inputs = call_per_lane(sweep, *args, *tape, reached, to_ys) if any(perturbed) else []
    to_ts = None if slopes is None else jnp.sum(slopes * to_ys, axis=1).astype(args[0].dtype)
    return to_ts, *[None] * (NUM_SETTINGS - 1), *fill(perturbed, to_inputs)


def _plain_types(values: list[Array]) -> tuple[Any, ...]:
    return tuple(with_axes(jax.typeof(x), frozenset()) for x in values)


_call.defvjp(_forward, _backward, symbolic_zeros=True)
