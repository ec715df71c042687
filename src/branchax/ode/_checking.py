"""Lets `checkify` see the user's `f`.

A solver's trial steps give NaN and divide by zero as a matter of course. So `f` is shown only at
states that are part of the solution: the start, and the outputs that were reached.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from branchax._tracing.checking import show_to_checkify, without_checks
from branchax.ode._problem import Inputs, Problem


def unchecked(problem: Problem) -> Problem:
    """Returns the problem without the calls of `checkify.check` in `f`."""
    dynamics = problem.dynamics
    return replace(problem, dynamics=replace(dynamics, jaxpr=without_checks(dynamics.jaxpr)))


def show_solution(problem: Problem, inputs: Inputs, ts: Array, ys: Array, reached: Array) -> None:
    def evaluate(ts: Array, ys: Array, reached: Array, *inputs: Array) -> None:
        (t0, _), (y0,) = problem.times(inputs), problem.y0(inputs)
        is_reached = jnp.arange(len(ts)) < reached
        ts = jnp.append(t0, jnp.where(is_reached, ts, t0))
        ys = jnp.vstack([y0, jnp.where(is_reached[:, None], ys, y0[None])])
        lax.map(lambda point: problem.dynamics(inputs, jnp.int32(0), *point), (ts, ys))

    show_to_checkify(evaluate, ts, ys, reached, *inputs, runs=[problem.dynamics.jaxpr])
