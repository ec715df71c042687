"""Moving whole lanes: gathers, scatters and selects along the leading axis."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int


def take_rows(table: Array, rows: Array) -> Array:
    """Returns `table[rows]` for rows that are known to be in range."""
    return table.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def put_rows(table: Array, rows: Array, values: Array) -> Array:
    """Sets `table[rows]`, skipping rows that are out of range."""
    return table.at[rows].set(values, mode="drop", wrap_negative_indices=False)


def repeat_row(table: Array, row: Array, size: int) -> Array:
    """Returns `size` copies of `table[row]`, sharded as the table is."""
    shape, sharding = (size, *table.shape[1:]), jax.typeof(table).sharding
    if not any(sharding.spec):
        return jnp.broadcast_to(table[row], shape)
    values = table.at[row[None]].get(out_sharding=sharding.update(spec=(None, *sharding.spec[1:])))
    return jnp.broadcast_to(values, shape, out_sharding=sharding)


def where_rows(mask: Bool[Array, "B"], on_true: Array, on_false: Array) -> Array:
    shape = jnp.broadcast_shapes(jnp.shape(on_true), jnp.shape(on_false))
    return jnp.where(lax.broadcast_in_dim(mask, shape, (0,)), on_true, on_false)


@jax.jit
def group_lanes(member: Bool[Array, "G B"]) -> tuple[Int[Array, "B"], Int[Array, "G+1"]]:
    """Sorts lanes into disjoint groups: group `g` is `order[bounds[g] : bounds[g + 1]]`.

    A counting sort, because XLA's own is slow on a CPU and stops it from fusing a loop.
    """
    num_groups, num_lanes = member.shape
    rank = jnp.cumsum(member.ravel(), dtype=jnp.int32).reshape(num_groups, num_lanes)
    place = jnp.sum(jnp.where(member, rank, 0), axis=0, dtype=jnp.int32) - 1
    order = put_rows(jnp.zeros_like(place), place, jnp.arange(num_lanes, dtype=jnp.int32))
    return order, jnp.pad(rank[:, -1], (1, 0))
