"""The four policies: PUCT or Gumbel, on a deterministic model or a stochastic one. And `search`."""

from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from branchax.mcts._engine.request import Request
from branchax.mcts._models.deterministic import DeterministicModel, checked_root
from branchax.mcts._models.sampled import by_slot
from branchax.mcts._models.stochastic import StochasticModel
from branchax.mcts._planners import by_gumbel, by_puct, by_selection_fns
from branchax.mcts._rules.qtransforms import (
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
from branchax.mcts.subtree import Subtree
from branchax.mcts.tree import (
    InteriorActionSelectionFn,
    PolicyOutput,
    QTransform,
    RootActionSelectionFn,
    Tree,
)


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
    max_nodes: int | None = None,
    subtree: Subtree | None = None,
    parallel_leaves: int = 1,
    prove: bool = False,
    max_return: float | Array | None = None,
) -> PolicyOutput[None]:
    """MuZero's search (Schrittwieser et al., 2020). The weights are the root's visit shares.

    Args:
        params: Handed to the model as it is.
        rng_key: Drives the root noise, the model and the draw of the action.
        root: Logits `[B, A]`, a value `[B]` and an embedding `[B, ...]` for each lane. Here and
            in the model, `SampledActions` can take the place of the logits.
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
        max_nodes: Asks for `output.subtree`, and sets the size of each tree. By default, it is
            that of `subtree`.
        subtree: The last search's `output.subtree.after(action)`. This search starts from its
            `max_nodes - num_simulations` most visited nodes.
        parallel_leaves: How many leaves each lane gathers for one call of the model.
        prove: Carries exact values up from the ends of the game, and searches only what is still
            open. A proven win is always played, and a proven loss avoided.
        max_return: With `prove`, a return that none can exceed, which so counts as a win. By
            default it is 1, in each lane until a reward is larger or comes before the end.
    """
    root, invalid, subtree, (step,) = by_slot(root, invalid_actions, subtree, prove, recurrent_fn)
    model = DeterministicModel.of(params, root, step)
    request = Request.checked(
        model,
        invalid,
        num_simulations,
        max_depth,
        loop_fn,
        max_nodes,
        subtree,
        parallel_leaves=parallel_leaves,
        prove=prove,
        max_return=max_return,
    )
    return by_puct(
        request,
        rng_key,
        qtransform,
        dirichlet_fraction,
        dirichlet_alpha,
        pb_c_init,
        pb_c_base,
        temperature,
    )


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
    stratify_outcomes: bool = False,
    independent_lanes: bool = False,
    strategy: str = "auto",
    chance_edges: bool = False,
    max_nodes: int | None = None,
    subtree: Subtree | None = None,
    parallel_leaves: int = 1,
    prove: bool = False,
    max_return: float | Array | None = None,
) -> PolicyOutput[None]:
    """Stochastic MuZero's search (Antonoglou et al., 2022), with one network evaluated a lane.

    Args:
        decision_recurrent_fn:
            `(params, key, action, state) -> (DecisionRecurrentFnOutput, afterstate)`.
        chance_recurrent_fn:
            `(params, key, outcome, afterstate) -> (ChanceRecurrentFnOutput, state)`.
        stratify_outcomes: Draws outcomes by stratified sampling from the key, which is unbiased.
            Otherwise they are taken as in mctx: the likeliest first, and equals in their order.
        independent_lanes: Promises that a lane's result depends on neither its position nor the
            other lanes, where that cannot be proved. Unchecked, and false for per-lane
            randomness and batch statistics.
        strategy: "select" gives both networks the full batch; "compact" gives each its own lanes,
            if they are independent; "auto" compacts those that cost enough.
        chance_edges: Asks for `search_tree.chance_edges`, the part of the tree that mctx drops.

    The other arguments are as in `muzero_policy`. Actions and outcomes both count as depth.
    """
    networks = decision_recurrent_fn, chance_recurrent_fn
    root, invalid, subtree, (decide, draw) = by_slot(
        root, invalid_actions, subtree, prove, *networks
    )
    model = StochasticModel(params, rng_key, root, decide, draw, independent_lanes, strategy)
    request = Request.checked(
        model,
        invalid,
        num_simulations,
        max_depth,
        loop_fn,
        max_nodes,
        subtree,
        stratify_outcomes=stratify_outcomes,
        parallel_leaves=parallel_leaves,
        prove=prove,
        max_return=max_return,
    )
    return by_puct(
        request,
        rng_key,
        qtransform,
        dirichlet_fraction,
        dirichlet_alpha,
        pb_c_init,
        pb_c_base,
        temperature,
        chance_edges,
    )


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
    max_nodes: int | None = None,
    subtree: Subtree | None = None,
    parallel_leaves: int = 1,
    prove: bool = False,
    max_return: float | Array | None = None,
) -> PolicyOutput[GumbelMuZeroExtraData]:
    """Gumbel MuZero's search (Danihelka et al., 2022). The weights are the improved policy.

    Args:
        max_num_considered_actions: How many of the root's actions Sequential Halving starts with.
        gumbel_scale: Scales the Gumbel noise; 0 makes the search deterministic.

    The other arguments are as in `muzero_policy`.
    """
    root, invalid, subtree, (step,) = by_slot(root, invalid_actions, subtree, prove, recurrent_fn)
    model = DeterministicModel.of(params, root, step)
    request = Request.checked(
        model,
        invalid,
        num_simulations,
        max_depth,
        loop_fn,
        max_nodes,
        subtree,
        parallel_leaves=parallel_leaves,
        prove=prove,
        max_return=max_return,
    )
    return by_gumbel(request, rng_key, qtransform, max_num_considered_actions, gumbel_scale)


def stochastic_gumbel_muzero_policy(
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
    qtransform: QTransform = qtransform_completed_by_mix_value,
    max_num_considered_actions: int = 16,
    gumbel_scale: ArrayLike = 1.0,
    stratify_outcomes: bool = True,
    independent_lanes: bool = False,
    strategy: str = "auto",
    chance_edges: bool = False,
    max_nodes: int | None = None,
    subtree: Subtree | None = None,
    parallel_leaves: int = 1,
    prove: bool = False,
    max_return: float | Array | None = None,
) -> PolicyOutput[GumbelMuZeroExtraData]:
    """Gumbel MuZero's search with chance nodes. The weights are the improved policy.

    The arguments are those of `stochastic_muzero_policy` and `gumbel_muzero_policy`. Here
    `stratify_outcomes` is on by default, so the tree depends on the key even without Gumbel noise.
    """
    networks = decision_recurrent_fn, chance_recurrent_fn
    root, invalid, subtree, (decide, draw) = by_slot(
        root, invalid_actions, subtree, prove, *networks
    )
    model = StochasticModel(params, rng_key, root, decide, draw, independent_lanes, strategy)
    request = Request.checked(
        model,
        invalid,
        num_simulations,
        max_depth,
        loop_fn,
        max_nodes,
        subtree,
        stratify_outcomes=stratify_outcomes,
        parallel_leaves=parallel_leaves,
        prove=prove,
        max_return=max_return,
    )
    return by_gumbel(
        request, rng_key, qtransform, max_num_considered_actions, gumbel_scale, chance_edges
    )


def search(
    params: Any,
    rng_key: Array,
    *,
    root: RootFnOutput,
    recurrent_fn: RecurrentFn,
    root_action_selection_fn: RootActionSelectionFn,
    interior_action_selection_fn: InteriorActionSelectionFn,
    num_simulations: int,
    max_depth: int | None = None,
    invalid_actions: Array | None = None,
    extra_data: Any = None,
    loop_fn: LoopFn = jax.lax.fori_loop,
) -> Tree:
    """Searches with the given selection functions, and returns the trees.

    A `NodeRule` takes the fast path. So do the built-in selection functions and qtransforms, mctx's
    own too, and keyword partials of them. Any other callable runs at every level of every
    simulation.

    Args:
        root_action_selection_fn: `(key, tree, node) -> action`, on one lane's tree.
        interior_action_selection_fn: `(key, tree, node, depth) -> action`, likewise.
        extra_data: A pytree of `[B, ...]` that those functions find in `tree.extra_data`.

    The other arguments are as in `muzero_policy`.
    """
    model = DeterministicModel.of(params, checked_root(root, invalid_actions), recurrent_fn)
    request = Request.checked(model, invalid_actions, num_simulations, max_depth, loop_fn)
    rules = root_action_selection_fn, interior_action_selection_fn
    return by_selection_fns(request, rng_key, *rules, extra_data)
