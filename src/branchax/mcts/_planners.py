"""PUCT and Gumbel: each prepares the root, searches, and turns the visits into an action."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from branchax._base import checks
from branchax.mcts._engine.layout import as_tree
from branchax.mcts._engine.loop import SearchState, run_search
from branchax.mcts._engine.request import Request
from branchax.mcts._engine.reuse import as_subtree
from branchax.mcts._models.sampled import by_sample
from branchax.mcts._rules.halving import halving_scores, own_visits
from branchax.mcts._rules.node import Node
from branchax.mcts._rules.selection import (
    best_action,
    gumbel_muzero_interior_action_selection,
    gumbel_muzero_root_action_selection,
    muzero_action_selection,
)
from branchax.mcts.records import GumbelMuZeroExtraData
from branchax.mcts.tree import PolicyOutput, QTransform, Tree


def by_puct(
    request: Request,
    key: Array,
    qtransform: QTransform,
    noise_fraction: Any,
    noise_alpha: Any,
    pb_c_init: Any,
    pb_c_base: Any,
    temperature: Any,
) -> PolicyOutput[None]:
    checks.check_key("rng_key", key)
    action_key, noise_key, search_key = jax.random.split(key, 3)
    noisy = _noisy(noise_key, request.model.root.prior_logits, noise_fraction, noise_alpha)
    _set_root_logits(request, noisy)
    interior = functools.partial(
        muzero_action_selection, pb_c_init=pb_c_init, pb_c_base=pb_c_base, qtransform=qtransform
    )
    rules = functools.partial(interior, depth=0), interior
    state = run_search(request, request.plant(), search_key, rules)

    weights = state.tree_for_root_queries.summary().visit_probs
    logits = _finite_log(weights)
    # With the best at 0, a temperature of 0 sends the others to minus infinity and none to NaN.
    logits = _best_at_zero(logits) / jnp.maximum(temperature, jnp.finfo(logits.dtype).tiny)
    return _output(request, state, jax.random.categorical(action_key, logits), weights)


def by_gumbel(
    request: Request, key: Array, qtransform: QTransform, most_considered: int, scale: Any
) -> PolicyOutput[GumbelMuZeroExtraData]:
    checks.check_key("rng_key", key)
    checks.check_count("max_num_considered_actions", most_considered)
    logits = _set_root_logits(request, request.model.root.prior_logits)
    search_key, gumbel_key = jax.random.split(key)
    gumbel = jax.random.gumbel(gumbel_key, logits.shape, logits.dtype) * scale
    forest = request.plant(GumbelMuZeroExtraData(root_gumbel=gumbel))
    if request.max_nodes:
        kept_visits = forest.edges_below(forest.num_lanes).visits
        forest = forest.replace(extra_data=forest.extra_data.replace(kept_visits=kept_visits))
    rules = (
        functools.partial(
            gumbel_muzero_root_action_selection,
            num_simulations=request.num_simulations,
            max_num_considered_actions=most_considered,
            qtransform=qtransform,
        ),
        functools.partial(gumbel_muzero_interior_action_selection, qtransform=qtransform),
    )
    state = run_search(request, forest, search_key, rules)

    def conclude(tree: Tree) -> tuple[Array, Array]:
        index = jnp.int32(tree.ROOT_INDEX)
        node, completed = Node.at(tree, index), qtransform(tree, index)
        most = own_visits(node, tree.extra_data).max()
        scores = halving_scores(node, completed, tree.extra_data, most)
        return best_action(scores, tree.root_invalid_actions), completed

    action, completed = jax.vmap(conclude)(state.tree_for_root_queries)
    weights = jax.nn.softmax(_masked(logits + completed, request.invalid_actions))
    return _output(request, state, action, weights)


def _output(request: Request, state: SearchState, action: Array, weights: Array) -> PolicyOutput:
    tree = as_tree(state.forest, state.show_embedding, chance_edges=request.chance_edges)
    subtree = as_subtree(state.forest) if request.max_nodes else None
    return by_sample(
        PolicyOutput(action=action, action_weights=weights, search_tree=tree, subtree=subtree)
    )


def _set_root_logits(request: Request, logits: Array) -> Array:
    logits = _masked(logits, request.invalid_actions)
    request.model.root = request.model.root.replace(prior_logits=logits)
    return logits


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
