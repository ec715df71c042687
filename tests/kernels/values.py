"""The dtypes that a kernel holds, and numbers of each that are ordinary or at its edges."""

import jax.numpy as jnp
import numpy as np

FLOATS = [np.dtype(x) for x in (jnp.bfloat16, "float16", "float32", "float64")]
SIGNED = [np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)]
INTEGERS = [*SIGNED, *(np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))]
BOOL = np.dtype(bool)
DTYPES = [BOOL, *INTEGERS, *FLOATS]


def edge_values(dtype):
    """Returns limits, special numbers and their neighbours. XLA takes subnormals for zero."""
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        sizes = [0, 1, 2, 3, 7, info.bits - 1, info.bits, info.bits + 1, 100, 127, 128, 255, 256]
        sizes += [2**16 + 1, 2**24 + 1, 2**31, 2**32, 2**32 + 1, info.max // 2 + 1, info.max]
        numbers = {*sizes, *(-x for x in sizes), info.min, info.max - 1}
        return np.array(sorted(x for x in numbers if info.min <= x <= info.max), dtype)
    info = jnp.finfo(dtype)
    sizes = [0, 1e-3, 0.5, 1, 1.5, 2, 2.5, 3, 88.5, 127.5, 128, 256, 2**15, 2**31, 2**32, 2.0**63]
    sizes = [x for x in (*sizes, 2.0**64) if x < float(info.max)]
    sizes = np.array([*sizes, float(info.tiny), float(info.max), np.inf, np.nan])
    return np.concatenate([sizes, -sizes]).astype(dtype)


def random_values(rng, shape, dtype, share_at_edges):
    """Returns small numbers, which often repeat and suit as indices, with some edge values."""
    if dtype == BOOL:
        return rng.random(shape) < 0.5
    small = rng.integers(-4 if dtype.kind != "u" else 0, 12, shape)
    small = small / 2 if dtype in FLOATS else small
    edges = rng.choice(edge_values(dtype), shape)
    return np.where(rng.random(shape) < share_at_edges, edges, np.asarray(small).astype(dtype))


def assert_same(actual, expected, name=""):
    """The same dtype, shape and numbers. All NaNs count as one, and so do the two zeros."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    wide = np.float64 if actual.dtype in FLOATS else actual.dtype
    np.testing.assert_array_equal(np.asarray(actual, wide), np.asarray(expected, wide), name)
