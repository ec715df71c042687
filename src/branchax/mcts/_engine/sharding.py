"""What the search's loops need in order to run under `jax.shard_map`."""

from typing import Any

import jax

from branchax._tracing.sharding import vary, varying_axes


def varying_like(carry: Any, source: Any) -> Any:
    """Makes a loop's carry vary over the mesh axes that `source` does, as it will in the loop."""
    axes = varying_axes(jax.tree.leaves(source))
    return jax.tree.map(lambda leaf: vary(leaf, axes), carry)
