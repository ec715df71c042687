"""A search of one tree in plain Python, and a random game in tables for both searches to play."""

import math
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

from branchax import mcts

STATES = 200


class Game:
    """States and afterstates are numbers. Terminal states have junk for a value."""

    def __init__(self, actions=3, outcomes=None, marks=True):
        rng, self.is_stochastic, self.marks = np.random.default_rng(0), bool(outcomes), marks
        widths = (actions, outcomes) if outcomes else (actions,)
        self.next = [rng.integers(STATES, size=(STATES, width)) for width in widths]
        self.reward = [rng.normal(size=(STATES, width)) / 4 for width in widths]
        self.logits = [1.5 * rng.normal(size=(STATES, width)) for width in widths]
        self.terminal = [marks & (rng.random(STATES) < 0.15) for _ in widths]
        self.value = [np.where(ends, np.nan, rng.normal(size=STATES)) for ends in self.terminal]
        self.invalid = marks & (rng.random((STATES, actions)) < 0.3)

    def root(self, states):
        logits, values = jnp.asarray(self.logits[0]), jnp.nan_to_num(jnp.asarray(self.value[0]))
        return mcts.RootFnOutput(
            prior_logits=logits[states], value=values[states], embedding=states
        )

    def _step(self, kind, ids, parents):
        states, to = jnp.asarray(self.next[kind])[parents, ids], (kind + 1) % len(self.next)
        tables = {"logits": self.logits[to], "value": self.value[to]}
        if self.marks:
            tables |= {"terminal": self.terminal[to]} | (
                {} if to else {"invalid_actions": self.invalid}
            )
        fields = {name: jnp.asarray(table)[states] for name, table in tables.items()}
        fields["reward"] = jnp.asarray(self.reward[kind])[parents, ids]
        return fields | ({} if to else {"discount": jnp.full(len(ids), 0.9)}), states

    def recurrent_fn(self, params, key, action, states):
        fields, states = self._step(0, action, states)
        return mcts.RecurrentFnOutput(prior_logits=fields.pop("logits"), **fields), states

    def decision_fn(self, params, key, action, states):
        fields, states = self._step(0, action, states)
        fields |= {"chance_logits": fields.pop("logits"), "afterstate_value": fields.pop("value")}
        return mcts.DecisionRecurrentFnOutput(**fields), states

    def chance_fn(self, params, key, outcome, states):
        fields, states = self._step(1, outcome, states)
        return mcts.ChanceRecurrentFnOutput(action_logits=fields.pop("logits"), **fields), states

    def search(self, rule, key, states, num_simulations, **options):
        model = (self.decision_fn, self.chance_fn) if self.is_stochastic else (self.recurrent_fn,)
        policy = {
            ("puct", False): mcts.muzero_policy,
            ("puct", True): mcts.stochastic_muzero_policy,
            ("gumbel", False): mcts.gumbel_muzero_policy,
            ("gumbel", True): mcts.stochastic_gumbel_muzero_policy,
        }[rule, self.is_stochastic]
        options |= {"dirichlet_fraction": 0, "temperature": 0} if rule == "puct" else {}
        return policy(None, key, self.root(states), *model, num_simulations, **options)


@dataclass
class Node:
    state: int
    kind: int
    raw: float
    logits: np.ndarray
    invalid: np.ndarray
    reward: float = 0
    discount: float = 1
    is_end: bool = False
    visits: int = 0
    value: float = 0
    slot: int = 0
    offsets: np.ndarray | None = None  # Of a chance node's draws, if they are stratified.
    savings: dict = field(default_factory=dict)
    children: dict = field(default_factory=dict)

    def edges(self):
        """Returns each edge's prior, visits and Q-value."""
        visits, q = np.zeros((2, len(self.logits)))
        for i, child in self.children.items():
            visits[i], q[i] = child.visits, child.reward + child.discount * child.value
        return softmax(np.where(self.invalid, -np.inf, self.logits)), visits, q

    def by_path(self, path=()):
        below = (child.by_path((*path, i)) for i, child in self.children.items())
        return {path: self} | {path: node for nodes in below for path, node in nodes.items()}


def puct_scores(node):
    priors, visits, q = node.edges()
    known = [node.value, *q[visits > 0]]
    scaled = np.where(visits > 0, q - min(known), 0) / max(np.ptp(known), 1e-8)
    weight = 1.25 + math.log((node.visits + 19653) / 19652)
    return scaled + math.sqrt(node.visits) * weight * priors / (visits + 1)


def improved_logits(node):
    priors, visits, q = node.edges()
    seen = visits > 0
    mean = (priors * q)[seen].sum() / priors[seen].sum() if seen.any() else 0
    values = np.where(seen, q, (node.raw + visits.sum() * mean) / (visits.sum() + 1))
    scaled = (values - values.min()) / max(np.ptp(values), 1e-8) * (50 + visits.max()) / 10
    return np.where(node.invalid, -np.inf, node.logits + scaled)


def stratified(node, outcomes, level=0):
    """Each lower half saves up its share of the draws, and takes one when it can afford it."""
    if len(outcomes) == 1:
        return outcomes[0]
    lower, upper = outcomes[: len(outcomes) // 2], outcomes[len(outcomes) // 2 :]
    priors = node.edges()[0]
    saved = (
        node.savings.get(lower, node.offsets[level]) + priors[lower].sum() / priors[outcomes].sum()
    )
    node.savings[lower] = saved % 1
    return stratified(node, lower if saved >= 1 else upper, level + 1)


def choose(node, rule):
    priors, visits, _ = node.edges()
    if node.kind and node.offsets is not None:
        return stratified(node, range(len(priors)))
    if node.kind:
        return np.argmax(priors / (visits + 1))
    if rule == "puct":
        scores = puct_scores(node)
    else:
        scores = softmax(improved_logits(node)) - visits / (1 + visits.sum())
    return np.argmax(np.where(node.invalid, -np.inf, scores))


def new_child(game, parent, i, slot, offsets):
    state, kind = game.next[parent.kind][parent.state, i], (parent.kind + 1) % len(game.next)
    logits, is_terminal = game.logits[kind][state], game.terminal[kind][state]
    invalid = np.zeros(len(logits), bool) if kind else game.invalid[state]
    raw, reward = (
        0 if is_terminal else game.value[kind][state],
        game.reward[parent.kind][parent.state, i],
    )
    is_end = is_terminal or invalid.all()
    return Node(
        state,
        kind,
        raw,
        logits,
        invalid,
        reward,
        1 if kind else 0.9,
        is_end,
        slot=slot,
        offsets=offsets,
    )


def simulate(game, node, rule, slot, offsets, first=None):
    """Returns the value of one more simulation from a node."""
    value = node.raw
    if node.visits and not node.is_end:
        i = choose(node, rule) if first is None else first
        child = node.children.setdefault(i, new_child(game, node, i, slot, offsets))
        value = child.reward + child.discount * simulate(game, child, rule, slot, offsets)
    node.visits += 1
    node.value += (value - node.value) / node.visits
    return value


def halving(root, gumbel, budget):
    """Yields the root action of each simulation, and last the winner."""
    left, spent = np.flatnonzero(~root.invalid).tolist(), 0

    def best_first(actions):
        return sorted(actions, key=lambda i: -(gumbel + improved_logits(root))[i])

    width, phases = len(left), max(math.ceil(math.log2(len(left))), 1)
    while spent < budget:
        for _ in range(max(1, budget // (phases * width))):
            waiting, done = left, []
            while len(done) < width and spent < budget:
                first, *waiting = best_first(waiting)
                yield first
                done, spent = [*done, first], spent + 1
            left = done or left
        width = min(max(2, width // 2), width)
    yield best_first(left)[0]


def new_root(game, state, invalid):
    value = np.nan_to_num(game.value[0][state])
    return Node(state, 0, value, game.logits[0][state], invalid, visits=1, value=value)


def as_root(node, invalid, room):
    """Cuts off a kept node's invalid children, and all but its most visited nodes."""
    node.invalid = invalid
    if any(invalid[i] for i in node.children):
        node.children = {i: child for i, child in node.children.items() if not invalid[i]}
        _, visits, q = node.edges()
        node.visits, node.value = 1 + visits.sum(), (node.raw + visits @ q) / (1 + visits.sum())
    ranked = sorted(node.by_path().values(), key=lambda each: (-each.visits, each.slot))
    for slot, each in enumerate(sorted(ranked[:room], key=lambda each: each.slot) + ranked[room:]):
        each.slot = slot
    for each in ranked:
        each.children = {i: child for i, child in each.children.items() if child.slot < room}
    return node


def search(game, rule, root, slots, gumbel=None, offsets=None):
    """Makes a simulation for each slot. Returns Gumbel's action, and the weights."""
    firsts = halving(root, gumbel, len(slots)) if rule == "gumbel" else iter([None] * len(slots))
    for slot in slots:
        simulate(game, root, rule, slot, None if offsets is None else offsets[slot], next(firsts))
    if rule == "gumbel":
        return next(firsts), softmax(improved_logits(root))
    return None, root.edges()[1] / root.edges()[1].sum()


def nodes_by_path(tree, lane):
    """Maps each path of actions and outcomes to its node in one lane of a `Tree` on the host."""
    paths, actions = {0: ()}, tree.action_from_parent[lane]
    for node in np.flatnonzero(tree.node_visits[lane])[1:]:
        edge = actions[node] - (tree.num_actions if actions[node] >= tree.num_actions else 0)
        paths[node] = (*paths[tree.parents[lane, node]], edge)
    return {path: node for node, path in paths.items()}
