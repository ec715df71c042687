"""pgx's AlphaZero: a game's true rules and a residual network under Gumbel search, beside mctx's.

The network is most of the work, so this shows what a user with a large model gains. Its weights are
random, and it has no batch normalisation, which at inference is part of the convolutions.
"""

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import mctx
import numpy as np
import pgx
from jax import lax

from benchmarks.harness import Table, compile_times, main, milliseconds, race, ratio
from branchax import mcts

HEAD_PLANES = 2


def convolve(x, kernel):
    return lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def evaluate(params, states):
    """Returns the logits of the legal moves, and the value for the player to move."""
    x = convolve(states.observation.astype(jnp.float32), params["stem"])
    for first, second in params["blocks"]:
        x += convolve(jax.nn.relu(convolve(jax.nn.relu(x), first)), second)
    features = jax.nn.relu(jax.nn.relu(x) @ params["head"]).reshape(len(x), -1)
    logits = jnp.where(states.legal_action_mask, features @ params["policy"], jnp.finfo("f").min)
    return logits, jnp.where(states.terminated, 0, jnp.tanh(features @ params["value"]))


@dataclass(frozen=True)
class Workload:
    game: str
    lanes: int
    simulations: int
    blocks: int
    channels: int

    def __str__(self):
        return f"{self.game}, {self.lanes}, {self.simulations}, {self.blocks} x {self.channels}"

    @functools.cached_property
    def env(self):
        return pgx.make(self.game)

    def inputs(self):
        """Every lane is at the start of a game, and has its own Gumbel noise."""
        rng, channels = np.random.default_rng(0), self.channels
        height, width, planes = self.env.observation_shape
        features = height * width * HEAD_PLANES

        def weights(*shape):
            fan_in = math.prod(shape[:-1])
            return jnp.asarray(rng.normal(0, fan_in**-0.5, shape).astype(np.float32))

        params = {
            "stem": weights(3, 3, planes, channels),
            "blocks": [
                [weights(3, 3, channels, channels) for _ in range(2)] for _ in range(self.blocks)
            ],
            "head": weights(channels, HEAD_PLANES),
            "policy": weights(features, self.env.num_actions),
            "value": weights(features, 1)[:, 0],
        }
        game_keys = jax.random.split(jax.random.key(1), self.lanes)
        return params, jax.random.key(0), jax.jit(jax.vmap(self.env.init))(game_keys)

    def play(self, params, states, actions):
        """The model: returns the next states, the movers' rewards, and the network's outputs."""
        movers = states.current_player
        states = jax.vmap(self.env.step)(states, actions)
        return states, states.rewards[jnp.arange(self.lanes), movers], *evaluate(params, states)

    def act(self, library, params, key, states):
        def recurrent_fn(params, key, actions, states):
            states, reward, logits, value = self.play(params, states, actions)
            discount = jnp.where(states.terminated, 0.0, -1.0)
            fields = {"reward": reward, "discount": discount, "value": value}
            return library.RecurrentFnOutput(prior_logits=logits, **fields), states

        logits, value = evaluate(params, states)
        root = library.RootFnOutput(prior_logits=logits, value=value, embedding=states)
        output = library.gumbel_muzero_policy(
            params, key, root, recurrent_fn, self.simulations, ~states.legal_action_mask
        )
        return output.action, output.action_weights

    def model_alone(self, params, key, states):
        """The floor: the network at the root, then a move and the network once per simulation."""

        def simulate(_, carry):
            states, logits, total = carry
            states, reward, logits, value = self.play(params, states, logits.argmax(axis=1))
            return states, logits, total + reward + value

        return lax.fori_loop(0, self.simulations, simulate, (states, *evaluate(params, states)))


def games():
    columns = "mctx ms", "ours ms", "speed-up", "ours / model", "same weights"
    columns += ("compile s, mctx / ours",)
    table = Table("AlphaZero", "game, lanes, simulations, blocks x channels", *columns)
    for workload in Workload("connect_four", 64, 64, 3, 32), Workload("go_9x9", 16, 32, 6, 64):
        searches = {library: functools.partial(workload.act, library) for library in (mcts, mctx)}
        contenders = {**searches, "model": workload.model_alone}
        ours, theirs, model = race(contenders, *workload.inputs(), seconds=9).values()
        agreeing = np.isclose(ours.output[1], theirs.output[1], atol=1e-3).all(axis=1)
        table.row(
            workload,
            milliseconds(theirs),
            milliseconds(ours),
            ratio(theirs, ours),
            ratio(ours, model),
            f"{agreeing.sum()} of {workload.lanes}",
            compile_times(theirs, ours),
        )


if __name__ == "__main__":
    main(__doc__, [games])
