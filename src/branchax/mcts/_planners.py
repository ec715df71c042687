"""PUCT and Gumbel: each prepares the root, searches, and turns the visits into an action."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from branchax._base import checks
from branchax.mcts._engine.forest import Forest
from branchax.mcts._engine.layout import as_trees
from branchax.mcts._engine.loop import run_search
from branchax.mcts._engine.request import Request
from branchax.mcts._engine.reuse import as_subtree
from branchax.mcts._models.sampled import by_sample
from branchax.mcts._rules.halving import halving_scores, own_visits
from branchax.mcts._rules.node import NodeRule, best_action, node_at
from branchax.mcts._rules.selection import (
    SelectionFn,
    halving_rule,
    improved_policy_rule,
    puct_rule,
    recognised,
)
from branchax.mcts.records import GumbelMuZeroExtraData
from branchax.mcts.tree import PolicyOutput, QTransform, Tree

# Lanes times simulations. In a smaller search, a slow selection costs a few milliseconds at most.
_WORTH_A_WARNING = 5000


class SlowSelectionWarning(UserWarning):
    """A search is on its slow path, because one of its functions may read the whole tree."""


def by_selection_fns(
    request: Request, key: Array, root_fn: SelectionFn, interior_fn: SelectionFn, extra_data: Any
) -> Tree:
    checks.check_key("rng_key", key)
    checks.check_function("root_action_selection_fn", root_fn)
    checks.check_function("interior_action_selection_fn", interior_fn)
    rules = recognised(root_fn, at_root=True), recognised(interior_fn, at_root=False)
    _warn_if_slow(request, rules, "A selection function or its qtransform", "NodeRule")
    forest = run_search(request, key, request.model.root.prior_logits, rules, extra_data)
    return as_trees(forest, request.model.show)


def by_puct(
    request: Request,
    key: Array,
    qtransform: QTransform,
    noise_fraction: Any,
    noise_alpha: Any,
    pb_c_init: Any,
    pb_c_base: Any,
    temperature: Any,
    chance_edges: bool = False,
) -> PolicyOutput[None]:
    checks.check_key("rng_key", key)
    action_key, noise_key, search_key = jax.random.split(key, 3)
    noisy = _noisy(noise_key, request.model.root.prior_logits, noise_fraction, noise_alpha)
    rules = (puct_rule(qtransform, pb_c_init, pb_c_base),) * 2
    _warn_if_slow(request, rules, "The qtransform", "NodeQTransform")
    forest = run_search(request, search_key, _masked(noisy, request.invalid_actions), rules)

    weights = as_trees(forest, request.model.show, root_only=True).summary().visit_probs
    logits = _finite_log(weights)
    # With the best at 0, a temperature of 0 sends the others to minus infinity and none to NaN.
    logits = _best_at_zero(logits) / jnp.maximum(temperature, jnp.finfo(logits.dtype).tiny)
    return _output(
        request, forest, jax.random.categorical(action_key, logits), weights, chance_edges
    )


def by_gumbel(
    request: Request,
    key: Array,
    qtransform: QTransform,
    most_considered: int,
    scale: Any,
    chance_edges: bool = False,
) -> PolicyOutput[GumbelMuZeroExtraData]:
    checks.check_key("rng_key", key)
    checks.check_count("max_num_considered_actions", most_considered)
    logits = _masked(request.model.root.prior_logits, request.invalid_actions)
    search_key, gumbel_key = jax.random.split(key)
    gumbel = jax.random.gumbel(gumbel_key, logits.shape, logits.dtype) * scale
    root_rule = halving_rule(qtransform, request.num_simulations, most_considered)
    rules = root_rule, improved_policy_rule(qtransform)
    _warn_if_slow(request, rules, "The qtransform", "NodeQTransform")
    extra_data = GumbelMuZeroExtraData(root_gumbel=gumbel)
    forest = run_search(request, search_key, logits, rules, extra_data)

    def conclude(tree: Tree) -> tuple[Array, Array]:
        index = jnp.int32(tree.ROOT_INDEX)
        root = node_at(tree, index)._replace(extra_data=tree.extra_data)
        completed = qtransform(tree, index)
        scores = halving_scores(root, completed, own_visits(root).max())
        return best_action(scores, tree.root_invalid_actions), completed

    trees = as_trees(forest, request.model.show, root_only=isinstance(root_rule, NodeRule))
    action, completed = jax.vmap(conclude)(trees)
    weights = jax.nn.softmax(_masked(logits + completed, request.invalid_actions))
    return _output(request, forest, action, weights, chance_edges)


def _output(
    request: Request, forest: Forest, action: Array, weights: Array, chance_edges: bool
) -> PolicyOutput:
    tree = as_trees(forest, request.model.show, chance_edges=chance_edges)
    subtree = jax.vmap(as_subtree)(forest) if request.max_nodes else None
    return by_sample(
        PolicyOutput(action=action, action_weights=weights, search_tree=tree, subtree=subtree)
    )


def _warn_if_slow(request: Request, rules: tuple[SelectionFn, ...], what: str, remedy: str) -> None:
    is_large = request.num_lanes * request.num_simulations >= _WORTH_A_WARNING
    if is_large and not all(isinstance(rule, NodeRule) for rule in rules):
        warnings.warn(
            f"{what} is not a built-in one or a keyword partial of one, so it may read the whole "
            f"tree. It runs at every level of every simulation, with no kernel, which is several "
            f"times slower. If it reads one node only, write it as an mcts.{remedy}.",
            SlowSelectionWarning,
            stacklevel=4,
        )


def _noisy(key: Array, logits: Array, fraction: Any, alpha: Any) -> Array:
    num_lanes, num_actions = logits.shape
    if isinstance(fraction, (int, float)) and fraction == 0:
        noise = jnp.zeros((), float)  # Spares compiling and running a rejection sampler.
    else:
        noise = jax.random.dirichlet(key, jnp.full(num_actions, alpha), (num_lanes,))
    return _finite_log((1 - fraction) * jax.nn.softmax(logits) + fraction * noise)


def _masked(logits: Array, invalid_actions: Array | None) -> Array:
    """Gives invalid actions the lowest finite logit, so that a softmax of them all is defined."""
    if invalid_actions is None:
        return logits
    return jnp.where(invalid_actions, jnp.finfo(logits.dtype).min, _best_at_zero(logits))


def _best_at_zero(logits: Array) -> Array:
    return logits - logits.max(axis=-1, keepdims=True)


def _finite_log(probabilities: Array) -> Array:
    return jnp.log(jnp.maximum(probabilities, jnp.finfo(probabilities.dtype).tiny))
