"""A CPU's kernel for lanes so narrow that only several at a time can fill a vector.

A block of lanes runs as under `jax.vmap`: it takes every branch, and waits for its last lane.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from branchax._kernels.translate import Kernel, Mapped
from branchax._lanes.kernel_choice import BuiltKernel, build_kernel

BLOCK_SIZE = 32  # Several vectors, so that one's operations hide the latency of another's.


@dataclass(frozen=True)
class KernelInBlocks:
    of_blocks: BuiltKernel
    mapped: Sequence[Mapped]
    num_lanes: int
    may_give_up = False

    @property
    def kernel(self) -> Kernel:
        return self.of_blocks.kernel

    def __call__(self, *args: Array) -> list[Array]:
        """Fills the last block with copies of the last lane."""
        spare = -self.num_lanes % BLOCK_SIZE
        filled = [
            jnp.concatenate([x, x[-1:].repeat(spare, axis=0)]) if spare and is_mapped else x
            for x, (is_mapped,) in zip(args, self.mapped)
        ]
        return [y[: self.num_lanes] for y in self.of_blocks(*filled)]


def build_in_blocks(
    run: Callable[..., list[Array]],
    in_types: list[jax.ShapeDtypeStruct],
    inputs: Sequence[ShapedArray],
    outputs: Sequence[ShapedArray],
    mapped: Sequence[Mapped],
    grid: tuple[int, ...],
    platform: str,
) -> KernelInBlocks:
    """As `build_kernel`, for a grid of one axis."""
    (num_lanes,) = grid
    num_blocks = -(-num_lanes // BLOCK_SIZE)

    def filled(aval: ShapedArray) -> ShapedArray:
        return aval.update(shape=(num_blocks * BLOCK_SIZE, *aval.shape[1:]))

    def stacked(like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return like.update(shape=(BLOCK_SIZE, *like.shape))

    in_axes = tuple(0 if is_mapped else None for (is_mapped,) in mapped)
    of_blocks = build_kernel(
        jax.vmap(run, in_axes, axis_size=BLOCK_SIZE),
        [stacked(like) if axis == 0 else like for like, axis in zip(in_types, in_axes)],
        [filled(aval) if axis == 0 else aval for aval, axis in zip(inputs, in_axes)],
        list(map(filled, outputs)),
        mapped,
        (num_blocks,),
        platform,
    )
    return KernelInBlocks(of_blocks, mapped, num_lanes)
