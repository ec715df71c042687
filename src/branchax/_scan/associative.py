"""`associative_scan`: JAX's function, with a choice of schedule."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from branchax._base import checks
from branchax._scan.loop import Combine, Leaves
from branchax._scan.plan import SCHEDULES, Plan, choose_plan
from branchax._scan.products import expand_small_products
from branchax._scan.schedules import PARALLEL
from branchax._scan.sequential import sequential, trace_step
from branchax._scan.trees import in_direction
from branchax._tracing.checking import show_results_to_checkify
from branchax._tracing.compat import AnyJaxpr
from branchax._tracing.eager import call_compiled
from branchax._tracing.jaxprs import holds_tracers
from branchax._tracing.sharding import axes_of, vary


def associative_scan(
    fn: Callable[[Any, Any], Any],
    elems: Any,
    reverse: bool = False,
    axis: int = 0,
    *,
    schedule: str = "auto",
) -> Any:
    """Returns `[a, fn(a, b), fn(fn(a, b), c), ...]` for elements `[a, b, c, ...]`.

    This is `lax.associative_scan`, in the order of operations that suits the problem.

    >>> import jax.numpy as jnp
    >>> associative_scan(jnp.add, jnp.array([[1, 2, 3], [4, 5, 6]]), reverse=True, axis=-1)
    Array([[ 6,  5,  3],
           [15, 11,  6]], dtype=int32)

    Args:
        fn: An associative function of two pytrees like `elems`. It gets the scanned axis in its
            place, at any length, and must treat the positions along it separately.
        elems: A pytree of arrays of one length along `axis`.
        reverse: Scan from the end, giving `[..., fn(fn(z, y), x), fn(z, y), z]`.
        axis: The scanned axis. A negative one counts from the end of each leaf.
        schedule: "sequential", "hillis_steele", "brent_kung", "sklansky" or "blocked". "auto"
            chooses from the length, the estimated cost of `fn` and the platform.

    Returns:
        A pytree with the structure, shapes and dtypes of `elems`.
    """
    checks.check_function("fn", fn, of="two arguments")
    checks.check_choice("schedule", schedule, SCHEDULES)
    _check_elems(elems, axis)
    structure = jax.tree.structure(elems)

    def to_tree(xs: Leaves) -> Any:
        return jax.tree.unflatten(structure, [jnp.moveaxis(x, 0, axis) for x in xs])

    def to_leaves(tree: Any) -> Leaves:
        return [jnp.moveaxis(jnp.asarray(x), axis, 0) for x in jax.tree.leaves(tree)]

    def combine(left: Leaves, right: Leaves) -> Leaves:
        a, b = to_tree(left), to_tree(right)
        result = jax.tree.map(jnp.asarray, fn(a, b))
        if _dict_keys(result) == _dict_keys(elems):  # As in JAX, a tuple will do for a list.
            result = jax.tree.unflatten(structure, jax.tree.leaves(result))
        checks.check_alike("fn(a, b)", result, "a", a)
        return to_leaves(result)

    results = _scan(combine, to_leaves(elems), bool(reverse), schedule)
    show_results_to_checkify(results)
    return to_tree(results)


def run_plan(plan: Plan, combine: Combine, reverse: bool, xs: Leaves) -> Leaves:
    if plan.expand_products:
        combine = expand_small_products(combine)
    if plan.schedule == "sequential":
        return sequential(combine, xs, reverse, plan.loop)
    return in_direction(PARALLEL[plan.schedule], combine, xs, reverse)


def check_axis(axis: Any, name: str, shape: tuple[int, ...]) -> None:
    try:
        fits = -len(shape) <= operator.index(axis) < len(shape)
    except TypeError:
        raise TypeError(f"axis must be a Python integer, got {axis!r}.") from None
    if not fits:
        raise ValueError(
            f"axis={axis} is out of range for {name}, whose shape is {list(shape)}. "
            f"Pass arrays that have the scanned axis."
        )


def _check_elems(elems: Any, axis: int) -> None:
    shapes = {name: np.shape(leaf) for name, leaf in checks.named_leaves("elems", elems)}
    if not shapes:
        raise ValueError(f"elems must hold at least one array, got {elems!r}.")
    for name, shape in shapes.items():
        check_axis(axis, name, shape)
    if len({shape[axis] for shape in shapes.values()}) > 1:
        lengths = ", ".join(f"{name} has {shape[axis]}" for name, shape in shapes.items())
        raise ValueError(f"The leaves of elems must have one length along axis {axis}: {lengths}.")


def _dict_keys(tree: Any) -> list[list[Any]]:
    """For each leaf, the dictionary keys on the way to it."""
    paths = [path for path, _ in jax.tree.leaves_with_path(tree)]
    return [[key for key in path if isinstance(key, jax.tree_util.DictKey)] for path in paths]


def _scan(combine: Combine, xs: Leaves, reverse: bool, schedule: str) -> Leaves:
    length = len(xs[0])
    if length < 2:
        return xs
    xs, step = _settle_types(combine, xs)

    def run(plan: Plan, xs: Leaves) -> Leaves:
        if holds_tracers(step) or jax.config.jax_disable_jit:
            return run_plan(plan, combine, reverse, xs)
        return call_compiled(lambda *xs: run_plan(plan, combine, reverse, list(xs)), *xs)

    cpu, other = (choose_plan(schedule, step, length, platform) for platform in ("cpu", None))
    if cpu == other:
        return run(cpu, xs)
    return lax.platform_dependent(
        xs, cpu=functools.partial(run, cpu), default=functools.partial(run, other)
    )


def _settle_types(combine: Combine, xs: Leaves) -> tuple[Leaves, AnyJaxpr]:
    """Under `shard_map`, marks each leaf as varying if its scan will. Also returns one step."""
    step = trace_step(combine, xs)
    varied = [vary(x, axes_of(y)) for x, y in zip(xs, step.out_avals)]
    return (xs, step) if all(map(operator.is_, xs, varied)) else _settle_types(combine, varied)
