"""What an agent needs from a problem. Every method is pure JAX, on a batch of `B` states."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, Real

from branchax._base import checks

States = Any  # A pytree of [B, ...].
_TRIAL_LANES = 3


class Step(NamedTuple):
    states: States
    rewards: Real[Array, "B"]
    outcomes: Int[Array, "B"] | None = None  #: What chance did, if that is known.


class Environment(abc.ABC):
    """A problem that can only be tried. MuZero needs no more than this."""

    num_actions: int
    num_outcomes: int  #: How many things chance can do after an action, or a generous guess.
    # By agent, the settings that suit this problem better than the agent's defaults.
    settings: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    @abc.abstractmethod
    def reset(self, key: Array, count: int) -> States:
        """Starts `count` episodes. Each must have a legal action."""

    @abc.abstractmethod
    def legal_actions(self, states: States) -> Bool[Array, "B A"]:
        """An episode is over when no action is legal."""

    @abc.abstractmethod
    def step(self, key: Array, states: States, actions: Int[Array, "B"]) -> Step:
        """May also be called with illegal actions. Those results are thrown away."""

    @abc.abstractmethod
    def observe(self, states: States) -> Float[Array, "B features"]:
        """A network's input."""

    def is_over(self, states: States) -> Bool[Array, "B"]:
        return ~self.legal_actions(states).any(axis=1)

    def check(self) -> None:
        """Tries the methods on abstract arrays, so that a mistake gets an error that names it."""
        name, key, count = type(self).__name__, jax.random.key(0), _TRIAL_LANES
        for size in "num_actions", "num_outcomes":
            checks.check_count(f"{name}.{size}", getattr(self, size, None), 1)
        states = jax.eval_shape(lambda: self.reset(key, count))
        for leaf in jax.tree.leaves(states):
            _expect(f"{name}.reset", leaf, (count, *leaf.shape[1:]))
        legal, seen = jax.eval_shape(lambda x: (self.legal_actions(x), self.observe(x)), states)
        _expect(f"{name}.legal_actions", legal, (count, self.num_actions), bool)
        _expect(f"{name}.observe", seen, (count, seen.size // count))
        self._check_step(states, jnp.zeros(count, jnp.int32))

    def _check_step(self, states: States, actions: Array) -> None:
        name = type(self).__name__
        step = jax.eval_shape(self.step, jax.random.key(0), states, actions)
        structure: Any = jax.tree.structure(states)
        if not isinstance(step, Step) or structure != jax.tree.structure(step.states):
            raise TypeError(f"{name}.step must return a Step with states like those of reset.")
        _expect(f"{name}.step, for rewards,", step.rewards, actions.shape)
        if step.outcomes is not None:
            _expect(f"{name}.step, for outcomes,", step.outcomes, actions.shape)
        for new, old in zip(jax.tree.leaves(step.states), jax.tree.leaves(states)):
            _expect(f"{name}.step, as reset does,", new, old.shape, old.dtype)


class Game(Environment):
    """A problem with known rules: an action leads to an afterstate, and an outcome to a state."""

    num_patterns: int  #: For the n-tuple agent: how many values an entry of `patterns` can take.

    @abc.abstractmethod
    def act(self, states: States, actions: Int[Array, "B"]) -> tuple[States, Real[Array, "B"]]:
        """Returns the afterstates and the rewards."""

    @abc.abstractmethod
    def outcome_logits(self, afterstates: States) -> Float[Array, "B C"]: ...

    @abc.abstractmethod
    def resolve(self, afterstates: States, outcomes: Int[Array, "B"]) -> States: ...

    def patterns(self, afterstates: States) -> Int[Array, "B views tables"]:
        """For the n-tuple agent: each view of an afterstate selects one weight from each table."""
        raise TypeError(f"{type(self).__name__} has no patterns for the n-tuple agent.")

    def act_every_way(self, states: States) -> tuple[States, Real[Array, "B A"]]:
        """As `act`, with an axis for the actions after the batch's."""
        count = len(jax.tree.leaves(states)[0])
        act = jax.vmap(lambda action: self.act(states, jnp.full(count, action)), out_axes=1)
        return act(jnp.arange(self.num_actions))

    def step(self, key: Array, states: States, actions: Int[Array, "B"]) -> Step:
        afterstates, rewards = self.act(states, actions)
        states, outcomes = self.draw(key, afterstates)
        return Step(states, rewards, outcomes)

    def draw(self, key: Array, afterstates: States) -> tuple[States, Int[Array, "B"]]:
        """Lets chance move. It draws one number a lane, where `categorical` would draw `C`."""
        logits = self.outcome_logits(afterstates)
        totals = jnp.cumsum(jnp.exp(logits - logits.max(axis=1, keepdims=True)), axis=1)
        marks = (1 - jax.random.uniform(key, (len(totals), 1))) * totals[:, -1:]
        outcomes = (totals < marks).sum(axis=1)
        return self.resolve(afterstates, outcomes), outcomes

    def check_patterns(self) -> None:
        def first_patterns() -> Array:
            states = self.reset(jax.random.key(0), _TRIAL_LANES)
            return self.patterns(self.act(states, jnp.zeros(_TRIAL_LANES, jnp.int32))[0])

        name, got = type(self).__name__, jax.eval_shape(first_patterns)
        checks.check_count(f"{name}.num_patterns", self.num_patterns, 1, 2**31 - 1)
        if got.ndim != 3 or len(got) != _TRIAL_LANES or not jnp.issubdtype(got.dtype, jnp.integer):
            raise TypeError(
                f"For {_TRIAL_LANES} lanes, {name}.patterns must give integers of "
                f"[{_TRIAL_LANES}, views, tables]; got {got.dtype}{list(got.shape)}."
            )

    def _check_step(self, states: States, actions: Array) -> None:
        name = type(self).__name__
        afterstates, rewards = jax.eval_shape(self.act, states, actions)
        _expect(f"{name}.act, for rewards,", rewards, actions.shape)
        logits = jax.eval_shape(self.outcome_logits, afterstates)
        _expect(f"{name}.outcome_logits", logits, (len(actions), self.num_outcomes))
        super()._check_step(states, actions)


def _expect(method: str, got: Any, shape: tuple[int, ...], dtype: Any = None) -> None:
    dtype = got.dtype if dtype is None else dtype
    if got.shape != shape or got.dtype != dtype:
        raise TypeError(
            f"For {shape[0]} lanes, {method} must give {getattr(dtype, '__name__', dtype)}"
            f"{list(shape)}; got {got.dtype}{list(got.shape)}."
        )


def where_lanes(mask: Bool[Array, "B"], on_true: Any, on_false: Any) -> Any:
    return jax.tree.map(lambda x, y: jax.vmap(jnp.where)(mask, x, y), on_true, on_false)
