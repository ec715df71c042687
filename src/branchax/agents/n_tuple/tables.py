"""An n-tuple network, and its update by temporal coherence (Beal and Smith, 1999).

An afterstate's value is the sum of the weights that its patterns select. Each weight has a step
size of its own, its coherence: `abs(sum(errors)) / sum(abs(errors))`. That stays near 1 while
the weight is wrong, and falls once its errors are only noise.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from branchax.agents.devices import AXIS

_MAX_WEIGHTS = 2**31 - 1  # So that 32 bits can index them all.
# Most weights of a large network are never selected, so several can share their sums of errors.
# This prime is far from a power of 2, or similar patterns would be the ones to share.
_MAX_SUMS = 3_000_017
_SUMS_STRIDE = 3  # The sums take in only one sample of this many, which saves cache misses.

Weights = Float[Array, "tables patterns"]


class Tables(NamedTuple):
    weights: Weights
    error_sums: Float[Array, "buckets 2"]  # Of each weight's errors, and of their absolute values.

    @classmethod
    def zeros(cls, num_tables: int, num_patterns: int) -> "Tables":
        if (num_weights := num_tables * num_patterns) > _MAX_WEIGHTS:
            raise ValueError(
                f"{num_tables} tables of {num_patterns:,} patterns are more than the n-tuple "
                f"agent's limit of {_MAX_WEIGHTS:,} weights. Lower num_patterns."
            )
        num_sums = min(num_weights, _MAX_SUMS)
        return cls(jnp.zeros((num_tables, num_patterns)), jnp.zeros((num_sums, 2)))


def select(weights: Weights, patterns: Int[Array, "*B views tables"]) -> Int[Array, "*B K"]:
    """Returns the flat indices of the weights that patterns select, or past the end if invalid."""
    num_tables, num_patterns = weights.shape
    codes = lax.collapse(patterns, patterns.ndim - 2).astype(jnp.int32)
    tables = lax.broadcasted_iota(jnp.int32, codes.shape, codes.ndim - 1) % num_tables
    is_valid = (codes >= 0) & (codes < num_patterns)
    return jnp.where(is_valid, tables * num_patterns + codes, weights.size).astype(jnp.uint32)


def value(weights: Weights, indices: Int[Array, "*B K"]) -> Float[Array, "*B"]:
    """Returns the sum of the selected weights, which is NaN if a pattern was invalid."""
    total = jnp.ravel(weights).at[indices].get(mode="clip").sum(axis=-1)
    return jnp.where(indices.max(axis=-1) < weights.size, total, jnp.nan)


def learn(
    tables: Tables,
    indices: Int[Array, "N K"],
    errors: Float[Array, "N"],
    is_used: Bool[Array, "N"],
    rate: Array,
    total_rate: float,
) -> Tables:
    """Returns the tables after one step on the samples of all shards. It runs under `shard_map`.

    Args:
        tables: The same in every shard.
        indices: The `K` weights that each of this shard's `N` samples selects.
        errors: Each sample's target less its value, or 0 if it is not used.
        is_used: Which samples count.
        rate: The share of its error that a sample corrects, at a coherence of 1.
        total_rate: The most that the rates of the samples which select one weight add up to. At
            1, it moves by no more than the mean of what they ask for, however large the batch.
    """
    weights, sums = tables
    totals, sizes = jnp.moveaxis(_gather(sums, indices % len(sums)), -1, 0)
    coherence = jnp.where(sizes > 0, jnp.abs(totals) / sizes, 1)

    # Samples that select the same weight would overshoot together, so they share a limited rate.
    rates = jnp.minimum(rate * coherence, total_rate / _counts(indices, is_used, weights.size))
    steps = rates * errors[:, None] / indices.shape[1]

    # Every shard makes every change, in the same order, so that their tables stay the same.
    indices, steps, errors = lax.all_gather((indices, steps, errors), AXIS, tiled=True)
    weights = weights.ravel().at[indices].add(steps).reshape(weights.shape)
    indices, errors = indices[::_SUMS_STRIDE], errors[::_SUMS_STRIDE, None]
    sums = sums.at[indices % len(sums)].add(jnp.stack([errors, jnp.abs(errors)], axis=-1))
    return Tables(weights, sums)


def _counts(indices: Array, is_used: Array, num_weights: int) -> Float[Array, "N K"]:
    """Returns how often each index is used in all shards, or more where two share a bucket."""
    # Most indices repeat. The ratio keeps the number of buckets far from a power of 2.
    num_buckets = min(num_weights, math.ceil(0.618 * indices.size * lax.axis_size(AXIS)))
    buckets = indices % num_buckets
    counts = jnp.zeros(num_buckets).at[buckets].add(is_used[:, None].astype(float))
    return jnp.maximum(_gather(lax.psum(counts, AXIS), buckets), 1)


def _gather(table: Array, rows: Array) -> Array:
    """Returns `table[rows]`. In a loop that does nothing else, a CPU overlaps its cache misses."""
    return lax.optimization_barrier(table[lax.optimization_barrier(rows)])
