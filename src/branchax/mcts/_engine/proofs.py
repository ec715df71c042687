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

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from branchax._lanes.rows import put_rows, take_rows
from branchax.mcts._engine.forest import Forest, Lane, Proofs
from branchax.mcts._engine.leaves import Expansion
from branchax.mcts._rules.chance import was_due
from branchax.mcts.subtree import Subtree

T = TypeVar("T")
Nodes = TypeVar("Nodes", Expansion, Subtree)

_GUESS = 1.0
# Models written for mctx mask an action with a huge negative logit. This one fits a float16.
MASKED_LOGIT = -1e4


def with_marks(nodes: Nodes) -> Nodes:
    """Adds the masks and ends that a model gives in mctx's way: by a logit, or a discount of 0."""
    invalid = nodes.logits[0] <= MASKED_LOGIT
    if nodes.invalid is not None:
        invalid |= nodes.invalid
    is_terminal = nodes.discount == 0
    is_end = is_terminal | invalid.all(axis=-1)
    if nodes.is_end is not None:
        is_end |= nodes.is_end
    value = _where(is_terminal, jnp.zeros_like(nodes.value), nodes.value)
    marks: dict[str, Any] = {"value": value, "invalid": invalid, "is_end": is_end}
    return nodes.replace(**marks) if isinstance(nodes, Subtree) else nodes._replace(**marks)


def with_proven_ends(subtree: Subtree) -> Subtree:
    """Marks and proves the ends of one lane's subtree, which a search without proofs has not."""
    subtree = with_marks(subtree)
    return subtree.replace(proof_bound=jnp.where(subtree.is_end, jnp.inf, subtree.proof_bound))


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
    is_refuted = (row < len(tree.visits)) & _refutes_guess(expansion)
    return _without_guess(tree._replace(proofs=proofs), is_refuted)


def with_guess_checked(tree: Forest, subtree: Subtree) -> Forest:
    """Checks one lane's guessed `max_return` against all that its earlier searches have met."""
    is_refuted = (_refutes_guess(subtree) & (subtree.visits > 0)).any()
    return _without_guess(tree, (is_refuted | (subtree.max_return > _GUESS)) & (subtree.root >= 0))


def _refutes_guess(nodes: Expansion | Subtree) -> Array:
    """Marks the rewards before the end, and the ends that pay more than the guess."""
    assert nodes.is_end is not None
    # A state without a valid action is an end that keeps its value.
    last = nodes.reward + _like(nodes.discount, nodes.value) * nodes.value
    paid = abs(_where(nodes.is_end, last, nodes.reward)).reshape(*nodes.is_end.shape, -1)
    return paid.max(axis=-1) > jnp.where(nodes.is_end, _GUESS, 0)


def _without_guess(tree: Forest, is_refuted: Array) -> Forest:
    assert tree.lane.max_return is not None and tree.lane.is_guess is not None
    max_return = jnp.where(is_refuted & tree.lane.is_guess, jnp.inf, tree.lane.max_return)
    return tree._replace(lane=tree.lane._replace(max_return=max_return))


def to_keep(tree: Forest) -> dict[str, Array]:
    """Returns the fields of one lane's `Subtree` that hold its proofs."""
    bound, length = jnp.full_like(tree.discount, -jnp.inf), jnp.zeros_like(tree.visits)
    max_return = jnp.zeros_like(tree.discount[0])
    if tree.proofs is not None and tree.lane.max_return is not None:
        max_return, length = tree.lane.max_return, tree.proofs.length
        bound = jnp.where(tree.proofs.bound >= max_return, tree.proofs.bound, bound)
    return {"proof_bound": bound, "proof_length": length, "max_return": max_return}


class ProvenEdges(NamedTuple):
    """What is known of the edges out of a node."""

    rows: Int[Array, "width"]  # Of the children. A missing one's is the root's.
    visits: Int[Array, "width"]
    is_possible: Bool[Array, "width"]  # A valid action, or an outcome that has a chance.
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
    assert tree.lane.max_return is not None
    is_leaf = child == row
    # A proof stands where its node is evaluated again, and where reuse has dropped nodes below it.
    is_lost = verdict.proof.bound < tree.of_lanes(tree.lane.max_return, row)
    stands = tree.is_proven(row) & ~take_rows(tree.is_end, row) & (is_leaf | is_lost)
    returns = _where(stands, take_rows(tree.value, row), _where(is_leaf, returns, verdict.returns))
    target = jnp.where(is_leaf | stands, len(tree.visits), target)
    proofs = jax.tree.map(lambda old, new: put_rows(old, target, new), tree.proofs, verdict.proof)
    return tree._replace(proofs=proofs), returns


def _at_state(tree: Forest, row: Array, child: Array, returns: Array) -> _Verdict:
    """A state is worth its best proven action, if that wins or no other is open."""
    assert tree.lane.max_return is not None
    edges = edges_of(tree, 0, row)
    is_best, any_proven = best_proven(edges), edges.is_proven.any(axis=-1)
    is_first = is_best & (jnp.cumsum(is_best, axis=-1) == 1)

    def of_best(values: Array) -> Array:
        return _sum_where(is_first, values)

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
    """The known outcomes count by their probabilities, and the simulation stands for the rest."""
    edges, priors = edges_of(tree, 1, row), take_rows(tree.children[1].priors, row)
    are_all_proven = (edges.is_proven == edges.is_possible).all(axis=-1, keepdims=True)
    earlier_draws = edges.visits.sum(axis=-1) - 1
    is_known = edges.is_proven & (are_all_proven | was_due(priors, earlier_draws))

    # A simulation through a known outcome says nothing of the rest, so their mean stands in.
    is_sample = ~is_known & (edges.visits > 0)
    visits = _like(edges.visits, edges.returns).astype(returns.dtype)
    total = jnp.maximum(_sum_where(is_sample, visits), 1)
    mean = _sum_where(is_sample, visits * edges.returns) / total
    is_child_known = (is_known & (edges.rows == child[..., None])).any(axis=-1)
    rest = _where(is_child_known & is_sample.any(axis=-1), mean, returns)

    shares = _like(priors, edges.returns).astype(returns.dtype)
    gains = shares * (edges.returns - jnp.expand_dims(rest, row.ndim))
    proof = Proofs(
        bound=jnp.where(edges.is_possible, edges.proofs.bound, jnp.inf).min(axis=-1),
        length=jnp.where(edges.is_proven, edges.proofs.length, 0).max(axis=-1) + 1,
    )
    return _Verdict(proof, rest + _sum_where(is_known, gains))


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
        visits=jnp.where(nodes < 0, 0, take_rows(tree.visits, rows)),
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


def _sum_where(marks: Array, values: Array) -> Array:
    """Sums the values of the marked edges."""
    return jnp.where(_like(marks, values), values, 0).sum(marks.ndim - 1, dtype=values.dtype)


def _where(mask: Array, on_true: T, on_false: T) -> T:
    return jax.tree.map(lambda x, y: jnp.where(_like(mask, x), x, y), on_true, on_false)
