"""All that a built-in rule may read about a node.

Nothing here changes unless a simulation passes through the node. That is why a built-in rule's
choice can be kept until the next backup, and a user's, which may read the whole tree, cannot.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from branchax._base import checks
from branchax.mcts.tree import Tree


class Node(NamedTuple):
    visits: Int[Array, ""]
    value: Float[Array, ""]
    raw_value: Float[Array, ""]
    logits: Float[Array, "A"]
    priors: Float[Array, "A"]
    child_visits: Int[Array, "A"]
    qvalues: Float[Array, "A"]  # Meaningless where a child has no visits.
    invalid: Bool[Array, "A"] | None

    @classmethod
    def at(cls, tree: Tree, index: Array) -> "Node":
        """Reads a node of one lane's tree."""
        checks.check_shape("node_index", jnp.asarray(index), [])
        checks.check_shape("tree.node_visits (of one lane)", tree.node_visits, ["nodes"])
        logits = tree.children_prior_logits[index]
        invalid = getattr(tree, "children_invalid", None)  # The tree may be mctx's.
        return cls(
            visits=tree.node_visits[index],
            value=tree.node_values[index],
            raw_value=tree.raw_values[index],
            logits=logits,
            priors=jax.nn.softmax(logits),
            child_visits=tree.children_visits[index],
            qvalues=tree.qvalues(index),
            invalid=None if invalid is None else invalid[index],
        )


def match_built_in(
    fun: Any, built_ins: Mapping[Any, Callable[..., Any]], num_args: int
) -> tuple[Callable[..., Any], dict[str, Any]] | None:
    """Sees through keyword partials of a built-in, to its node-level twin and all its settings."""
    keywords: dict[str, Any] = {}
    while type(fun) in (functools.partial, jax.tree_util.Partial) and not fun.args:
        fun, keywords = fun.func, {**fun.keywords, **keywords}
    twin = next((twin for built_in, twin in built_ins.items() if fun is built_in), None)
    if twin is None:
        return None
    call = inspect.signature(fun).bind(*[None] * num_args, **keywords)
    call.apply_defaults()
    return twin, dict(list(call.arguments.items())[num_args:])
