"""What the search adds to mctx's: more devices, very large trees, and subtree reuse."""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Table, figure, main, race
from benchmarks.search import HEADLINE, Workload
from branchax import mcts, use_every_core
from branchax.agents import GAME_2048, scores
from branchax.agents.devices import SHARED, SPLIT, lane_mesh, shard_key
from branchax.agents.games import player_2048


def seconds_on(cores, num_devices, workload):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    jax.config.update("jax_num_cpu_devices", num_devices)
    mesh, specs = lane_mesh(jax.devices()), (SHARED, SHARED, SPLIT)

    def act(params, key, root):
        return workload.act(mcts, params, shard_key(key), root)

    inputs = jax.device_put(workload.inputs(), tuple(jax.NamedSharding(mesh, s) for s in specs))
    sharded = jax.shard_map(act, mesh=mesh, in_specs=specs, out_specs=SPLIT)
    return race({"ours": sharded}, *inputs, seconds=2)["ours"].seconds


def devices():
    """JAX fixes its devices when it starts, so each figure needs a process of its own."""
    columns = "1 core ms", "2 cores as 1 device ms", "2 devices ms", "over 1 core"
    table = Table("Lanes split over devices", "policy, lanes x actions, simulations", *columns)
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for workload in HEADLINE[0], Workload("stochastic", 512, 4, 50), HEADLINE[2]:
            times = list(pool.map(seconds_on, [1, 2, 2], [1, 1, 2], [workload] * 3))
            table.row(
                workload, *(figure(1e3 * t) for t in times), figure(times[0] / times[2]) + "x"
            )


def trivial(params, key, action, state):
    reward, flat = jnp.sin(7.0 * state + action), jnp.zeros((1, 4))
    fields = {"reward": params * reward, "discount": jnp.full(1, 0.9), "value": flat[:, 0]}
    return mcts.RecurrentFnOutput(prior_logits=flat, **fields), (4 * state + action + 1) % 1009


def large_tree():
    simulations = 100_000
    columns = "rewards", "s", "mean depth", "compile s", "peak MB"
    table = Table(f"One tree, 4 actions, {simulations:,} simulations", "policy", *columns)
    root = mcts.RootFnOutput(
        prior_logits=jnp.zeros((1, 4)), value=jnp.zeros(1), embedding=jnp.zeros(1, jnp.int32)
    )
    for policy, scale in (
        (mcts.muzero_policy, 0),
        (mcts.muzero_policy, 1),
        (mcts.gumbel_muzero_policy, 0),
    ):

        def search(scale, key, root, policy=policy):
            return policy(scale, key, root, trivial, simulations).search_tree.node_visits

        result = race({"ours": search}, float(scale), jax.random.key(0), root)["ours"]
        depth = np.asarray(result.output)[0, 1:].sum() / simulations
        numbers = result.seconds, depth, result.compile_seconds, result.peak_bytes / 1e6
        table.row(f"`{policy.__name__}`", "varied" if scale else "none", *map(figure, numbers))


def race_reuse(workload, moves=8):
    """Returns the seconds a move, with `max_nodes` at twice the simulations."""

    def fresh(params, key, root, subtree, reset):
        return subtree, workload.act(mcts, params, key, root)

    def reused(params, key, root, subtree, reset):
        options = {"subtree": subtree, "max_nodes": 2 * workload.simulations}
        output = workload.search(mcts, params, key, root, **options)
        played = [output.action, jnp.zeros_like(output.action)][: len(output.subtree.logits)]
        return output.subtree.after(*played, reset=reset), output.action_weights

    def game(move, reset, params, key, root, subtree, masks):
        turn = lambda subtree, key: move(params, key, root, subtree, masks[reset])  # noqa: E731
        return jax.lax.scan(turn, subtree, jax.random.split(key, moves))[1]

    masks = np.repeat([[False], [True]], workload.lanes, axis=1)
    subtree, _ = jax.jit(reused)(*workload.inputs(), None, masks[0])
    contenders = {
        "fresh": functools.partial(game, fresh, 0),
        "reset": functools.partial(game, reused, 1),
        "reused": functools.partial(game, reused, 0),
    }
    results = race(contenders, *workload.inputs(), subtree, masks, seconds=6).values()
    return [result.seconds / moves for result in results]


def reuse_cost():
    """A kept tree makes the paths deeper too, so "always reset" shows the mechanism alone."""
    columns = "fresh ms", "always reset ms", "extra", "reused ms", "extra"
    table = Table("A move in a scan of 8", "policy, lanes x actions, simulations", *columns)
    small = [Workload(policy, 128, 4, 50) for policy in ("stochastic", "MuZero", "Gumbel")]
    for workload in *small, *HEADLINE[2:4]:
        fresh, *others = race_reuse(workload)
        cells = [cell for t in others for cell in (figure(1e3 * t), f"{t / fresh - 1:.0%}")]
        table.row(workload, figure(1e3 * fresh), *cells)


def reuse_strength():
    games = 512
    table = Table(f"2048, {games} games", "simulations", "without reuse", "with reuse", "gain")
    for simulations in 16, 50:
        play = functools.partial(scores, GAME_2048, num_games=games)
        results = [play(player_2048.player(simulations, n)) for n in (None, 2 * simulations)]
        means, errors = np.mean(results, 1), np.std(results, 1, ddof=1) / np.sqrt(games)
        pairs = *zip(means, errors), (means[1] - means[0], np.hypot(*errors))
        table.row(simulations, *(f"{mean:,.0f} ± {error:,.0f}" for mean, error in pairs))


if __name__ == "__main__":
    use_every_core()
    main(__doc__, [devices, large_tree, reuse_cost, reuse_strength])
