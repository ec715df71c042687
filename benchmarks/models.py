"""The random ReLU networks that the benchmarks run."""

from itertools import pairwise

import jax
import jax.numpy as jnp


def init_mlp(key, sizes):
    """Weights are N(0, 1 / fan_in) and biases are zero."""
    keys = jax.random.split(key, len(sizes) - 1)
    return [
        (jax.random.normal(key, (fan_in, fan_out)) / fan_in**0.5, jnp.zeros(fan_out))
        for key, (fan_in, fan_out) in zip(keys, pairwise(sizes))
    ]


def mlp(layers, x):
    for weights, bias in layers[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    weights, bias = layers[-1]
    return x @ weights + bias
