"""The cases that `benchmarks.gpu` runs: the other benchmarks' workloads, at sizes for a card.

Each case gets a process of its own, so it may change JAX's settings. Each imports its own workload,
so that a missing peer costs only the cases that need it.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import branchax as bx

PEERS = {"diffrax", "mctx", "numpyro", "pgx"}
FLOOR = "floor"


class Case(NamedTuple):
    """Functions of the same arguments. The first is the reference, and the riskiest come last.

    One that is named `FLOOR` does only the work that none can avoid, so its result is not compared.
    """

    contenders: dict[str, Callable]
    args: tuple
    tolerance: float = 1e-2  # For the mean difference from the reference, over its mean size.
    compared: Callable = lambda output: output


def with_kernels(mode, fun):
    def call(*args):
        with bx.kernels(mode):
            return fun(*args)

    return call


def search_case(ours, peers, floor, args, paths):
    from tests.mcts.toys import on_path

    contenders = {**peers, "plain": on_path("plain")(ours), FLOOR: floor, "ours": ours}
    contenders |= {path: on_path(path)(ours) for path in paths}
    # With a GPU's 10-bit products, a close choice can go either way, and the lane's tree with it.
    return Case(contenders, args, tolerance=0.1, compared=lambda output: output[1])


def search(policy, lanes, actions, simulations, width=64, hidden_layers=1):
    import mctx

    from benchmarks.search import Workload
    from branchax import mcts

    workload = Workload(policy.split()[0], lanes, actions, simulations, width, hidden_layers)
    library, peers = mcts, {"mctx": partial(workload.act, mctx)}
    if policy == "stochastic Gumbel":  # mctx has no such policy.
        swapped = {"stochastic_muzero_policy": mcts.stochastic_gumbel_muzero_policy}
        library, peers = SimpleNamespace(**vars(mcts) | swapped), {}
    # In one kernel each lane reads all the weights, which would take seconds for a large network.
    paths = ["steps", "whole"] if width <= 256 else ["steps"]
    ours = partial(workload.act, library)
    return search_case(ours, peers, workload.network_alone, workload.inputs(), paths)


def parallel_leaves(policy, simulations, leaves, width):
    """One game. The case of `search` with the same sizes evaluates its leaves one by one."""
    from benchmarks.search import Workload
    from branchax import mcts

    workload = Workload(policy, 1, 7, simulations, width, hidden_layers=3)
    ours = partial(workload.act, mcts, parallel_leaves=leaves)
    return search_case(ours, {}, workload.network_in_batches(leaves), workload.inputs(), paths=[])


def alphazero(game, lanes, simulations, blocks, channels):
    import mctx

    from benchmarks.alphazero import Workload
    from branchax import mcts

    workload = Workload(game, lanes, simulations, blocks, channels)
    ours, peers = partial(workload.act, mcts), {"mctx": partial(workload.act, mctx)}
    return search_case(ours, peers, workload.model_alone, workload.inputs(), paths=[])


def switch(result, lanes, branches, width, first_share=None):
    """The index is uniform, unless the first branch is given a share of the lanes."""
    from benchmarks.switch import differentiated, inputs, one_branch, ours, select

    contenders = {"select": select, FLOOR: one_branch, "ours": ours}
    if result == "gradient":
        contenders = {name: differentiated(fun) for name, fun in contenders.items()}
    shares = (
        first_share and np.r_[first_share, [(1 - first_share) / (branches - 1)] * (branches - 1)]
    )
    return Case(contenders, inputs(branches, width, shares, lanes), tolerance=0.05)


def vmap_case(program, *args):
    ours = partial(program, bx.vmap)
    contenders = {"jax.vmap": partial(program, jax.vmap), "ours": ours}
    paths = {"plain": with_kernels("never", ours), "one kernel": with_kernels("always", ours)}
    return Case({**contenders, **paths}, args)


def vmap_loop(side):
    """Mandelbrot's set on a square of points."""
    from benchmarks.vmap import escape_time, mapping

    x, y = jnp.meshgrid(jnp.linspace(-2, 1, side), jnp.linspace(-1.5, 1.5, side))
    return vmap_case(mapping(escape_time), x.ravel(), y.ravel())


def vmap_newton(lanes):
    """Newton's method in three unknowns, with a linear solve in each iteration."""
    from benchmarks.vmap import mapping, newton, newton_targets

    return vmap_case(mapping(newton), newton_targets(lanes))


def vmap_resets(game, lanes):
    import pgx

    from benchmarks.vmap import random_step, rollout

    env, keys = pgx.make(game), jax.random.split(jax.random.PRNGKey(0), lanes)
    return vmap_case(rollout(random_step(env), 32), jax.jit(jax.vmap(env.init))(keys), keys)


def scan(operator, result, length, width, batch=0):
    """The floor moves the scan's bytes once. `lax.scan` takes a launch or more for each element."""
    from benchmarks.scan import differentiated, product_case, recurrence_case, under_vmap

    # With 10 bits, nothing would be left of a long product.
    jax.config.update("jax_default_matmul_precision", "highest")
    case = (product_case if operator == "product" else recurrence_case)(length, width)
    _, funs, elems = under_vmap(case, batch) if batch else case
    contenders = {
        "lax.associative_scan": funs["stock"],
        **({"lax.scan": funs["loop"]} if length <= 4096 else {}),
        FLOOR: lambda elems: -sum(jax.tree.leaves(elems)),
        "plain": with_kernels("never", funs["ours"]),
        **({"recurrence": funs["recurrence"]} if operator == "affine" else {}),
        "ours": funs["ours"],
    }
    if result == "gradient":
        contenders = {name: differentiated(fun) for name, fun in contenders.items()}
    return Case(contenders, (elems,))


def ode(problem, result, lanes):
    """Solves in float64 at equal tolerances. Each lane has its own rates."""
    jax.config.update("jax_enable_x64", True)
    from benchmarks.ode import batch_of

    ours, peer, num_rates = batch_of(problem, result == "gradient")
    contenders = {"Diffrax": peer, "plain": with_kernels("never", ours), "ours": ours}
    scales = np.random.default_rng(0).uniform(0.8, 1.25, (lanes, num_rates))
    return Case({name: jax.vmap(fun) for name, fun in contenders.items()}, (scales,))


def indicators(result, rows):
    from benchmarks.indicators import dense_product, differentiated, inputs, one_gather

    contenders = {"one_hot": dense_product, "one gather": one_gather, "ours": bx.indicator_dot}
    if result == "gradient":
        contenders = {name: differentiated(fun) for name, fun in contenders.items()}
    x, weights = inputs()
    return Case(contenders, (x[:rows], weights))


def circuits(structure, query, rows, variables, latents):
    """Waves of layers, against one layer an iteration. The peers are not in JAX."""
    from benchmarks.circuit_launches import QUERIES, layer_by_layer, workload

    contenders = {"layer by layer": layer_by_layer(QUERIES[query]), "ours": QUERIES[query]}
    return Case(contenders, workload(structure, rows, variables, latents))


# In order of importance. On 16 cores these make two rounds, of which the searches are the first.
FULL = {
    search: [
        ("stochastic", 128, 4, 50),
        ("MuZero", 128, 4, 50),
        ("Gumbel", 128, 4, 200),
        # 275 GFLOP a call, chosen to take about 1 ms on an H100.
        *((policy, 8192, 4, 50, 2048, 3) for policy in ("stochastic", "MuZero", "Gumbel")),
        ("stochastic", 1024, 4, 200),
        ("stochastic Gumbel", 1024, 4, 50),
        ("MuZero", 1024, 82, 100),
        ("Gumbel", 1024, 82, 32),
        ("MuZero", 1, 362, 200),
        ("MuZero", 16384, 4, 50),
        ("MuZero", 1024, 4, 50, 256, 1),
        ("stochastic", 4096, 4, 50, 512, 3),
        ("MuZero", 1, 7, 800, 1024, 3),
    ],
    parallel_leaves: [("MuZero", 800, 32, 1024)],
    alphazero: [("go_9x9", 1024, 32, 6, 128), ("connect_four", 256, 128, 3, 64)],
    switch: [
        ("value", 1024, 8, 256),
        ("value", 16384, 8, 1024),
        ("gradient", 16384, 8, 1024),
        ("value", 16384, 8, 1024, 0.8),
        ("value", 16384, 32, 1024),
    ],
    vmap_loop: [(128,), (1024,)],
    vmap_newton: [(262_144,)],
    vmap_resets: [(game, 8192) for game in ("sparrow_mahjong", "2048", "backgammon", "go_9x9")],
    scan: [
        *(("affine", result, 4096, 8192) for result in ("value", "gradient")),
        *(("product", result, 500, 3) for result in ("value", "gradient")),
        ("product", "value", 500, 8, 64),
        ("product", "value", 100_000, 3),
        ("affine", "value", 4096, 256),
        ("affine", "value", 1_000_000, 1),
    ],
    ode: [
        ("SIR", "gradient", 1024),
        ("Lorenz", "value", 524_288),
        ("Robertson", "value", 100_000),
        ("Robertson", "gradient", 1024),
    ],
    indicators: [("value", 60_000), ("gradient", 60_000)],
    circuits: [
        ("Chow-Liu", "log_prob", 512, 180, 32),
        ("Chow-Liu", "EM", 512, 180, 256),
        ("RAT-SPN", "log_prob", 16384, 180, 16),
    ],
}
TINY = {
    search: [("stochastic", 4, 4, 6, 8), ("stochastic Gumbel", 4, 4, 6, 8)],
    parallel_leaves: [("Gumbel", 8, 4, 8)],
    alphazero: [("tic_tac_toe", 4, 4, 1, 4)],
    switch: [("gradient", 64, 2, 16)],
    vmap_loop: [(8,)],
    vmap_newton: [(8,)],
    vmap_resets: [("tic_tac_toe", 8)],
    scan: [("affine", "value", 64, 4)],
    ode: [("SIR", "value", 4)],
    indicators: [("gradient", 64)],
    circuits: [("Chow-Liu", "log_prob", 64, 6, 4)],
}
