"""Roots and fractional powers of a value that reaches zero, such as `concentration ** 0.8`.

Their slope is infinite at zero, and a step's inner stages may stray just below it. Either would
make NaN of a solution and of derivatives that are finite. So from zero down, these give zero with
no slope. The integrator checks against the user's own function that no accepted state is out of
its domain by more than the tolerance.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from branchax.ode._arrays import compute_if


def _zero_where(is_zero: Array, root: Callable[[Array], Array], x: Array) -> Array:
    return jnp.where(is_zero, 0, root(jnp.where(is_zero, 1, x)))


def _power(x: Array, exponent: Array) -> Array:
    if not jnp.issubdtype(jnp.result_type(exponent), jnp.floating):
        return lax.pow(x, exponent)
    # A whole exponent may be differentiated too, which would take the logarithm of a negative base.
    sign = jnp.where((x < 0) & (exponent % 2 == 1), -1, 1)
    is_zero = (x <= 0) & (exponent % 1 != 0)
    size = _zero_where(is_zero, lambda x: jnp.where(x < 0, -x, x) ** exponent, x)
    return jnp.where(is_zero & (exponent < 0), jnp.inf, sign * size)


ROOTS: dict[str, Callable[..., Array]] = {
    "cbrt": lambda x: _zero_where(x == 0, jnp.cbrt, x),
    "pow": _power,
    "sqrt": lambda x: _zero_where(x <= 0, jnp.sqrt, x),
}


def is_out_of_domain(
    f: Callable[[Array], Array], y: Array, tolerance: Array, needs_check: Array
) -> Array:
    """Whether the user's own `f` is NaN at a state, and also a tolerance away on both sides."""

    def is_nan_nearby() -> Array:
        nearby = jnp.stack([y - 2 * tolerance, y + 2 * tolerance])
        return jnp.isnan(lax.map(f, nearby)).all(0).any()

    return compute_if(needs_check & jnp.isnan(f(y)).any(), is_nan_nearby, jnp.array(False))
