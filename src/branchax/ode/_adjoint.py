"""`sensitivity="adjoint"`: gives JAX a taped solve and its backward pass as a reverse rule.

The taped solve carries one tangent in a random direction. Its steps then suit the derivatives too,
even where the state rests, and the backward pass only has to differentiate them.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from branchax._lanes.lane_map import call_per_lane, standard_promotion
from branchax._tracing.masks import fill, pick
from branchax._tracing.sharding import call_in_shard, keep_sums_local, vary, varying_axes, with_axes
from branchax.ode._backward import Backward
from branchax.ode._forward import NUM_SETTINGS, Results, Solve, SolverProgram
from branchax.ode._problem import Problem
from branchax.ode._sensitivities import WithProbe
from branchax.ode._tape import blank_tape, record


def call_with_adjoint(solve: Solve, *args: Array) -> Results:
    return _call(solve, *(vary(x, varying_axes(args)) for x in args))


@dataclass(frozen=True)
class _Pass(SolverProgram):
    solve: Solve
    perturbed: tuple[bool, ...]
    out_avals: tuple[Any, ...]

    @property
    def problem(self) -> Problem:
        return self.solve.problem

    @property
    def size(self) -> int:
        return 2 * self.solve.size

    def jvp(self, primals: list[Array], tangents: list[Any]) -> NoReturn:
        raise TypeError(
            "sensitivity='adjoint' gives one derivative, in reverse mode. For a second one, use "
            "sensitivity='forward'."
        )


@dataclass(frozen=True)
class _ForwardPass(_Pass):
    """Gives the solve's results, then the tape."""

    def run_as_written(self, *args: Array) -> list[Array]:
        solve = self.solve
        if any(self.perturbed):
            solve = replace(solve, system=WithProbe(solve.system, self.perturbed))
        integrator = solve.integrator(*args)
        carry, tape = record(integrator)
        return jax.tree.leaves((self.solve.results(integrator, carry), tape))


@dataclass(frozen=True)
class _BackwardPass(_Pass):
    """Takes the solve's arguments, the tape, two counts of its results, and their cotangents."""

    def run_as_written(self, *args: Array) -> list[Array]:
        # Shards take different steps, so their cotangents may only be summed afterwards.
        return call_in_shard(keep_sums_local(jax.make_jaxpr(self._sweep)(*args)), args, frozenset())

    def _sweep(self, *args: Array) -> list[Array]:
        count = NUM_SETTINGS + len(self.perturbed)
        integrator = self.solve.integrator(*args[:count])
        layout = blank_tape(integrator), 0, 0, 0, 0 if integrator.problem.events else None
        tape, reached, num_firings, *cts = jax.tree.unflatten(
            jax.tree.structure(layout), args[count:]
        )
        return Backward(integrator, self.perturbed, tape, *cts)(reached, num_firings)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _call(solve: Solve, *args: Array) -> Results:
    return solve(*args)


@standard_promotion()
def _forward(solve: Solve, *primals: Any) -> tuple[Results, Any]:
    args, inputs = [primal.value for primal in primals], primals[NUM_SETTINGS:]
    perturbed_inputs = [x.value if x.perturbed and jnp.size(x.value) else None for x in inputs]
    solve = replace(solve, num_orders=1 + primals[0].perturbed)
    blank = jax.make_jaxpr(lambda *xs: blank_tape(solve.integrator(*xs)))(*_plain_types(args))
    taped = _ForwardPass(
        solve,
        _are_given(perturbed_inputs),
        (*solve.out_avals, *blank.out_avals),
        request=solve.request,
    )
    leaves, count = call_per_lane(taped, *args), len(solve.out_avals)
    results = solve.unflatten(leaves[:count])
    residuals = args, perturbed_inputs, leaves[count:], results.counts, results.ys[1:]
    return results._replace(ys=results.ys[:1]), residuals


@standard_promotion()
def _backward(solve: Solve, residuals: Any, cotangents: Results) -> tuple[Any, ...]:
    args, perturbed_inputs, tape, counts, time_derivatives = residuals
    ys_ct, *firings_ct = (
        jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x
        for x in (*cotangents.ys[0], *cotangents.firings)
    )
    perturbed, inputs_ct, ts_ct = _are_given(perturbed_inputs), [], None
    if any(perturbed):
        sweep = _BackwardPass(
            solve, perturbed, _plain_types(pick(perturbed, perturbed_inputs)), request=solve.request
        )
        fired = (
            jnp.int32(0) if counts.events is None else jnp.sum(counts.events >= 0, dtype="int32")
        )
        inputs_ct = call_per_lane(sweep, *args, *tape, counts.reached, fired, ys_ct, *firings_ct)
    for (slopes,) in time_derivatives:
        ts_ct = jnp.sum(slopes * ys_ct, axis=1).astype(args[0].dtype)
    return ts_ct, *[None] * (NUM_SETTINGS - 1), *fill(perturbed, inputs_ct)


def _are_given(values: list[Any]) -> tuple[bool, ...]:
    return tuple(x is not None for x in values)


def _plain_types(values: list[Array]) -> tuple[Any, ...]:
    return tuple(with_axes(jax.typeof(x), frozenset()) for x in values)


_call.defvjp(_forward, _backward, symbolic_zeros=True)
