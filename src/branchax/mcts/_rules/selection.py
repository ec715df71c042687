"""The built-in rules that choose which child of a node a simulation visits."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from branchax._base import checks
from branchax.mcts._rules.halving import halving_scores, own_visits, schedules
from branchax.mcts._rules.node import Node, match_built_in
from branchax.mcts._rules.qtransforms import (
    node_qtransform,
    qtransform_by_parent_and_siblings,
    qtransform_completed_by_mix_value,
)
from branchax.mcts._tuning import is_cpu, unfused
from branchax.mcts.tree import QTransform, Tree


class Context(NamedTuple):
    """What a rule knows besides the node. The lane's fields are None below the root."""

    noise: Array | None  # [A], uniform on [0, 1).
    invalid_actions: Array | None = None
    extra_data: Any = None


class NodeRule(NamedTuple):
    """A selection rule that reads nothing but the node."""

    choose: Callable[[Node, Context], Array]
    follows_prior: bool = False  # It tries a node's actions in the order of their priors.


def muzero_action_selection(
    rng_key: Array,
    tree: Tree,
    node_index: Array,
    depth: ArrayLike,
    *,
    pb_c_init: ArrayLike = 1.25,
    pb_c_base: ArrayLike = 19652.0,
    qtransform: QTransform = qtransform_by_parent_and_siblings,
) -> Array:
    """Chooses by PUCT (Schrittwieser et al., 2020, appendix B), breaking ties at random.

    `tree` is one lane's. Its invalid actions are masked where `depth` is 0.
    """
    context = Context(jax.random.uniform(rng_key, (tree.num_actions,)), tree.root_invalid_actions)
    node, scaled = _read(tree, node_index, qtransform)
    return _puct(node, scaled, context, pb_c_init, pb_c_base, depth)


def gumbel_muzero_root_action_selection(
    rng_key: Array,
    tree: Tree,
    node_index: Array,
    *,
    num_simulations: int,
    max_num_considered_actions: int,
    qtransform: QTransform = qtransform_completed_by_mix_value,
) -> Array:
    """Chooses by Sequential Halving among the actions with the best `gumbel + logits`.

    `tree` is one lane's, and its `extra_data` holds `root_gumbel`.
    """
    context = Context(None, tree.root_invalid_actions, tree.extra_data)
    node, scaled = _read(tree, node_index, qtransform)
    return _halving(node, scaled, context, num_simulations, max_num_considered_actions)


def gumbel_muzero_interior_action_selection(
    rng_key: Array,
    tree: Tree,
    node_index: Array,
    depth: ArrayLike,
    *,
    qtransform: QTransform = qtransform_completed_by_mix_value,
) -> Array:
    """Chooses the action whose share of visits lags furthest behind the improved policy."""
    return _improved_policy(*_read(tree, node_index, qtransform), Context(None))


def best_action(scores: Array, invalid: Array | None = None) -> Array:
    """Returns the first valid action with the highest score, or 0 if none is valid."""
    if invalid is not None:
        scores = jnp.where(invalid, -jnp.inf, scores)
    if not is_cpu():
        return jax.lax.argmax(scores, 0, jnp.int32)
    # Two plain reductions, because XLA's argmax is not vectorised on a CPU.
    if jnp.issubdtype(scores.dtype, jnp.floating):
        scores = unfused(scores)
    is_best = (scores == scores.max()) | jnp.isnan(scores)
    return jnp.where(is_best, jnp.arange(len(scores), dtype=jnp.int32), len(scores)).min()


def _best_valid(node: Node, scores: Array, invalid: Array | None = None) -> Array:
    if node.invalid is not None:
        scores = jnp.where(node.invalid, -jnp.inf, scores)
    return best_action(scores, invalid)


def _read(tree: Tree, node_index: Array, qtransform: QTransform) -> tuple[Node, Array]:
    return Node.at(tree, node_index), qtransform(tree, node_index)


def _puct(
    node: Node, scaled: Array, context: Context, pb_c_init: Any, pb_c_base: Any, depth: Any = 1
) -> Array:
    weight = pb_c_init + jnp.log((node.visits + pb_c_base + 1.0) / pb_c_base)
    exploration = jnp.sqrt(node.visits) * weight * node.priors / (node.child_visits + 1)
    invalid = None if context.invalid_actions is None else context.invalid_actions * (depth == 0)
    assert context.noise is not None
    return _best_valid(node, scaled + exploration + 1e-7 * context.noise, invalid)


def _halving(
    node: Node,
    scaled: Array,
    context: Context,
    num_simulations: int,
    max_num_considered_actions: int,
) -> Array:
    if not hasattr(context.extra_data, "root_gumbel"):
        raise TypeError("Gumbel root selection needs extra_data=GumbelMuZeroExtraData(...).")
    assert context.invalid_actions is not None
    most = min(
        checks.check_count("max_num_considered_actions", max_num_considered_actions), len(scaled)
    )
    length = max(checks.check_count("num_simulations", num_simulations), 1)
    table = jnp.asarray(schedules(most, length))
    considered = jnp.minimum(jnp.sum(context.invalid_actions == 0), most)
    count = table[considered, own_visits(node, context.extra_data).sum()]
    scores = halving_scores(node, scaled, context.extra_data, count)
    return best_action(scores, context.invalid_actions)


def _improved_policy(node: Node, scaled: Array, context: Context, depth: Any = None) -> Array:
    shares = node.child_visits / (1 + node.child_visits.sum())
    return _best_valid(node, jax.nn.softmax(node.logits + scaled) - shares)


def _by_probability(node: Node, context: Context) -> Array:
    """Chooses outcomes so that their visit counts follow their probabilities."""
    scores = node.priors / (node.child_visits + 1)
    # Non-negative floats order as their bits do. XLA hands a float reduction to a library on a
    # CPU, which would keep it from compiling the enclosing loop into one function.
    return best_action(scores.view(f"int{8 * scores.dtype.itemsize}"))


CHANCE_RULE = NodeRule(_by_probability)

_TWINS: dict[Any, Callable[..., Array]] = {
    muzero_action_selection: _puct,
    gumbel_muzero_root_action_selection: _halving,
    gumbel_muzero_interior_action_selection: _improved_policy,
}


def node_rule(selection_fn: Any, *, at_root: bool) -> NodeRule | None:
    """Returns a selection function as a function of the node alone, if it is wholly built in."""
    match = match_built_in(selection_fn, _TWINS, num_args=3 if at_root else 4)
    if match is None:
        return None
    twin, settings = match
    qtransform = node_qtransform(settings.pop("qtransform"))
    if qtransform is None:
        return None
    choose = functools.partial(twin, **settings)
    follows_prior = twin is _puct and _puct_follows_prior({**settings, **qtransform.keywords})
    return NodeRule(lambda node, context: choose(node, qtransform(node), context), follows_prior)


def _puct_follows_prior(settings: dict[str, Any]) -> bool:
    """It does if no setting differs between actions, and a prior is known to count in favour."""
    return all(np.ndim(setting) == 0 for setting in settings.values()) and all(
        not isinstance(constant, jax.core.Tracer) and float(constant) >= 0
        for constant in (settings["pb_c_init"], settings["pb_c_base"])
    )
