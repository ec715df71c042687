"""The three policies: each prepares the root, searches, and turns the visits into an action."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from branchax import _checks
from branchax.mcts.engine import SearchState, run_search
from branchax.mcts.halving import halving_scores
from branchax.mcts.model import DeterministicModel, checked_root
from branchax.mcts.node import Node
from branchax.mcts.qtransforms import (
    qtransform_by_parent_and_siblings,
    qtransform_completed_by_mix_value,
)
from branchax.mcts.records import (
    ChanceRecurrentFn,
    DecisionRecurrentFn,
    GumbelMuZeroExtraData,
    LoopFn,
    RecurrentFn,
    RootFnOutput,
)
from branchax.mcts.selection import (
    best_action,
    gumbel_muzero_interior_action_selection,
    gumbel_muzero_root_action_selection,
    muzero_action_selection,
)
from branchax.mcts.stochastic import StochasticModel
from branchax.mcts.tree import PolicyOutput, QTransform, Tree


def muzero_policy(
    params: Any,
    rng_key: Array,
    root: RootFnOutput,
    recurrent_fn: RecurrentFn,
    num_simulations: int,
    invalid_actions: Array | None = None,
    max_depth: int | None = None,
    loop_fn: LoopFn = jax.lax.fori_loop,
    *,
    qtransform: QTransform = qtransform_by_parent_and_siblings,
    dirichlet_fraction: ArrayLike = 0.25,
    dirichlet_alpha: ArrayLike = 0.3,
    pb_c_init: ArrayLike = 1.25,
    pb_c_base: ArrayLike = 19652,
    temperature: ArrayLike = 1.0,
) -> PolicyOutput[None]:
    """MuZero's search (Schrittwieser et al., 2020). The weights are the root's visit shares.

    Args:
        params: Handed to the model as it is.
        rng_key: Drives the root noise, the model and the draw of the action.
        root: Logits `[B, A]`, a value `[B]` and an embedding `[B, ...]` for each lane.
        recurrent_fn: `(params, key, action, embedding) -> (RecurrentFnOutput, embedding)`.
        num_simulations: How many leaves to evaluate in each lane.
        invalid_actions: `[B, A]`, nonzero where an action is not allowed at the root.
        max_depth: A walk stops after this many edges, and evaluates the last one again.
        loop_fn: Runs the simulations, with the signature of `jax.lax.fori_loop`.
        qtransform: Rescales a node's Q-values.
        dirichlet_fraction: The share of Dirichlet noise in the root's prior.
        dirichlet_alpha: That noise's concentration.
        pb_c_init: PUCT's first constant.
        pb_c_base: PUCT's second constant.
        temperature: The action is drawn in proportion to `visits ** (1 / temperature)`.
    """
    action_key, noise_key, search_key = jax.random.split(rng_key, 3)
    root = _noisy_root(noise_key, root, invalid_actions, dirichlet_fraction, dirichlet_alpha)
    model = DeterministicModel(params, root, recurrent_fn)
    rules = _puct_rules(qtransform, pb_c_init, pb_c_base)
    state = run_search(
        model, search_key, rules, num_simulations, max_depth, invalid_actions, loop_fn
    )
    return _act_by_visits(action_key, state, temperature)


def stochastic_muzero_policy(
    params: Any,
    rng_key: Array,
    root: RootFnOutput,
    decision_recurrent_fn: DecisionRecurrentFn,
    chance_recurrent_fn: ChanceRecurrentFn,
    num_simulations: int,
    invalid_actions: Array | None = None,
    max_depth: int | None = None,
    loop_fn: LoopFn = jax.lax.fori_loop,
    *,
    qtransform: QTransform = qtransform_by_parent_and_siblings,
    dirichlet_fraction: ArrayLike = 0.25,
    dirichlet_alpha: ArrayLike = 0.3,
    pb_c_init: ArrayLike = 1.25,
    pb_c_base: ArrayLike = 19652,
    temperature: ArrayLike = 1.0,
    independent_lanes: bool = False,
    strategy: str = "auto",
) -> PolicyOutput[None]:
    """Stochastic MuZero's search (Antonoglou et al., 2022), with one network evaluated a lane.

    Args:
        decision_recurrent_fn:
            `(params, key, action, state) -> (DecisionRecurrentFnOutput, afterstate)`.
        chance_recurrent_fn:
            `(params, key, outcome, afterstate) -> (ChanceRecurrentFnOutput, state)`.
        independent_lanes: Promises that a lane's result depends on neither its position nor the
            other lanes, where that cannot be proved. Unchecked, and false for per-lane
            randomness and batch statistics.
        strategy: "select" gives both networks the full batch; "compact" gives each its own lanes,
            if they are independent; "auto" compacts those that cost enough.

    The other arguments are as in `muzero_policy`. Actions and outcomes both count as depth.
    """
    action_key, noise_key, search_key = jax.random.split(rng_key, 3)
    root = _noisy_root(noise_key, root, invalid_actions, dirichlet_fraction, dirichlet_alpha)
    networks = decision_recurrent_fn, chance_recurrent_fn
    model = StochasticModel(params, action_key, root, *networks, independent_lanes, strategy)
    rules = _puct_rules(qtransform, pb_c_init, pb_c_base)
    state = run_search(
        model, search_key, rules, num_simulations, max_depth, invalid_actions, loop_fn
    )
    model.warn_if_wasteful()
    return _act_by_visits(action_key, state, temperature)


def gumbel_muzero_policy(
    params: Any,
    rng_key: Array,
    root: RootFnOutput,
    recurrent_fn: RecurrentFn,
    num_simulations: int,
    invalid_actions: Array | None = None,
    max_depth: int | None = None,
    loop_fn: LoopFn = jax.lax.fori_loop,
    *,
    qtransform: QTransform = qtransform_completed_by_mix_value,
    max_num_considered_actions: int = 16,
    gumbel_scale: ArrayLike = 1.0,
) -> PolicyOutput[GumbelMuZeroExtraData]:
    """Gumbel MuZero's search (Danihelka et al., 2022). The weights are the improved policy.

    Args:
        max_num_considered_actions: How many of the root's actions Sequential Halving starts with.
        gumbel_scale: Scales the Gumbel noise; 0 makes the search deterministic.

    The other arguments are as in `muzero_policy`.
    """
    _checks.check_count("max_num_considered_actions", max_num_considered_actions)
    root = checked_root(root, invalid_actions)
    logits = _masked(root.prior_logits, invalid_actions)
    search_key, gumbel_key = jax.random.split(rng_key)
    gumbel = jax.random.gumbel(gumbel_key, logits.shape, logits.dtype) * gumbel_scale
    rules = (
        functools.partial(
            gumbel_muzero_root_action_selection,
            num_simulations=num_simulations,
            max_num_considered_actions=max_num_considered_actions,
            qtransform=qtransform,
        ),
        functools.partial(gumbel_muzero_interior_action_selection, qtransform=qtransform),
    )
    model = DeterministicModel(params, root.replace(prior_logits=logits), recurrent_fn)
    extra_data = GumbelMuZeroExtraData(root_gumbel=gumbel)
    state = run_search(
        model, search_key, rules, num_simulations, max_depth, invalid_actions, loop_fn, extra_data
    )

    def conclude(tree: Tree) -> tuple[Array, Array]:
        index = jnp.int32(tree.ROOT_INDEX)
        node, completed = Node.at(tree, index), qtransform(tree, index)
        scores = halving_scores(
            node, completed, tree.extra_data.root_gumbel, node.child_visits.max()
        )
        return best_action(scores, tree.root_invalid_actions), completed

    action, completed = jax.vmap(conclude)(state.tree_for_root_queries)
    weights = jax.nn.softmax(_masked(logits + completed, invalid_actions))
    return PolicyOutput(action=action, action_weights=weights, search_tree=state.tree)


def _puct_rules(qtransform: QTransform, pb_c_init: Any, pb_c_base: Any) -> tuple[Any, Any]:
    interior = functools.partial(
        muzero_action_selection, pb_c_init=pb_c_init, pb_c_base=pb_c_base, qtransform=qtransform
    )
    return functools.partial(interior, depth=0), interior


def _noisy_root(key: Array, root: Any, invalid_actions: Any, fraction: Any, alpha: Any) -> Any:
    root = checked_root(root, invalid_actions)
    num_lanes, num_actions = root.prior_logits.shape
    if isinstance(fraction, (int, float)) and fraction == 0:
        noise = jnp.zeros((), float)  # Spares compiling and running a rejection sampler.
    else:
        noise = jax.random.dirichlet(key, jnp.full(num_actions, alpha), (num_lanes,))
    priors = (1 - fraction) * jax.nn.softmax(root.prior_logits) + fraction * noise
    return root.replace(prior_logits=_masked(_finite_log(priors), invalid_actions))


def _act_by_visits(key: Array, state: SearchState, temperature: Any) -> PolicyOutput[None]:
    weights = state.tree_for_root_queries.summary().visit_probs
    logits = _finite_log(weights)
    # With the best at 0, a temperature of 0 sends the others to minus infinity and none to NaN.
    logits = _best_at_zero(logits) / jnp.maximum(temperature, jnp.finfo(logits.dtype).tiny)
    action = jax.random.categorical(key, logits)
    return PolicyOutput(action=action, action_weights=weights, search_tree=state.tree)


def _masked(logits: Array, invalid_actions: Array | None) -> Array:
    """Gives invalid actions the lowest finite logit, so that a softmax of them all is defined."""
    if invalid_actions is None:
        return logits
    return jnp.where(invalid_actions, jnp.finfo(logits.dtype).min, _best_at_zero(logits))


def _best_at_zero(logits: Array) -> Array:
    return logits - logits.max(axis=-1, keepdims=True)


def _finite_log(probabilities: Array) -> Array:
    return jnp.log(jnp.maximum(probabilities, jnp.finfo(probabilities.dtype).tiny))
