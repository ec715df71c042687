"""AlphaZero: how well the agent learns with its defaults, and its search's speed beside mctx's.

`games` is pgx's own AlphaZero search. Its residual network is most of the work, so this shows what
a user with a large model gains. The weights are random, and it has no batch normalisation, which at
inference is part of the convolutions.
"""

import functools
import math
import tempfile
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import mctx
import numpy as np
import pgx
from jax import lax

from benchmarks.harness import Table, compile_times, figure, main, milliseconds, race, ratio
from branchax import agents, mcts, use_every_core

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


class Solved:
    """Every position of a small game in which turns alternate, for minimax."""

    def __init__(self, env, capacity=8192):
        @jax.jit
        def expand(states):
            def after(action):
                step = env.step(jax.random.key(0), states, jnp.full(capacity, action))
                return step.states, step.rewards, env.observe(step.states), env.is_over(step.states)

            return env.legal_actions(states), *jax.vmap(after)(jnp.arange(env.num_actions))

        numbers, self.edges = {}, []  # A position's edges: action -> (reward, position or None).
        level = jax.device_get(env.reset(jax.random.key(0), 1))
        levels = []
        while count := len(jax.tree.leaves(level)[0]):
            levels.append(level)
            padded = jax.tree.map(lambda x: x[np.arange(capacity) % len(x)], level)
            legal, states, rewards, seen, is_over = jax.device_get(expand(padded))
            found = []
            for lane in range(count):
                self.edges.append({})
                for action in np.flatnonzero(legal[lane]):
                    board = None if is_over[action, lane] else seen[action, lane].tobytes()
                    if board is not None and board not in numbers:
                        numbers[board] = len(numbers) + 1
                        found.append((action, lane))
                    self.edges[-1][action] = rewards[action, lane], numbers.get(board)
            places = tuple(np.array(found, int).reshape(-1, 2).T)
            level = jax.tree.map(lambda x, places=places: x[places], states)
        self.states = jax.tree.map(lambda *parts: np.concatenate(parts), *levels)

    def judge(self, actions):
        """Returns the share of positions where `actions` is a best move, and its worst results.

        Those are as the first player and as the second, over every way that an opponent can play.
        """

        def worth(edge, values):
            return edge[0] - (0 if edge[1] is None else values[edge[1]])

        best, following, replying = np.zeros((3, len(self.edges)))
        is_best = []
        for number, edges in reversed(list(enumerate(self.edges))):
            best[number] = max(worth(edge, best) for edge in edges.values())
            following[number] = worth(edges[actions[number]], replying)
            replying[number] = max(worth(edge, following) for edge in edges.values())
            is_best.append(worth(edges[actions[number]], best) == best[number])
        return np.mean(is_best), (following[0], -replying[0])


def trained(agent, minutes, seed=0):
    with tempfile.TemporaryDirectory() as folder:
        return jax.device_get(agents.train(agent, folder, minutes=minutes, seed=seed))


def tic_tac_toe():
    columns = "seed, simulations", "best moves", "can be beaten"
    table = Table("Tic-tac-toe after two minutes, by minimax", *columns)
    agent = agents.AlphaZero(agents.environment("pgx/tic_tac_toe"))
    solved = Solved(agent.env)
    ask = jax.jit(lambda player: player(jax.random.key(0), solved.states, None)[0])
    for seed in range(3):
        state = trained(agent, 2, seed)
        for simulations in 0, 50:
            share, worst = solved.judge(np.asarray(ask(agent.player(state, simulations))))
            table.row(f"{seed}, {simulations}", f"{share:.2%}", "yes" if min(worst) < 0 else "no")


def connect_four(checkpoint):
    columns = "player", "won", "drawn", "lost", "points", "Elo"
    table = Table("Connect Four against UCT with 1,000 rollouts", *columns)
    env = agents.environment("pgx/connect_four")
    players = {"random": agents.random_player(env)}
    if checkpoint:
        agent, state = agents.load(checkpoint, env)
        players |= {f"AlphaZero, {n} simulations": agent.player(state, n) for n in (0, 200)}
    for name, player in players.items():
        result = agents.match(env, player, agents.uct_player(env), 200)
        elo = f"{result.elo:+.0f} ± {result.elo_error:.0f}"
        table.row(name, *result, f"{result.points:.1%}", elo)


class WithoutReuse(agents.AlphaZero):
    def first_subtree(self, params, key, states):
        return None


class WithMctx(WithoutReuse):
    def search(self, params, key, states, num_simulations, subtree):
        env, model = self.env, self.model(params)

        def recurrent_fn(_, key, actions, states):
            step = env.step(key, states, actions)
            arrival = model.arrival(None, env.current_player(states), step.states, step.rewards)
            output = mctx.RecurrentFnOutput(
                reward=arrival.reward,
                discount=jnp.where(arrival.terminal, 0, arrival.discount),
                prior_logits=jnp.where(arrival.invalid_actions, -1e9, arrival.prior_logits),
                value=arrival.value,
            )
            return output, step.states

        logits, value = model.evaluate(None, states)
        root = mctx.RootFnOutput(prior_logits=logits, value=value, embedding=states)
        invalid = ~env.legal_actions(states)
        output = mctx.gumbel_muzero_policy(None, key, root, recurrent_fn, num_simulations, invalid)
        return mcts.PolicyOutput(**output)


def self_play(checkpoint):
    """The agent's own loop, with a checkpoint's network or the default one, on one device."""
    columns = "mctx, moves/s", "ours, moves/s", "speed-up", "with reuse", "compile s, mctx / ours"
    table = Table("AlphaZero's self-play on Connect Four", "lanes, simulations", *columns)
    env = agents.environment("pgx/connect_four")
    agent = agents.AlphaZero(env)
    agent, state = agents.load(checkpoint, env) if checkpoint else (agent, trained(agent, 1))
    for lanes, simulations in (128, 16), (64, 200):
        settings = vars(agent.settings) | {"lanes": lanes, "simulations": simulations, "moves": 8}
        kinds = WithMctx, WithoutReuse, agents.AlphaZero
        loops = {kind: kind(env, **settings).self_play for kind in kinds}
        episodes = jax.tree.map(lambda x, lanes=lanes: np.array(x[:lanes]), state.episodes)
        inputs = jax.device_put((state.params, jax.random.key(0), episodes))
        theirs, ours, reusing = race(loops, *inputs, seconds=6).values()
        speeds = (figure(8 * lanes / result.seconds) for result in (theirs, ours))
        ratios = ratio(theirs, ours), ratio(theirs, reusing)
        table.row(f"{lanes}, {simulations}", *speeds, *ratios, compile_times(theirs, ours))


if __name__ == "__main__":
    use_every_core()
    sections = [games, tic_tac_toe, connect_four, self_play]
    main(__doc__, sections, checkpoint="a run of `branchax train pgx/connect_four`")
