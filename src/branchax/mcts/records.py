"""What a model returns and what a policy returns. `B` is the number of lanes, `A` of actions.

If the root names a `player`, every value and reward has a last axis of `P` players.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, dataclass_transform

import jax
from jax import Array
from jaxtyping import Bool, Float, Int


def _taking_a_mapping(init: Callable[..., None]) -> Any:
    """Adds `dict`'s positional argument, through which dm-tree and the like rebuild a mapping."""

    @functools.wraps(init)
    def wrapped(self: Any, *mapping: Any, **fields: Any) -> None:
        if len(mapping) > 1:
            raise TypeError(f"{type(self).__name__} takes its fields as keywords.")
        init(self, **dict(*mapping, **fields))

    return wrapped


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Record(Mapping[str, Any]):
    """A frozen dataclass that is a pytree and a mapping, and flattens as mctx's records do.

    The fields that mctx lacks are None by default, and are no part of the mapping until set.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        jax.tree_util.register_dataclass(cls, sorted(cls._names()), [])
        cls.__init__ = _taking_a_mapping(cls.__init__)  # type: ignore[method-assign]

    @classmethod
    def _names(cls) -> list[str]:
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        return [field.name for field in sorted(fields, key=lambda field: field.default is None)]

    def _keys(self) -> list[str]:
        names = self._names()
        while getattr(self, names[-1]) is None and hasattr(type(self), names[-1]):
            names.pop()
        return names

    def replace(self, **changes: Any) -> Self:
        return type(self)(**{**vars(self), **changes})

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())

    @classmethod
    def from_tuple(cls, values: tuple[Any, ...]) -> Self:
        return cls(**dict(zip(cls._names()[: len(values)], values, strict=True)))

    def __getitem__(self, name: str) -> Any:
        if name not in self._keys():
            raise KeyError(name)
        return getattr(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys())

    def __len__(self) -> int:
        return len(self._keys())


RecurrentState = Any


class RootFnOutput(Record):
    """Where a search starts. Every leaf of `embedding` has shape `[B, ...]`."""

    prior_logits: Float[Array, "B A"]
    value: Float[Array, "B *P"]
    embedding: RecurrentState
    player: Int[Array, "B"] | None = None  #: Who moves, if each of `P` players has a value.


class RecurrentFnOutput(Record):
    """One step of a deterministic model: the transition, then the state that it reaches."""

    reward: Float[Array, "B *P"]
    discount: Float[Array, "B"]
    prior_logits: Float[Array, "B A"]
    value: Float[Array, "B *P"]
    invalid_actions: Bool[Array, "B A"] | None = None  #: These are never tried from the state.
    terminal: Bool[Array, "B"] | None = None  #: The state is worth 0, and nothing follows it.
    player: Int[Array, "B"] | None = None  #: Who moves next, if the root names a player.


class ChanceRecurrentFnOutput(Record):
    """The state that an outcome leads to, with the reward and discount of the whole move."""

    action_logits: Float[Array, "B A"]
    value: Float[Array, "B *P"]
    reward: Float[Array, "B *P"]
    discount: Float[Array, "B"]
    invalid_actions: Bool[Array, "B A"] | None = None  #: As in `RecurrentFnOutput`.
    terminal: Bool[Array, "B"] | None = None
    player: Int[Array, "B"] | None = None


class DecisionRecurrentFnOutput(Record):
    """An afterstate: the agent has acted, and one of `C` outcomes is still to be drawn."""

    chance_logits: Float[Array, "B C"]
    afterstate_value: Float[Array, "B *P"]  #: Without `reward`.
    reward: Float[Array, "B *P"] | None = None  #: Paid for the action, whatever the outcome.
    terminal: Bool[Array, "B"] | None = None  #: The action has ended the episode.
    is_certain: Bool[Array, "B"] | None = None  #: The action leads straight to `next_state`.
    #: That state, as a chance function would return it: `(output, embedding)`.
    next_state: tuple[ChanceRecurrentFnOutput, RecurrentState] | None = None


class StochasticRecurrentState(Record):
    """The embeddings of a stochastic tree. Only the one that matches a node's kind is meant."""

    state_embedding: RecurrentState
    afterstate_embedding: RecurrentState
    is_decision_node: Bool[Array, "B N"]


class GumbelMuZeroExtraData(Record):
    """The Gumbel noise that Sequential Halving adds to the root's logits."""

    root_gumbel: Float[Array, "B A"]
    kept_visits: Int[Array, "B A"] | None = None  #: From a reused subtree. The schedule omits them.


# (params, key, action or outcome [B], embedding) -> (output, next embedding)
RecurrentFn = Callable[[Any, Array, Array, Any], tuple[RecurrentFnOutput, Any]]
DecisionRecurrentFn = Callable[[Any, Array, Array, Any], tuple[DecisionRecurrentFnOutput, Any]]
ChanceRecurrentFn = Callable[[Any, Array, Array, Any], tuple[ChanceRecurrentFnOutput, Any]]
# The signature of `jax.lax.fori_loop`.
LoopFn = Callable[[int, int, Callable[[Any, Any], Any], Any], Any]
