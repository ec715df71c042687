"""Splitting lanes over devices."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

AXIS = "lanes"
SPLIT, SHARED = jax.P(AXIS), jax.P()


def lane_mesh(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.array(devices), AXIS)


def shard_key(key: Array) -> Array:
    """Under `shard_map`, makes a key of this shard's own from a shared one."""
    return jax.random.fold_in(key, jax.lax.axis_index(AXIS))
