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
    "min_value": 0,
    "max_value": 1.5,
    "learning_rate": 0.01,
}
