"""Small models with heads, and data for them."""

import equinox as eqx
import jax
import numpy as np
import optax

from branchax import learn

KEY = jax.random.key(0)
EXAMPLE = np.zeros(3)
LOSSES = {
    "value": optax.squared_error,
    "label": optax.softmax_cross_entropy_with_integer_labels,
    "pose": optax.huber_loss,
}


def linear(seed, inputs, outputs):
    layer = eqx.filter_eval_shape(eqx.nn.Linear, inputs, outputs, key=KEY)
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda w: jax.device_put(rng.normal(size=w.shape).astype(w.dtype)), layer)


def three_heads(middle=jax.nn.tanh):
    trunk = eqx.nn.Sequential(
        [linear(0, 3, 4), middle if isinstance(middle, eqx.Module) else eqx.nn.Lambda(middle)]
    )
    heads = {"value": linear(1, 4, "scalar"), "label": linear(2, 4, 5), "pose": linear(3, 4, 2)}
    return learn.MultiHead(trunk, heads)


def batch(seed, size, missing=0.3):
    rng = np.random.default_rng(seed)

    def gaps(values, gap):
        is_missing = rng.random(values.shape) < missing
        is_missing.flat[0] = missing == 1
        return np.where(is_missing, gap, values)

    return rng.normal(size=(size, 3)).astype(np.float32), {
        "value": gaps(rng.normal(size=size), np.nan),
        "label": gaps(rng.integers(5, size=size), -1),
        "pose": gaps(rng.normal(size=(size, 2)), np.nan),
    }


def arrays(model):
    return eqx.filter(model, eqx.is_array)
