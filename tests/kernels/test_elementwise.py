"""Each elementwise operation against XLA, on every pair of edge values of every dtype."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import branchax as bx
from branchax._tracing.compat import HAS_EXACT_BASE_TWO
from tests.kernels.emulator import emulated
from tests.kernels.values import BOOL, DTYPES, FLOATS, INTEGERS, SIGNED, edge_values


@pytest.fixture(autouse=True)
def wide_types():
    with jax.enable_x64():
        yield


def of_first(*functions, **named):
    named |= {fun.__name__: fun for fun in functions}
    return {name: lambda x, y, fun=fun: fun(x) for name, fun in named.items()}


def of_both(*functions):
    return {fun.__name__: fun for fun in functions}


def exact_operations(dtype):
    """Returns the functions of two arrays whose results XLA defines to the last bit."""
    found = of_both(lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge, lax.max, lax.min)
    found["select"] = lambda x, y: lax.select(x < y, y, x[::-1])
    casts = {str(new): functools.partial(lax.convert_element_type, new_dtype=new) for new in DTYPES}
    found |= of_first(**casts)
    if dtype not in FLOATS:
        found |= of_both(lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor)
        found |= of_first(lax.bitwise_not)
    if dtype != BOOL:
        found |= of_both(lax.add, lax.sub, lax.mul, lax.div, lax.rem) | of_first(lax.neg, lax.sign)
        found["clamp"] = lambda x, y: lax.clamp(y, x, x[::-1])
        found |= of_first(bytes=lambda x: lax.bitcast_convert_type(x, np.uint8))
    if dtype in INTEGERS:
        found |= of_both(lax.shift_left, lax.shift_right_arithmetic, lax.shift_right_logical)
        found |= of_both(jnp.power) | of_first(lax.clz, lax.population_count)
    if dtype in SIGNED + FLOATS:
        found |= of_first(lax.abs)
    if dtype in FLOATS:
        found |= of_both(lax.nextafter, jnp.copysign)
        found |= of_first(lax.ceil, lax.floor, lax.is_finite, lax.round, lax.sqrt, jnp.rint)
        found |= of_first(shorten=lambda x: lax.reduce_precision(x, 4, 3), sort=jnp.argsort)
        found |= of_first(few=lambda x: lax.top_k(x, 8)[1], all=lambda x: lax.top_k(x, len(x))[1])
    return found


ROUNDED = of_both(lax.atan2, lax.pow) | of_first(
    *(lax.cos, lax.exp, lax.expm1, lax.log, lax.log1p, lax.logistic, lax.rsqrt, lax.sin, lax.tan),
    *(lax.tanh, lax.erf_inv, lax.asinh, lax.acos),
)


def on_every_pair(operations, dtype, context):
    """Yields each operation's name, the kernel's results and XLA's, and the pairs."""
    pairs = np.meshgrid(edge_values(dtype), edge_values(dtype))

    def lane(x, y):
        return {name: fun(x, y) for name, fun in operations.items()}

    with context:
        actual = jax.jit(bx.vmap(lane))(*pairs)
    expected = jax.jit(jax.vmap(lane))(*pairs)
    for name in operations:
        assert (actual[name].dtype, actual[name].shape) == (
            expected[name].dtype,
            expected[name].shape,
        )
        yield name, np.asarray(actual[name]), np.asarray(expected[name]), pairs


def differences(name, x, y, pairs, tolerance=0.0):
    """Returns a line for each of the first few results that differ, if only in a zero's sign."""
    is_same = x == y
    if x.dtype in FLOATS:
        x, y = x.astype(float), y.astype(float)
        is_same = np.isclose(x, y, tolerance, 0.0) & (np.signbit(x) == np.signbit(y))
        is_same |= np.isnan(x) & np.isnan(y)
    return [
        f"{name}({pairs[0][at[:2]]}, {pairs[1][at[:2]]}) is {x[at]}, not {y[at]}"
        for at in map(tuple, np.argwhere(~is_same)[:3])
    ]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_exact_operations_agree_in_every_bit(dtype):
    results = on_every_pair(exact_operations(dtype), dtype, bx.kernels("always"))
    assert not "\n".join(line for result in results for line in differences(*result))


@pytest.mark.parametrize(
    ("dtype", "target"), [*((dtype, "cpu") for dtype in FLOATS), (FLOATS[2], "thread")], ids=str
)
def test_other_functions_agree_up_to_rounding(dtype, target):
    context = bx.kernels("always") if target == "cpu" else emulated(target)
    results, tolerance = on_every_pair(ROUNDED, dtype, context), 4 * float(jnp.finfo(dtype).eps)
    assert not "\n".join(line for result in results for line in differences(*result, tolerance))


@pytest.mark.parametrize("target", ["cpu", "thread"])
def test_powers_of_two_and_their_logarithms_are_xlas(target):
    def lane(x):
        return jnp.exp2(x), jnp.log2(abs(x)), jnp.log2(jnp.ldexp(jnp.ones_like(x), x.astype(int)))

    x = jnp.arange(-30, 30, 0.5, dtype="float32").reshape(4, -1)
    with bx.kernels("always") if target == "cpu" else emulated(target):
        actual = bx.vmap(lane)(x)
    expected = jax.jit(lane)(x)
    np.testing.assert_allclose(actual, expected, 2e-6)
    if HAS_EXACT_BASE_TWO:
        np.testing.assert_array_equal(actual[2], np.trunc(x))


def test_cube_roots_agree_with_numpy():
    """In JAX 0.10, XLA's own are less accurate."""
    singles, doubles = (edge_values(dtype) for dtype in FLOATS[2:])
    with bx.kernels("always"):
        results = bx.vmap(lambda *xs: list(map(lax.cbrt, xs)))(singles, doubles)
    for x, root in zip((singles, doubles), results):
        np.testing.assert_allclose(root, np.cbrt(x), 4 * np.finfo(x.dtype).eps)


@pytest.mark.parametrize("half", FLOATS[:2], ids=str)
def test_every_half_precision_number_and_tie_is_converted_as_by_xla(half):
    halves = np.arange(2**16, dtype=np.uint16).view(half).reshape(16, -1)
    with np.errstate(invalid="ignore", over="ignore"):
        exact = halves.astype(np.float64)
        ties = (exact + np.roll(exact, 1, axis=1)) / 2
        near = np.stack(
            [ties, ties * (1 + 2.0**-22), ties * (1 - 2.0**-22), ties * (1 + 2.0**-40)], 1
        )
        args = halves, near.astype(np.float32), near

    def lane(halves, singles, doubles):
        return halves.astype(np.float32), singles.astype(half), doubles.astype(half)

    with bx.kernels("always"):
        actual = bx.vmap(lane)(*args)
    with np.errstate(invalid="ignore"):
        for x, y in zip(actual, jax.jit(lane)(*args)):
            np.testing.assert_array_equal(np.asarray(x, float), np.asarray(y, float))


@pytest.mark.parametrize("name", ["exp", "log", "tanh"])
def test_the_cpus_own_functions_are_within_a_few_ulps(name):
    # Every 1,021st float that is normal, of both signs.
    sizes = np.arange(0x00800000, 0x7F800000, 1021, dtype=np.uint32).view(np.float32)
    x = np.stack([sizes, -sizes])
    with bx.kernels("always"):
        actual = np.asarray(bx.vmap(getattr(lax, name))(x))
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(float))
        rounded = exact.astype(np.float32)
    is_normal = np.isfinite(rounded) & (abs(rounded) >= np.finfo(np.float32).tiny)
    assert (
        abs(actual[is_normal] - exact[is_normal]) / np.spacing(abs(rounded[is_normal]))
    ).max() <= (3 if name == "tanh" else 2)
    np.testing.assert_allclose(
        actual[~is_normal], rounded[~is_normal], 0, np.finfo(np.float32).tiny
    )
