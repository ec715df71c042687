"""A small kernel that is compared with plain JAX before a GPU is trusted with others."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from branchax._kernels.dialects import THREAD, WARP
from branchax._kernels.program import lower
from branchax._kernels.translate import translate

_LANES = 70  # More than a block, and no multiple of one.


def _trial(table: Array, count: Array, weights: Array) -> list[Array]:
    """Loops as often as its lane says, updates a table in place, and sums over a warp."""

    def step(i: Array, table: Array) -> Array:
        return table.at[i].set(jnp.sum(table * weights, dtype=table.dtype) % 101)

    return [lax.fori_loop(0, count, step, table), count + 1]


def find_problem(launch: Callable[..., Sequence[Array]], device: jax.Device) -> str | None:
    """Returns what goes wrong when `launch` runs the trial on a device, or None if nothing does."""
    # The caller may be in the middle of tracing, or inside a mesh. A new thread is in neither.
    with ThreadPoolExecutor(1) as pool:
        trial = pool.submit(_agrees, launch, device)
    if error := trial.exception():
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None if trial.result() else "its results differ from JAX's"


def _agrees(launch: Callable[..., Sequence[Array]], device: jax.Device) -> bool:
    """Returns whether the trial gives JAX's results, with a thread and with a warp for a lane."""
    table = np.arange(_LANES * 40, dtype=np.int32).reshape(_LANES, 40)
    count = np.arange(_LANES, dtype=np.int32) % 7
    weights = np.arange(40, dtype=np.int32)
    types = [
        jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (table, count, table[0], count[0], weights)
    ]
    block = lower(_trial, types[2:])
    mapped = [(True,), (True,), (False,)]

    def compare(*args: Array) -> Array:
        expected = jax.vmap(_trial, (0, 0, None))(*args)
        kernels = [translate(block, mapped, 1, dialect) for dialect in (THREAD, WARP)]
        results = [launch(kernel, (_LANES,), args, types[:2]) for kernel in kernels]
        return jnp.array([(x == y).all() for result in results for x, y in zip(result, expected)])

    return all(jax.jit(compare)(*jax.device_put((table, count, weights), device)).tolist())
