"""The learned model. Calling it unrolls one trajectory, for `learn`; the search uses its parts."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import Float, Int

from branchax import learn
from branchax.agents.games.environment import Environment
from branchax.agents.muzero.bins import Bins, loss, squashed
from branchax.agents.muzero.settings import MuZeroSettings

BINNED_HEADS = ("value", "reward", "afterstate_value")
_COMMITMENT = 0.02


class Trajectory(NamedTuple):
    """`K` moves. Past an episode's end, observations and rewards are zero."""

    observations: Float[Array, "K+1 features"]
    actions: Int[Array, "K"]
    rewards: Float[Array, "K"]
    outcomes: Int[Array, "K"] | None


class Unrolled(NamedTuple):
    states: Float[Array, "K+1 width"]
    afterstates: Float[Array, "K width"]
    codes: Float[Array, "K C"]  # One-hot.
    code_probs: Float[Array, "K C"]


class Transition(eqx.Module):
    """A residual block that applies a one-hot choice to a latent state."""

    mlp: eqx.nn.MLP

    def __init__(self, width: int, num_choices: int, key: Array) -> None:
        self.mlp = eqx.nn.MLP(width + num_choices, width, 2 * width, depth=1, key=key)

    def __call__(self, latent: Array, choice: Array) -> Array:
        # Scaled up, the choice weighs about as much as the latent state.
        inputs = jnp.concatenate([latent, choice * len(latent) ** 0.5 / 2])
        return _normalised(latent + self.mlp(inputs))


class Dynamics(eqx.Module):
    representation: eqx.nn.MLP
    act: Transition
    resolve: Transition
    encoder: eqx.nn.MLP | None  # Names what chance did. None if the true outcomes are used.
    num_actions: int
    num_outcomes: int

    def represent(self, observation: Array) -> Array:
        return _normalised(self.representation(observation))

    def __call__(self, trajectory: Trajectory, *, key: Array) -> Unrolled:
        actions = jax.nn.one_hot(trajectory.actions, self.num_actions)
        codes, code_probs = self._codes(trajectory, actions, key)
        states, afterstates = [self.represent(trajectory.observations[0])], []
        for action, code in zip(actions, codes):
            # Half of the gradient goes on to the earlier state, as in MuZero.
            afterstates.append(self.act((states[-1] + lax.stop_gradient(states[-1])) / 2, action))
            states.append(self.resolve(afterstates[-1], code))
        return Unrolled(jnp.stack(states), jnp.stack(afterstates), codes, code_probs)

    def _codes(self, trajectory: Trajectory, actions: Array, key: Array) -> tuple[Array, Array]:
        """Codes are drawn, so that the codebook does not collapse, and pass gradients straight."""
        if self.encoder is None:
            assert trajectory.outcomes is not None
            return (jax.nn.one_hot(trajectory.outcomes, self.num_outcomes),) * 2
        seen, rewards = trajectory.observations, squashed(trajectory.rewards)[:, None]
        logits = jax.vmap(self.encoder)(jnp.hstack([seen[:-1], seen[1:], actions, rewards]))
        probs = jax.nn.softmax(logits)
        codes = jax.nn.one_hot(jax.random.categorical(key, logits), self.num_outcomes)
        return codes + (probs - lax.stop_gradient(probs)), probs


class Head(eqx.Module):
    """Predicts something from each of a trajectory's states or afterstates."""

    layer: eqx.nn.Linear
    source: str

    def __call__(self, unrolled: Unrolled) -> Any:
        latents = (
            unrolled.states[1:] if self.source == "arrivals" else getattr(unrolled, self.source)
        )
        return jax.vmap(self.layer)(latents)


class ChanceHead(Head):
    def __call__(self, unrolled: Unrolled) -> Any:
        return super().__call__(unrolled), lax.stop_gradient(unrolled.codes), unrolled.code_probs


def build(env: Environment, settings: MuZeroSettings, bins: Bins, key: Array) -> learn.MultiHead:
    keys, width = jax.random.split(key, 4), settings.width
    features = jax.eval_shape(lambda: env.observe(env.reset(key, 1))).shape[1]
    encoder = eqx.nn.MLP(
        2 * features + env.num_actions + 1, env.num_outcomes, width // 2 + 1, 1, key=keys[0]
    )
    trunk = Dynamics(
        eqx.nn.MLP(features, width, 2 * width, depth=2, key=keys[1]),
        Transition(width, env.num_actions, keys[2]),
        Transition(width, env.num_outcomes, keys[3]),
        encoder if settings.outcomes == "learned" else None,
        env.num_actions,
        env.num_outcomes,
    )

    def constant(logits: Any) -> eqx.nn.Linear:
        layer = eqx.nn.Linear(width, len(logits), key=key)
        start = jnp.zeros_like(layer.weight), jnp.array(logits, layer.weight.dtype)
        return eqx.tree_at(lambda layer: (layer.weight, layer.bias), layer, start)

    distances = abs(jnp.arange(settings.bins) - abs(bins.centres).argmin())
    near_zero = -jnp.minimum(distances, 10)
    heads: dict[str, Any] = {
        "policy": Head(constant(jnp.zeros(env.num_actions)), "states"),
        "value": Head(constant(near_zero), "states"),
        "reward": Head(constant(near_zero), "arrivals"),
        "afterstate_value": Head(constant(near_zero), "afterstates"),
        "chance": ChanceHead(constant(jnp.zeros(env.num_outcomes)), "afterstates"),
    }
    return learn.MultiHead(trunk, heads)


def on_wider_bins(weights: dict[str, Any], bins: Bins, wider: Bins) -> dict[str, Any]:
    """Returns a learner's weights, changed so that its heads predict on `wider` as on `bins`."""
    weights, leaves = dict(weights), ("layer.weight", "layer.bias")
    for part in (f"heads/{head}" for head in BINNED_HEADS):
        weight, bias = (weights[part][leaf] for leaf in leaves)
        weights[part] = dict(zip(leaves, bins.moved_layer(weight, bias, wider)))
    return weights


def losses() -> dict[str, Any]:
    def policy(logits: Array, weights: Array) -> Array:
        return -weights * jax.nn.log_softmax(logits) * logits.shape[1]  # `learn` takes the mean.

    def chance(output: tuple[Array, Array, Array], _: Array) -> Array:
        logits, codes, code_probs = output
        commitment = ((codes - code_probs) ** 2).sum(axis=1)
        return optax.softmax_cross_entropy(logits, codes) + _COMMITMENT * commitment

    return {"policy": policy, "chance": chance, **dict.fromkeys(BINNED_HEADS, loss)}


def _normalised(latent: Array) -> Array:
    return latent * lax.rsqrt(jnp.mean(latent**2) + 1e-6)
