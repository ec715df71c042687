"""The algebraic part of an index-1 DAE in semi-explicit form.

Where `is_differential` is true, `f(t, y)` is the slope of `y`. Elsewhere it must be zero.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from branchax.ode._linear import factorize

_MAX_ITERATIONS = 100
_LEAST_DAMPING = 1e-6

Function = Callable[[Array, Array], Array]


def consistent(f: Function, is_differential: Array, t: Array, y: Array) -> Array:
    """Returns `y` with algebraic components that meet their equations, or NaN if none are found."""

    def residual(z: Array) -> Array:
        return jnp.where(is_differential, z - y, f(t, z))

    def tangent_solve(linear: Callable[[Array], Array], b: Array) -> Array:
        return _solved(linear, jnp.zeros(b.shape, b.dtype), b)

    return lax.custom_root(residual, y, _newton, tangent_solve)


def rate(f: Function, is_differential: Array, t: Array, y: Array) -> Array:
    """Returns `dy/dt`. Algebraic components move so that their equations stay met."""
    slope, drift = jax.jvp(lambda t: f(t, y), (t,), (jnp.ones_like(t),))
    wanted = jnp.where(is_differential, slope, -drift)
    return _solved(lambda z: jnp.where(is_differential, z, f(t, z)), y, wanted)


def _solved(fun: Callable[[Array], Array], y: Array, b: Array) -> Array:
    """Solves the linear system whose matrix is the Jacobian of `fun` at `y`."""
    return factorize(jax.jacfwd(fun)(y))(b)


def _newton(residual: Callable[[Array], Array], y: Array) -> Array:
    """Halves each step until the next would be shorter (Deuflhard's natural monotonicity test).

    A full step along the flat side of a diode's curve would end where its current overflows.
    """

    def has_converged(y: Array, step: Array) -> Array:
        size = jnp.abs(y) + 0.01 * jnp.abs(y).max()
        return (jnp.abs(step) <= jnp.finfo(y.dtype).eps ** 0.5 * size).all()

    def goes_on(state: tuple[Array, Array, Array]) -> Array:
        count, y, step = state
        return (count < _MAX_ITERATIONS) & jnp.isfinite(y).all() & ~has_converged(y, step)

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, y, _ = state
        solve = factorize(jax.jacfwd(residual)(y))
        step = solve(residual(y))

        def overshoots(share: Array) -> Array:
            is_nearer = jnp.abs(solve(residual(y - share * step))).max() < jnp.abs(step).max()
            return ~is_nearer & ~has_converged(y, step) & (share >= _LEAST_DAMPING)

        share = lax.while_loop(overshoots, lambda share: share / 2, jnp.ones((), y.dtype))
        return count + 1, y - jnp.where(share < _LEAST_DAMPING, 1, share) * step, step

    _, y, step = lax.while_loop(goes_on, improve, (jnp.int32(0), y, jnp.full_like(y, jnp.inf)))
    return jnp.where(has_converged(y, step), y, jnp.nan)
