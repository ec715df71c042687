"""Proofs: exact values, carried up from the ends of a game (MCTS-Solver, Winands et al., 2008).

An end is proven. So is an afterstate whose possible outcomes are all proven, and a state whose
valid actions are all proven, or one of which is proven to win. A walk enters no proven node.

To call a return a win is to know that none is higher. If the user has not said what that return
is, it is guessed to be 1, and the guess is given up in a lane at the first reward that does not fit
a game which is only won, drawn or lost. Each proof records the bound that it rests on, so those
that rested on the guess then lapse without being touched. `Forest.is_settled` says when the search
looks for such a reward below them.

The functions take one lane's tree or a flattened forest, as `lane.expand` does.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from branchax._lanes.rows import put_rows, take_rows
from branchax.mcts._engine.forest import Expansion, Forest, Lane, Proofs
from branchax.mcts.subtree import Subtree

T = TypeVar("T")

_GUESS = 1.0
# Models written for mctx mask an action with a huge negative logit. This one fits a float16.
MASKED_LOGIT = -1e4


def with_marks(expansion: Expansion) -> Expansion:
    """Adds the masks and ends that a model gives in mctx's way: by a logit, or a discount of 0."""
    invalid = expansion.logits[0] <= MASKED_LOGIT
    if expansion.invalid is not None:
        invalid |= expansion.invalid
    is_terminal = expansion.discount == 0
    is_end = is_terminal | invalid.all(axis=-1)
    if expansion.is_end is not None:
        is_end |= expansion.is_end
    value = jnp.where(_like(is_terminal, expansion.value), 0, expansion.value)
    return expansion._replace(value=value, invalid=invalid, is_end=is_end)


def with_max_return(lanes: Lane, max_return: Array | float | None, dtype: DTypeLike) -> Lane:
    """Tells all lanes what a win is worth, or has them guess it."""
    return lanes._replace(
        max_return=jnp.full(len(lanes.number), _GUESS if max_return is None else max_return, dtype),
        is_guess=jnp.full(len(lanes.number), max_return is None),
    )


def with_tables(tree: Forest) -> Forest:
    """Adds to one lane's tree the tables in which nothing is proven yet."""
    bound = jnp.full_like(tree.discount, -jnp.inf)
    return tree._replace(proofs=Proofs(bound, jnp.zeros_like(tree.visits)))


def with_leaf(tree: Forest, row: Array, expansion: Expansion) -> Forest:
    """Proves a leaf if it is an end, and checks a guessed `max_return` against its reward."""
    assert tree.proofs is not None and expansion.is_end is not None
    end = jnp.where(expansion.is_end, row, len(tree.visits))
    proofs = Proofs(
        bound=put_rows(tree.proofs.bound, end, jnp.full_like(end, jnp.inf, tree.discount.dtype)),
        length=put_rows(tree.proofs.length, end, jnp.zeros_like(end)),
    )
    is_refuted = (row < len(tree.visits)) & _refutes_guess(expansion.reward, expansion.is_end)
    return _without_guess(tree._replace(proofs=proofs), is_refuted)


def with_kept_rewards(tree: Forest, subtree: Subtree) -> Forest:
    """Checks one lane's guessed `max_return` against all the rewards of its last search."""
    is_refuted = (_refutes_guess(subtree.reward, subtree.is_end) & (subtree.visits > 0)).any()
    return _without_guess(tree, is_refuted & (subtree.root >= 0))


def _refutes_guess(reward: Array, is_end: Array) -> Array:
    largest = abs(reward).reshape(*is_end.shape, -1).max(axis=-1)
    return largest > jnp.where(is_end, _GUESS, 0)


def _without_guess(tree: Forest, is_refuted: Array) -> Forest:
    assert tree.lane.max_return is not None and tree.lane.is_guess is not None
    max_return = jnp.where(is_refuted & tree.lane.is_guess, jnp.inf, tree.lane.max_return)
    return tree._replace(lane=tree.lane._replace(max_return=max_return))


def to_keep(tree: Forest) -> Proofs:
    """Returns the proofs that one lane's next search may rely on: at least, those of the ends."""
    if tree.proofs is None:
        is_end = jnp.zeros_like(tree.visits, bool) if tree.is_end is None else tree.is_end
        bound = jnp.where(is_end, jnp.inf, -jnp.inf).astype(tree.discount.dtype)
        return Proofs(bound, jnp.zeros_like(tree.visits))
    is_proven = tree.is_proven(jnp.arange(tree.num_nodes, dtype=jnp.int32))
    return tree.proofs._replace(bound=jnp.where(is_proven, tree.proofs.bound, -jnp.inf))


class ProvenEdges(NamedTuple):
    """What is known of the edges out of a node."""

    rows: Int[Array, "width"]  # Of the children. A missing one's is the root's.
    is_possible: Bool[Array, "width"]
    is_proven: Bool[Array, "width"]
    returns: Float[Array, "width *players"]
    qvalues: Float[Array, "width"]  # For the player who moves.
    proofs: Proofs  # The children's.


class _Verdict(NamedTuple):
    """A node's new proof, and the return that a simulation carries through it."""

    proof: Proofs
    returns: Float[Array, " *players"]


def settle(
    tree: Forest, row: Array, target: Array, level: Array, child: Array, returns: Array
) -> tuple[Forest, Array]:
    """Renews the proof of a node that a backup has reached from `child`, with `returns`.

    At the leaf, `child` is the node itself. Returns the tree, and the return to count at the node:
    its exact value if it is proven.
    """
    assert tree.proofs is not None and tree.is_end is not None
    verdict = _at_state(tree, row, child, returns)
    if tree.num_kinds > 1:
        is_state = tree.kind_at(row, level) == 0
        verdict = _where(is_state, verdict, _at_afterstate(tree, row, child, returns))
    # A leaf that was proven from below keeps that value, and not the model's estimate.
    is_leaf = child == row
    is_kept = tree.is_proven(row) & ~take_rows(tree.is_end, row)
    at_leaf = _where(is_kept, take_rows(tree.value, row), returns)
    target = jnp.where(is_leaf, len(tree.visits), target)
    proofs = jax.tree.map(lambda old, new: put_rows(old, target, new), tree.proofs, verdict.proof)
    return tree._replace(proofs=proofs), _where(is_leaf, at_leaf, verdict.returns)


def _at_state(tree: Forest, row: Array, child: Array, returns: Array) -> _Verdict:
    assert tree.lane.max_return is not None
    edges = edges_of(tree, 0, row)
    is_best, any_proven = best_proven(edges), edges.is_proven.any(axis=-1)
    is_first = is_best & (jnp.cumsum(is_best, axis=-1) == 1)

    def of_best(values: Array) -> Array:
        return jnp.where(_like(is_first, values), values, 0).sum(row.ndim, dtype=values.dtype)

    sure = of_best(edges.qvalues)
    by_all = jnp.where(edges.is_possible, edges.proofs.bound, jnp.inf).min(axis=-1)
    by_win = jnp.minimum(of_best(edges.proofs.bound), sure)
    bound = jnp.where(any_proven, jnp.maximum(by_all, by_win), -jnp.inf)
    # A simulation tried an open action only because the proven ones need no more visits. Where it
    # looks worse than they are, the node is worth what the player can have for sure.
    tried = jnp.where(edges.rows == child[..., None], edges.qvalues, 0).sum(axis=-1)
    is_proven = bound >= tree.of_lanes(tree.lane.max_return, row)
    takes_sure = is_proven | (any_proven & (sure > tried))
    proof = Proofs(bound, of_best(edges.proofs.length) + 1)
    return _Verdict(proof, _where(takes_sure, of_best(edges.returns), returns))


def _at_afterstate(tree: Forest, row: Array, child: Array, returns: Array) -> _Verdict:
    """The simulation's return stands for the open outcomes, and the proven ones add their share."""
    edges = edges_of(tree, 1, row)
    is_other = edges.is_proven & (edges.rows != child[..., None])
    shares = _like(take_rows(tree.children[1].priors, row), edges.returns).astype(returns.dtype)
    gains = shares * (edges.returns - jnp.expand_dims(returns, row.ndim))
    proof = Proofs(
        bound=jnp.where(edges.is_possible, edges.proofs.bound, jnp.inf).min(axis=-1),
        length=jnp.where(edges.is_proven, edges.proofs.length, 0).max(axis=-1) + 1,
    )
    return _Verdict(proof, returns + jnp.where(_like(is_other, gains), gains, 0).sum(row.ndim))


def edges_of(tree: Forest, kind: int, row: Array) -> ProvenEdges:
    """Reads the edges out of a node of some kind."""
    assert tree.proofs is not None and tree.invalid is not None
    nodes, _, priors = (take_rows(table, row) for table in tree.children[kind])
    rows = tree.root_row(row)[..., None] + jnp.maximum(nodes, 0)
    is_possible = priors > 0 if kind else ~take_rows(tree.invalid, row)
    discounts = tree.for_all_players(take_rows(tree.discount, rows))
    returns = take_rows(tree.reward, rows) + discounts * take_rows(tree.value, rows)
    bound, length = (take_rows(table, rows) for table in tree.proofs)
    return ProvenEdges(
        rows=rows,
        is_possible=is_possible,
        is_proven=is_possible & (nodes >= 0) & tree.is_proven(rows),
        returns=returns,
        qvalues=tree.for_player(returns, row[..., None]),
        proofs=Proofs(jnp.where(nodes < 0, -jnp.inf, bound), length),
    )


def best_proven(edges: ProvenEdges) -> Array:
    """Marks the best proven actions. Among equals, a gain is taken soonest and a loss last."""

    def best_of(marks: Array, scores: Array) -> Array:
        return marks & (scores == jnp.where(marks, scores, -jnp.inf).max(axis=-1, keepdims=True))

    haste = -jnp.sign(edges.qvalues).astype(jnp.float32) * edges.proofs.length
    return best_of(best_of(edges.is_proven, edges.qvalues), haste)


def _like(array: Array, values: Array) -> Array:
    """Adds to an array the trailing axes that it needs to broadcast against `values`."""
    return lax.expand_dims(array, tuple(range(array.ndim, values.ndim)))


def _where(mask: Array, on_true: T, on_false: T) -> T:
    return jax.tree.map(lambda x, y: jnp.where(_like(mask, x), x, y), on_true, on_false)
