"""Stochastic MuZero's model: a lane needs its decision network or its chance network, not both."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from branchax._base import checks
from branchax._lanes.batch_function import BatchFunction
from branchax._lanes.independence import find_dependence
from branchax._lanes.notes import Step, note
from branchax._lanes.plan import STRATEGIES, machine_for
from branchax._lanes.rows import where_rows
from branchax._lanes.switch.api import bind_switch
from branchax._tracing.platform import expected_platform
from branchax.mcts._engine.forest import Expansion, Leaf
from branchax.mcts._models.deterministic import checked_step, marked
from branchax.mcts._models.embeddings import SharedStorage
from branchax.mcts.records import (
    ChanceRecurrentFn,
    DecisionRecurrentFn,
    RootFnOutput,
    StochasticRecurrentState,
)

_NETWORKS = "search's decision and chance networks"
_Step = tuple[dict[str, Array], Any]


class LaneDependenceWarning(UserWarning):
    """A costly model runs on every lane, because its lanes could not be shown to be independent."""


class StochasticModel:
    widths: tuple[int, ...]

    def __init__(
        self,
        params: Any,
        key: Array,
        root: RootFnOutput,
        decision_fn: DecisionRecurrentFn,
        chance_fn: ChanceRecurrentFn,
        independent_lanes: bool,
        strategy: str,
    ) -> None:
        checks.check_choice("strategy", strategy, STRATEGIES)
        self._params, self._decision_fn, self._chance_fn = params, decision_fn, chance_fn
        self._independent_lanes, self._strategy = independent_lanes, strategy
        self._dependence, self._state = "", root.embedding

        actions = jnp.zeros(len(root.value), jnp.int32)
        output, afterstate = jax.eval_shape(self._call_decision_fn, key, actions, root.embedding)
        self._storage = SharedStorage(root.embedding, afterstate)
        self.widths = root.prior_logits.shape[1], output["chance_logits"].shape[1]
        checks.check_count("The number of outcomes in chance_logits", self.widths[1], minimum=1)
        drawn, _ = jax.eval_shape(self._call_chance_fn, key, actions, afterstate)
        # Both networks must mark their nodes alike, so that each lane can take either's result.
        self._marks = {"terminal", "invalid_actions"} & {*output, *drawn}
        stored = (
            jnp.ones(len(root.value), bool),
            self._storage.from_state(root.embedding, len(root.value)),
        )
        self.root = root.replace(embedding=stored)

    def show(self, stored: Any) -> StochasticRecurrentState:
        is_state, slots = stored
        return StochasticRecurrentState(
            state_embedding=self._storage.state(slots),
            afterstate_embedding=self._storage.afterstate(slots),
            is_decision_node=is_state,
        )

    def expand(self, key: Array, leaf: Leaf, embedding: Any) -> Expansion:
        _, slots = embedding
        drawing = leaf.depth % 2 == 0
        operands = leaf.action, slots
        networks = [
            BatchFunction(name, functools.partial(step, key), operands, len(drawing))
            for name, step in (
                ("decision_recurrent_fn", self._decide),
                ("chance_recurrent_fn", self._draw),
            )
        ]
        if reason := self._prepare_compaction(networks):
            note(Step(_NETWORKS, len(drawing), False, "both on all lanes", reason))
            expansion = self._on_all_lanes(networks, drawing, *operands)
        else:
            index = drawing.astype(jnp.int32)
            expansion = bind_switch(_NETWORKS, index, networks, operands, self._strategy)
        return expansion._replace(embedding=(drawing, expansion.embedding))

    def _on_all_lanes(
        self, networks: list[BatchFunction], drawing: Array, ids: Array, slots: list[Array]
    ) -> Expansion:
        """Runs both networks on the full batch, with valid inputs in their idle lanes.

        Those get id 0 and their root, for the decision network; and for the chance network, the
        afterstate that they have just reached.
        """
        decide, draw = networks
        decided = decide(
            *_where_lanes(drawing, (jnp.zeros_like(ids), self.root.embedding[1]), (ids, slots))
        )
        drawn = draw(*_where_lanes(drawing, (ids, slots), (jnp.zeros_like(ids), decided.embedding)))
        return _where_lanes(drawing, drawn, decided)

    def _call_decision_fn(self, key: Array, action: Array, state: Any) -> _Step:
        result = self._decision_fn(self._params, key, action, state)
        shapes = {"chance_logits": ["outcomes"], "afterstate_value": []}
        extras: dict[str, Any] = {"reward": [], "terminal": []}
        return checked_step("decision_recurrent_fn", result, len(action), shapes, extras)

    def _call_chance_fn(self, key: Array, outcome: Array, afterstate: Any) -> _Step:
        result, lanes = self._chance_fn(self._params, key, outcome, afterstate), len(outcome)
        shapes = {"action_logits": self.widths[:1], "value": [], "reward": [], "discount": []}
        extras = {"invalid_actions": self.widths[:1], "terminal": []}
        like = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((lanes, *x.shape[1:]), x.dtype), self._state
        )
        return checked_step("chance_recurrent_fn", result, lanes, shapes, extras, like)

    def _decide(self, key: Array, action: Array, slots: list[Array]) -> Expansion:
        output, afterstate = self._call_decision_fn(key, action, self._storage.state(slots))
        logits = jnp.zeros((len(action), self.widths[0])), output["chance_logits"]
        value = output["afterstate_value"]
        edge = {"reward": jnp.zeros_like(value), "discount": jnp.ones_like(value), "value": value}
        stored = self._storage.from_afterstate(afterstate, len(action))
        return self._expansion(edge | output, logits, stored)

    def _draw(self, key: Array, outcome: Array, slots: list[Array]) -> Expansion:
        output, state = self._call_chance_fn(key, outcome, self._storage.afterstate(slots))
        logits = output["action_logits"], jnp.zeros((len(outcome), self.widths[1]))
        return self._expansion(output, logits, self._storage.from_state(state, len(outcome)))

    def _expansion(self, output: dict[str, Array], logits: Any, stored: list[Array]) -> Expansion:
        """Casts either network's results to the types that the tree stores."""
        reward, discount, value = (
            jnp.asarray(output[name], self.root.value.dtype)
            for name in ("reward", "discount", "value")
        )
        logits = tuple(jnp.asarray(x, self.root.prior_logits.dtype) for x in logits)
        shapes = {"terminal": value.shape, "invalid_actions": logits[0].shape}
        unmarked = {name: jnp.zeros(shapes[name], bool) for name in self._marks}
        return marked(Expansion(reward, discount, value, logits, stored), unmarked | output)

    def _prepare_compaction(self, networks: list[BatchFunction]) -> str | None:
        """Traces the networks at their chunk sizes, or returns why they are not to be compacted."""
        if self._strategy == "select":
            return "strategy='select'"
        machine = machine_for(expected_platform())
        plans = [network.chunk_sizes(2, self._strategy, machine) for network in networks]
        if not any(plans):
            return "they cost less than grouping the lanes"
        for network, sizes in zip(networks, plans):
            if self._independent_lanes:
                for size in sizes:
                    network.trace_at(size)
            elif reason := find_dependence(network, sizes):
                self._dependence = f"in {network.name}, {reason}"
                return self._dependence
        return None

    def warn_if_wasteful(self) -> None:
        """To be called by the policy itself, so that the warning points at its caller."""
        if self._dependence:
            warnings.warn(
                f"Both networks run on every lane, at twice the cost, because {self._dependence}. "
                f"If a lane's result depends on neither its position nor the other lanes, pass "
                f"independent_lanes=True. That is an unchecked promise, and it is false for "
                f"per-lane randomness and batch statistics. To keep the full batch without this "
                f"warning, pass strategy='select'.",
                LaneDependenceWarning,
                stacklevel=3,
            )


def _where_lanes(mask: Array, on_true: Any, on_false: Any) -> Any:
    return jax.tree.map(functools.partial(where_rows, mask), on_true, on_false)
