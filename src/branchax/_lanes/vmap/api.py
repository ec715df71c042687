"""`vmap`: compaction in plain JAX, or one kernel for the whole function."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

import jax

from branchax._base import checks
from branchax._lanes.kernel_choice import KernelRequest, current_mode
from branchax._lanes.lane_function import call_as_one_lane
from branchax._lanes.plan import STRATEGIES
from branchax._lanes.vmap.compacting import compacting_vmap
from branchax._lanes.vmap.intercept import Options

F = TypeVar("F", bound=Callable[..., Any])


def vmap(
    fun: F,
    in_axes: int | Sequence[Any] | None = 0,
    out_axes: Any = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    spmd_axis_name: Hashable | tuple[Hashable, ...] | None = None,
    sum_match: bool = False,
    *,
    strategy: str = "auto",
    equinox_loops: bool = False,
) -> F:
    """`jax.vmap`, in which each lane pays only for its own branches and loop turns.

    >>> import jax.numpy as jnp
    >>> def halvings(x):
    ...     return jax.lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))[1]
    >>> vmap(halvings)(jnp.array([1.0, 8.0, 1000.0])).tolist()
    [0, 3, 10]

    Args:
        strategy: "auto" compacts the branches and loops that cost enough, "compact" all that can
            be, and "select" none. What could not be kept equal always takes JAX's own rule.
        equinox_loops: Also sheds finished lanes from Equinox's loops, such as Diffrax's solves.
            This trusts their promise that a lane's result does not depend on its batch.

    The other arguments are `jax.vmap`'s. `explain` tells what was done to each branch and loop.
    Under `kernels("always")`, the whole function becomes one lane kernel.
    """
    checks.check_choice("strategy", strategy, STRATEGIES)
    checks.check_function("fun", fun)
    options = Options(strategy, equinox_loops)
    axes = axis_name, axis_size, spmd_axis_name, sum_match
    compacted = compacting_vmap(fun, options, in_axes, out_axes, *axes)

    def one_lane(*args: Any, **kwargs: Any) -> Any:
        return call_as_one_lane(lambda: fun(*args, **kwargs), KernelRequest("vmap", "always"))

    @functools.wraps(compacted, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if current_mode() != "always":
            return compacted(*args, **kwargs)
        # A kernel gives each lane its own copy of every result, so JAX computes the unmapped ones.
        is_leaf = lambda axis: axis is None  # noqa: E731
        mapped_axes = jax.tree.map(lambda axis: axis or 0, out_axes, is_leaf=is_leaf)
        results = jax.vmap(one_lane, in_axes, mapped_axes, *axes)(*args, **kwargs)
        if None not in jax.tree.leaves(out_axes, is_leaf=is_leaf):
            return results
        choose = lambda axis, own, shared: shared if axis is None else own  # noqa: E731
        return jax.tree.map(choose, out_axes, results, compacted(*args, **kwargs), is_leaf=is_leaf)

    return cast(F, mapped)
