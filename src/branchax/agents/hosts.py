"""Keeps the processes of `jax.distributed` in step. With one process, these do nothing."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree


def is_leader() -> bool:
    """Returns whether this is the one process that writes files."""
    return jax.process_index() == 0


def on_any(*flags: bool) -> list[bool]:
    """Returns whether each flag is set on any host."""
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(axis=0).tolist()


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Fails on every host if it fails on one, so that none waits for ever."""
    try:
        yield
    except Exception:
        on_any(True)
        raise
    if on_any(False)[0]:
        raise ValueError("Another host has failed. Its own output has the cause.")


def gathered(state: PyTree) -> PyTree:
    """Returns the whole state, on this host."""

    def whole(array: jax.Array) -> jax.Array | np.ndarray:
        if array.is_fully_addressable:
            return array
        if array.is_fully_replicated:
            return array.addressable_data(0)
        return multihost_utils.process_allgather(array, tiled=True)

    return jax.tree.map(whole, state)
