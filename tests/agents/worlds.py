"""Environments as a user would write them."""

import jax
import jax.numpy as jnp

from branchax import agents


class Doors(agents.Environment):
    """Take 0.7 and leave, or go on, see a coin, and get 1 for naming its side.

    A model without chance would see 0.5 at best in going on, and a model of it sees 1.
    """

    num_actions, num_outcomes = 3, 2

    def reset(self, key, count):
        return {"place": jnp.zeros(count, jnp.int32)}  # Then 1 or 2 by the coin, and 3 at the end.

    def legal_actions(self, states):
        return jnp.array([[1, 1, 0], [0, 1, 1], [0, 1, 1], [0, 0, 0]], bool)[states["place"]]

    def observe(self, states):
        return jax.nn.one_hot(states["place"], 4)

    def step(self, key, states, actions):
        place, coin = states["place"], jax.random.randint(key, actions.shape, 0, 2)
        goes_on = (place == 0) & (actions == 1)
        rewards = jnp.where(actions == place, jnp.where(place == 0, 0.7, 1), 0)
        return agents.Step({"place": jnp.where(goes_on, 1 + coin, 3)}, rewards, coin)


class Broken(Doors):
    def observe(self, states):
        return states["place"] @ "a"


class Tally(agents.Game):
    """One move, which pays 6. Odd lanes start at their end.

    It holds keys, and has a branch and a loop that start from constants.
    """

    num_actions, num_outcomes, num_patterns = 1, 1, 1

    def reset(self, key, count):
        return jnp.arange(count) % 2 == 0, jax.random.split(key, count)

    def legal_actions(self, states):
        return states[0][:, None]

    def observe(self, states):
        return states[0][:, None] * 1.0

    def act(self, states, actions):
        def pay(action):
            total = jax.lax.fori_loop(0, 3, lambda _, total: total + action + 2, 0)
            return jax.lax.cond(action == 0, lambda: total, lambda: 0)

        return states[1], jax.vmap(pay)(actions)

    def outcome_logits(self, afterstates):
        return jnp.zeros((len(afterstates), 1))

    def resolve(self, afterstates, outcomes):
        return outcomes > 0, afterstates

    def patterns(self, afterstates):
        return jnp.zeros((len(afterstates), 1, 1), int)


SMALL_MUZERO = {
    "lanes": 16,
    "moves": 8,
    "simulations": 4,
    "width": 16,
    "bins": 8,
    "unroll": 2,
    "batch": 32,
    "steps": 16,
    "replay": 3,
    "learning_rate": 0.01,
}
