"""Games of two players that are small enough to solve."""

import equinox as eqx
import jax
import jax.numpy as jnp

from branchax import agents


class Nim(agents.Environment):
    """Take 1, 2 or 3 stones, and after 3 move again. The last stone wins. Either player may start.

    A state is (stones, mover).
    """

    num_actions, num_outcomes, num_players = 3, 1, 2

    def reset(self, key, count):
        draws = jax.random.randint(key, (count,), 0, 16)
        return 5 + draws // 2, draws % 2

    def legal_actions(self, states):
        return jnp.repeat(states[0][:, None] > 0, 3, axis=1)

    def observe(self, states):
        return jax.nn.one_hot(states[0], 13)

    def current_player(self, states):
        return states[1]

    def step(self, key, states, actions):
        stones = jnp.maximum(states[0] - actions - 1, 0)
        movers = jnp.where(actions == 2, states[1], 1 - states[1])
        return agents.Step((stones, movers), (stones == 0) * 1.0)

    def render(self, state):
        return f"[{'|' * int(state[0])}]"

    def action_name(self, action):
        return ["one", "two", "three"][action]


NIM = Nim()


def network(shape, key):
    return eqx.nn.Sequential([eqx.nn.Linear(shape[0], 4, key=key), eqx.nn.Dropout()])
