"""Stochastic MuZero's model: a lane needs its decision network or its chance network, not both."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from branchax import _checks
from branchax._lanes.independence import find_dependence
from branchax._lanes.plan import STRATEGIES, machine_for
from branchax._lanes.rows import take_rows, where_rows
from branchax._lanes.switch import BatchFunction, bind_switch
from branchax.mcts.embeddings import SharedStorage
from branchax.mcts.forest import Expansion, Forest, Leaf
from branchax.mcts.model import checked_step
from branchax.mcts.records import (
    ChanceRecurrentFn,
    DecisionRecurrentFn,
    RootFnOutput,
    StochasticRecurrentState,
)


class LaneDependenceWarning(UserWarning):
    """A costly model runs on every lane, because its lanes could not be shown to be independent."""


class StochasticModel:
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
        _checks.check_choice("strategy", strategy, STRATEGIES)
        self._params, self._decision_fn, self._chance_fn = params, decision_fn, chance_fn
        self._independent_lanes, self._strategy = independent_lanes, strategy
        self._state, self._num_actions = root.embedding, root.prior_logits.shape[1]
        self._has_warned = False

        actions = jnp.zeros(len(root.value), jnp.int32)
        output, afterstate = jax.eval_shape(self._decide, key, actions, root.embedding)
        self._storage = SharedStorage(root.embedding, afterstate)
        self.widths = self._num_actions, output["chance_logits"].shape[1]
        _checks.check_count("The number of outcomes in chance_logits", self.widths[1], minimum=1)
        stored = jnp.ones(len(root.value), bool), self._storage.from_state(root.embedding)
        self.root = root.replace(embedding=stored)

    def show(self, stored: Any) -> StochasticRecurrentState:
        is_state, slots = stored
        return StochasticRecurrentState(
            state_embedding=self._storage.state(slots),
            afterstate_embedding=self._storage.afterstate(slots),
            is_decision_node=is_state,
        )

    def expand(self, key: Array, forest: Forest, leaf: Leaf) -> Expansion:
        _, slots = forest.embedding
        drawing = leaf.depth % 2 == 0

        def read(tables: Any, rows: Array) -> Any:
            return jax.tree.map(lambda table: take_rows(table, rows), tables)

        # In case a network gets the full batch, its idle lanes hold inputs that are valid: their
        # root for the decision network, and for the other the afterstate that they just reached.
        state = read(self._storage.state(slots), jnp.where(drawing, forest.roots, leaf.parent))
        decision, afterstate = self._run_where(
            ~drawing, "decision_recurrent_fn", self._decide, key, leaf.action, state
        )
        stored = read(self._storage.afterstate(slots), leaf.parent)
        source = jax.tree.map(lambda old, new: where_rows(drawing, old, new), stored, afterstate)
        chance, state = self._run_where(
            drawing, "chance_recurrent_fn", self._draw, key, leaf.action, source
        )
        return Expansion(
            reward=jnp.where(drawing, chance["reward"], 0),
            discount=jnp.where(drawing, chance["discount"], 1),
            value=jnp.where(drawing, chance["value"], decision["afterstate_value"]),
            logits=(
                where_rows(drawing, chance["action_logits"], -jnp.inf),
                decision["chance_logits"],
            ),
            embedding=(drawing, self._storage.merged(drawing, state, afterstate)),
        )

    def _decide(self, key: Array, action: Array, state: Any) -> tuple[dict[str, Array], Any]:
        result = self._decision_fn(self._params, key, action, state)
        shapes = {"chance_logits": ["outcomes"], "afterstate_value": []}
        return checked_step("decision_recurrent_fn", result, len(action), shapes)

    def _draw(self, key: Array, outcome: Array, afterstate: Any) -> tuple[dict[str, Array], Any]:
        result = self._chance_fn(self._params, key, outcome, afterstate)
        shapes = {"action_logits": [self._num_actions], "value": [], "reward": [], "discount": []}
        lanes = len(outcome)
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct((lanes, *x.shape[1:]), x.dtype), self._state)
        output, state = checked_step("chance_recurrent_fn", result, lanes, shapes, like)
        return output, jax.tree.map(lambda new, old: new.astype(old.dtype), state, like)

    def _run_where(
        self, active: Array, name: str, step: Callable[..., Any], key: Array, ids: Array, inputs: Any
    ) -> Any:
        """Runs one network. Its results mean nothing in the lanes that are not `active`."""
        operands = jnp.where(active, ids, 0), inputs
        network = BatchFunction(name, lambda *xs: step(key, *xs), operands, len(active))
        if not self._prepare_compaction(network):
            return network(*operands)

        def idle(ids: Array, _: Any) -> Any:
            return jax.tree.map(lambda y: jnp.zeros(y.shape, y.dtype), network.outputs)

        functions = [BatchFunction("idle", idle, operands, len(active)), network]
        return bind_switch(active.astype(jnp.int32), functions, operands, self._strategy)

    def _prepare_compaction(self, network: BatchFunction) -> bool:
        """Traces a network at its chunk sizes, if that pays and gives the same results."""
        sizes = network.chunk_sizes(2, self._strategy, machine_for(jax.default_backend()))
        if not sizes:
            return False
        if self._independent_lanes:
            for size in sizes:
                network.trace_at(size)
            return True
        reason = find_dependence(network, sizes)
        if reason and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{network.name} runs on every lane, where half would do, because {reason}. "
                f"If a lane's result depends on neither its position nor the other lanes, pass "
                f"independent_lanes=True. That is an unchecked promise, and it is false for "
                f"per-lane randomness and batch statistics. To keep the full batch without this "
                f"warning, pass strategy='select'.",
                LaneDependenceWarning,
                stacklevel=2,
            )
        return not reason
