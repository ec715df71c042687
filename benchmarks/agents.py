"""How well the agents learn with their defaults, and how fast self-play is beside mctx's."""

import functools
import tempfile

import jax
import jax.numpy as jnp
import mctx
import numpy as np

from benchmarks.harness import Table, compile_times, figure, main, race, ratio
from branchax import agents, use_every_core
from branchax.agents import GAME_2048
from branchax.agents.muzero.search import policy_for


def trained(agent, minutes, seed=0, **options):
    with tempfile.TemporaryDirectory() as folder:
        return jax.device_get(agents.train(agent, folder, minutes=minutes, seed=seed, **options))


def mean_score(player, games):
    scores = agents.scores(GAME_2048, player, games)
    return f"{scores.mean():,.0f} ± {scores.std(ddof=1) / games**0.5:,.0f}"


def n_tuple():
    columns = "seed", "million moves/s", "no search, 1,024 games", "50 simulations, 128 games"
    table = Table("The n-tuple agent on 2048 after two minutes", *columns)
    agent = agents.NTuple(GAME_2048)
    for seed in range(3):
        runs = []
        state = trained(agent, 2, seed, on_round=runs.append)
        speed = runs[-1].num_rounds * agent.moves_per_round / runs[-1].seconds
        scores = mean_score(agent.player(state, 0), 1024), mean_score(agent.player(state, 50), 128)
        table.row(seed, figure(speed / 1e6), *scores)


def at_random(key, boards, subtree):
    return jax.random.categorical(key, jnp.log(GAME_2048.legal_actions(boards))), None


def greedily(key, boards, subtree):
    """Takes the most points at once, and the first action among equals: that keeps to a corner."""
    points = GAME_2048.act_every_way(boards)[1]
    return jnp.where(GAME_2048.legal_actions(boards), points, -1).argmax(axis=1), None


def muzero_on_2048(checkpoint):
    players = [("random", at_random, 2048), ("greedy", greedily, 2048)]
    if checkpoint:
        agent, state = agents.load(checkpoint, GAME_2048)
        players += [(f"MuZero, {n} simulations", agent.player(state, n), 256) for n in (0, 16, 50)]
    table = Table("2048", "player", "games", "mean score")
    for name, player, games in players:
        table.row(name, games, mean_score(player, games))


def policy_and_search_scores(agent, state, games):
    """Returns the mean scores with no search and with 16 simulations, on the same games."""
    return [agents.scores(agent.env, agent.player(state, n), games).mean() for n in (0, 16)]


def muzero_on_cartpole():
    env = agents.environment("gymnax/CartPole-v1")
    table = Table("CartPole after three minutes", "seed", "no search", "16 simulations")
    agent = agents.MuZero(env)
    for seed in range(3):
        means = policy_and_search_scores(agent, trained(agent, 3, seed), 128)
        table.row(seed, *(f"{mean:.0f}" for mean in means))


def search_during_training():
    """Compares each checkpoint's search with its own policy, on the same 64 episodes.

    The defaults were chosen on other seeds. A gain's standard error is over the seeds.
    """
    columns = "game", "round", "no search", "16 simulations", "gain", "each seed's gain"
    table = Table("MuZero's search against its policy, during training", *columns)
    rounds, seeds = (5, 10, 20, 30, 40, 60), range(10, 15)
    for game in "CartPole-v1", "Acrobot-v1":
        agent = agents.MuZero(agents.environment(f"gymnax/{game}"))
        means = np.array([scores_during_training(agent, rounds, seed) for seed in seeds])
        for number, (policy, search) in zip(rounds, means.transpose(1, 2, 0)):
            gains = search - policy
            gain = f"{round(gains.mean()):+} ± {gains.std(ddof=1) / len(seeds) ** 0.5:.0f}"
            each = ", ".join(f"{round(x):+}" for x in gains)
            table.row(game, number, f"{policy.mean():.0f}", f"{search.mean():.0f}", gain, each)


def scores_during_training(agent, rounds, seed):
    """Returns the mean scores without and with search, after each of these numbers of rounds."""
    means = []

    def evaluate(run):
        if run.num_rounds in rounds:
            means.append(policy_and_search_scores(agent, run.state, 64))

    trained(agent, None, seed, rounds=max(rounds), on_round=evaluate)
    return means


class WithMctx(agents.MuZero):
    """mctx has no masks below the root, and pays rewards only after chance has moved."""

    def search(self, params, key, states, budget, explores):
        def act(*arguments):
            output, afterstates = model.act(*arguments)
            value = output.reward + output.afterstate_value
            return output.replace(afterstate_value=value), (afterstates, output.reward)

        def resolve(params, key, codes, embedding):
            output, states = model.resolve(params, key, codes, embedding[0])
            return output.replace(reward=embedding[1]), states

        model = self.model(params)
        options = policy_for("puct", budget, params.value_error, explores)[1]
        keywords = options["qtransform"].keywords
        options["qtransform"] = functools.partial(
            mctx.qtransform_by_parent_and_siblings, **keywords
        )
        root = mctx.RootFnOutput(**model.root(self.env.observe(states)))
        invalid = ~self.env.legal_actions(states)
        policy = mctx.stochastic_muzero_policy
        return policy(None, key, root, act, resolve, budget, invalid, **options)


def self_play():
    """On one device, because mctx fails `shard_map`'s checks, and with a briefly trained model."""
    columns = "mctx, moves/s", "ours, moves/s", "speed-up", "compile s, mctx / ours"
    table = Table("Self-play on 2048, by PUCT with 50 simulations", "lanes", *columns)
    state = trained(agents.MuZero(GAME_2048), minutes=1)
    for lanes in 64, 256:
        settings = {"lanes": lanes, "search": "puct", "simulations": 50, "moves": 8}
        loops = {kind: kind(GAME_2048, **settings).self_play for kind in (WithMctx, agents.MuZero)}
        episodes = jax.tree.map(lambda x, lanes=lanes: np.array(x[:lanes]), state.episodes)
        inputs = jax.device_put((state.params, jax.random.key(0), episodes))
        results = race(loops, *inputs, seconds=8).values()
        speeds = (figure(8 * lanes / result.seconds) for result in results)
        table.row(lanes, *speeds, ratio(*results), compile_times(*results))


if __name__ == "__main__":
    use_every_core()
    sections = [n_tuple, muzero_on_cartpole, search_during_training, muzero_on_2048, self_play]
    main(__doc__, sections, checkpoint="a run of `branchax train 2048 --agent muzero`")
