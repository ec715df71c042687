"""Groups of L leaves, each with K distributions ("units") over one variable.

`x` is `[B, V]`, with NaN where missing. A `flow` is the posterior probability that a row came
from a unit. A `mass` is the number of rows that a unit's parameters rest on. Every method but
`normalised` expects a normalised group.
"""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from branchax._indicators import indicator_log_lookup, indicators
from branchax.circuits._static import Indices, pytree, static

Units = Float[Array, "L K B"]
Mass = Float[Array, "L K"]

_FUSED_VALUES = 8  # Up to here, multiplying by every indicator is faster than looking one up.


@pytree
class CategoricalLeaves:
    logits: Float[Array, "L C K"]  # Those past a leaf's number of values are ignored.
    variables: Indices = static()
    num_values: Indices = static()

    @property
    def width(self) -> int:
        return self.logits.shape[-1]

    def normalised(self) -> Self:
        in_use = np.arange(self.logits.shape[1])[:, None] < self.num_values.array[:, None, None]
        logits = jax.nn.log_softmax(jnp.where(in_use, self.logits, -jnp.inf), axis=1)
        return dataclasses.replace(self, logits=logits)

    def log_likelihoods(self, x: Array) -> Units:
        return indicator_log_lookup(x[:, self.variables.array], self.logits).transpose(1, 2, 0)

    def likelihoods(self, x: Array) -> Units:
        size = self.logits.shape[1]
        if size > _FUSED_VALUES:
            return jnp.exp(self.log_likelihoods(x))
        ones = indicators(x[:, self.variables.array], size, dtype=x.dtype).T
        ones = ones.reshape(-1, size, len(x))
        # The barrier stops XLA from redoing these for each unit and row.
        probs, ones = lax.optimization_barrier((jnp.exp(self.logits), ones))
        return sum(probs[:, c, :, None] * ones[:, c, None] for c in range(size))  # type: ignore[return-value]

    def log_peaks(self) -> Mass:
        return self.logits.max(axis=1)

    def choose(self, units: Int[Array, "L B"], key: Array | None) -> Float[Array, "L B"]:
        """A draw from each given unit, or its mode if there is no key."""
        logits = jax.vmap(lambda table, unit: table.T[unit])(self.logits, units)
        values = logits.argmax(-1) if key is None else jax.random.categorical(key, logits)
        return values.astype(logits.dtype)

    def statistics(self, x: Array, flow: Units) -> Float[Array, "L C K"]:
        size, values = self.logits.shape[1], x.T[self.variables.array]
        if size <= _FUSED_VALUES:
            ones = values[:, None] == np.arange(size, dtype=x.dtype)[None, :, None]
            return jnp.einsum("lcb,lkb->lck", ones.astype(x.dtype), flow, precision="highest")
        codes = jnp.nan_to_num(values, nan=size).astype(jnp.int32)
        return jax.vmap(lambda flow, codes: jax.ops.segment_sum(flow.T, codes, size))(flow, codes)

    def refit(self, mass: Mass, counts: Array, smoothing: Any, _: Any) -> tuple[Self, Mass]:
        counts += mass[:, None] * jnp.exp(self.logits) + smoothing * (self.logits > -jnp.inf)
        total = counts.sum(axis=1, keepdims=True)
        logits = jnp.where(total > 0, jnp.log(counts / total), self.logits)
        return dataclasses.replace(self, logits=logits), total[:, 0]


@pytree
class GaussianLeaves:
    mean: Float[Array, "L K"]
    log_std: Float[Array, "L K"]
    variables: Indices = static()

    @property
    def width(self) -> int:
        return self.mean.shape[-1]

    def normalised(self) -> Self:
        return self

    def log_likelihoods(self, x: Array) -> Units:
        scores, observed = self._scores(x)
        return jnp.where(observed, self.log_peaks()[..., None] - scores**2 / 2, 0)

    def log_peaks(self) -> Mass:
        return -self.log_std - math.log(2 * math.pi) / 2

    def choose(self, units: Int[Array, "L B"], key: Array | None) -> Float[Array, "L B"]:
        mean, log_std = (jnp.take_along_axis(a, units, axis=1) for a in (self.mean, self.log_std))
        if key is None:
            return mean
        return mean + jnp.exp(log_std) * jax.random.normal(key, mean.shape, mean.dtype)

    def statistics(self, x: Array, flow: Units) -> Float[Array, "3 L K"]:
        """Moments of the standard scores: raw moments would cancel when the mean is large."""
        scores, observed = self._scores(x)
        flow = jnp.where(observed, flow, 0)
        return jnp.stack([flow.sum(-1), (flow * scores).sum(-1), (flow * scores * scores).sum(-1)])

    def refit(self, mass: Mass, moments: Array, _: Any, min_std: Array) -> tuple[Self, Mass]:
        total = mass + moments[0]
        is_used = total > jnp.finfo(total.dtype).tiny ** 0.5
        shift = jnp.where(is_used, moments[1] / total, 0)
        spread = jnp.where(is_used, (mass + moments[2]) / total - shift**2, 1)
        # Where the difference above cancels, its rounding error is the best estimate there is.
        spread = jnp.maximum(spread, jnp.finfo(total.dtype).eps * shift**2)
        floor = jnp.minimum(self.log_std, jnp.log(min_std[self.variables.array, None]))
        log_std = jnp.maximum(self.log_std + jnp.log(spread) / 2, floor)
        mean = self.mean + shift * jnp.exp(self.log_std)
        return dataclasses.replace(self, mean=mean, log_std=log_std), total

    def _scores(self, x: Array) -> tuple[Units, Array]:
        values, mean = x.T[self.variables.array, None], self.mean[..., None]
        observed = ~jnp.isnan(values)
        distances = jnp.where(observed, values - mean, 0)
        return distances * jnp.exp(-self.log_std)[..., None], observed


Leaves = CategoricalLeaves | GaussianLeaves
