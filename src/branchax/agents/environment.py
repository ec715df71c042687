"""What an agent needs from a problem. Every method is pure JAX, on a batch of `B` states."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, Real

States = Any  # A pytree of [B, ...].


class Step(NamedTuple):
    states: States
    rewards: Real[Array, "B"]
    outcomes: Int[Array, "B"] | None = None  # What chance did, if that is known.


class Environment(abc.ABC):
    """A problem that can only be tried. MuZero needs no more than this."""

    num_actions: int
    num_outcomes: int  # How many things chance can do after an action, or a generous guess.
    # By agent, the settings that suit this problem better than the agent's defaults.
    settings: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    @abc.abstractmethod
    def reset(self, key: Array, count: int) -> States:
        """Starts `count` episodes."""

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

    def restarted(self, key: Array, states: States) -> tuple[States, Bool[Array, "B"]]:
        """Replaces the episodes that are over by new ones, and says which those were."""
        is_over = self.is_over(states)
        return where_lanes(is_over, self.reset(key, len(is_over)), states), is_over


class Game(Environment):
    """A problem with known rules: an action leads to an afterstate, and an outcome to a state."""

    num_patterns: int  # For the n-tuple agent: how many values an entry of `patterns` can take.

    @abc.abstractmethod
    def act(self, states: States, actions: Int[Array, "B"]) -> tuple[States, Real[Array, "B"]]:
        """Returns the afterstates and the rewards."""

    @abc.abstractmethod
    def outcome_logits(self, afterstates: States) -> Float[Array, "B C"]: ...

    @abc.abstractmethod
    def resolve(self, afterstates: States, outcomes: Int[Array, "B"]) -> States: ...

    def patterns(self, afterstates: States) -> Int[Array, "B views tables"]:
        """For the n-tuple agent: each view of an afterstate selects one weight from each table."""
        raise NotImplementedError(f"{type(self).__name__} has no patterns for the n-tuple agent.")

    def act_every_way(self, states: States) -> tuple[States, Real[Array, "B A"]]:
        """As `act`, with an axis for the actions after the batch's."""
        count = len(jax.tree.leaves(states)[0])
        act = jax.vmap(lambda action: self.act(states, jnp.full(count, action)), out_axes=1)
        return act(jnp.arange(self.num_actions))

    def step(self, key: Array, states: States, actions: Int[Array, "B"]) -> Step:
        afterstates, rewards = self.act(states, actions)
        outcomes = jax.random.categorical(key, self.outcome_logits(afterstates))
        return Step(self.resolve(afterstates, outcomes), rewards, outcomes)


def where_lanes(mask: Bool[Array, "B"], on_true: Any, on_false: Any) -> Any:
    return jax.tree.map(lambda x, y: jax.vmap(jnp.where)(mask, x, y), on_true, on_false)
