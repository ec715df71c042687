"""How well the search plays: parallel leaves and proofs against exact play, and a match."""

import functools
import time

import jax
import jax.numpy as jnp
import mctx
import numpy as np
import pgx
from jax import lax

import branchax as bx
from benchmarks.harness import Table, figure, main, milliseconds, race, ratio
from benchmarks.search import Workload
from branchax import mcts
from branchax.agents import MatchResult
from tests.mcts import solved

CONNECT_FOUR = pgx.make("connect_four")


def blunders(policy, simulations, games, **options):
    """Returns whether each move is a blunder, in games given with the positions to play."""
    search = functools.partial(solved.search, policy, simulations, **options)
    act = jax.jit(lambda table, states: search(table, states).action)
    return np.concatenate([table.blunders(states, act(table, states)) for table, states in games])


def tic_tac_toe():
    return [(solved.tic_tac_toe(), solved.tic_tac_toe().positions_that_matter())]


def random_trees():
    """Tic-tac-toe has no priors, and it is sharp ones that make walks collide."""
    trees = [solved.random_tree(4, 10, noise, seed) for noise in (0.5, 1) for seed in range(3)]
    return [(tree, tree.positions_that_matter()[:500]) for tree in trees]


def parallel_leaves():
    columns = "mctx ms", "one by one ms", "32 leaves ms", "speed-up", "the network in 32s, ms"
    table = Table("Parallel leaves", "policy, lanes x actions, simulations", *columns, "128 leaves")
    for policy in "MuZero", "Gumbel":
        workload = Workload(policy, 1, 7, 800, width=1024, hidden_layers=3)
        ours = {n: functools.partial(workload.act, mcts, parallel_leaves=n) for n in (1, 32, 128)}
        others = {
            "mctx": functools.partial(workload.act, mctx),
            "network": workload.network_in_batches(32),
        }
        one, many, most, theirs, floor = race(ours | others, *workload.inputs(), seconds=6).values()
        times = map(milliseconds, (theirs, one, many))
        table.row(workload, *times, ratio(one, many), milliseconds(floor), ratio(one, most))


def accuracy():
    columns = "game", "simulations", "option", "best moves without", "with", "change in points"
    table = Table("Moves against exact play", "policy", *columns)
    cases = [
        ("tic-tac-toe", tic_tac_toe(), 200, "prove", True),
        ("tic-tac-toe", tic_tac_toe(), 800, "parallel_leaves", 32),
        ("random trees", random_trees(), 800, "parallel_leaves", 32),
    ]
    for game, games, simulations, option, value in cases:
        for name, policy in solved.POLICIES.items():
            before = blunders(policy, simulations, games)
            after = blunders(policy, simulations, games, **{option: value})
            change = 100 * (before.astype(float) - after)
            error = change.std(ddof=1) / np.sqrt(len(change))
            shares = (f"{1 - each.mean():.2%}" for each in (before, after))
            cells = game, simulations, f"`{option}={value}`", *shares
            table.row(name, *cells, f"{change.mean():+.2f} ± {error:.2f}")


def random_move(key, state):
    return CONNECT_FOUR.step(state, jax.random.categorical(key, jnp.log(state.legal_action_mask)))


def rollout(key, state):
    """Plays one game to its end at random, and returns the reward of the player to move."""

    def move(carry):
        key, state = carry
        key, move_key = jax.random.split(key)
        return key, random_move(move_key, state)

    _, end = lax.while_loop(lambda carry: ~carry[1].terminated, move, (key, state))
    return jnp.where(state.terminated, 0, end.rewards[state.current_player])


def rollout_player(library, simulations, vmap=jax.vmap, **options):
    """Gumbel search with uniform priors and one rollout a leaf. `vmap` batches the rollouts."""

    def evaluate(keys, states):
        keys, rollout_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        logits = jnp.where(states.legal_action_mask, 0.0, jnp.finfo("f").min)
        return logits, vmap(rollout)(rollout_keys, states), (keys, states)

    def recurrent_fn(params, key, actions, embedding):
        keys, before = embedding
        states = jax.vmap(CONNECT_FOUR.step)(before, actions)
        logits, value, embedding = evaluate(jax.vmap(jax.random.fold_in)(keys, actions), states)
        reward = jax.vmap(jnp.take)(states.rewards, before.current_player)
        fields = {"reward": reward, "discount": jnp.where(states.terminated, 0.0, -1.0)}
        return library.RecurrentFnOutput(prior_logits=logits, value=value, **fields), embedding

    @jax.jit
    def act(key, states):
        logits, value, embedding = evaluate(jax.random.split(key, len(states.rewards)), states)
        root = library.RootFnOutput(prior_logits=logits, value=value, embedding=embedding)
        arguments = None, key, root, recurrent_fn, simulations, ~states.legal_action_mask
        return library.gumbel_muzero_policy(*arguments, gumbel_scale=0.0, **options).action

    return act


def play(players, pairs, seed=0):
    """Plays both sides of random openings of two moves. Returns scores, and each side's time."""
    keys = jax.random.split(jax.random.key(seed), (3, pairs))
    start, step = jax.vmap(CONNECT_FOUR.init)(keys[0]), jax.jit(jax.vmap(CONNECT_FOUR.step))
    for move_keys in keys[1:]:
        start = jax.vmap(random_move)(move_keys, start)
    for player in players:
        player(keys[0, 0], start).block_until_ready()
    scores, seconds = np.zeros((2, pairs)), np.zeros(2)
    for first in 0, 1:
        states, seats = start, start.current_player ^ first
        for turn, key in enumerate(jax.random.split(keys[0, first], 40)):
            side, began = (first + turn) % 2, time.perf_counter()
            actions = players[side](key, states).block_until_ready()
            seconds[side] += time.perf_counter() - began
            states = step(states, actions)
            scores[first] += states.rewards[np.arange(pairs), seats]
    return scores.ravel(), seconds


def strength():
    """Ours gets the simulations that fit mctx's time in a trial match."""
    columns = (
        "simulations, ours / mctx",
        "seconds, ours / mctx",
        "won, drawn, lost",
        "points",
        "Elo",
    )
    table = Table("Connect Four against mctx", "ours", *columns)
    pairs, budget = 128, 64
    theirs = rollout_player(mctx, budget)
    contenders = {
        "the same call": {},
        "`prove=True`": {"prove": True},
        "and rollouts under `bx.vmap`": {"prove": True, "vmap": bx.vmap},
    }
    for label, options in contenders.items():
        simulations = budget
        for _ in range(2):
            seconds = play([rollout_player(mcts, simulations, **options), theirs], pairs, 1)[1]
            simulations = int(simulations * seconds[1] / seconds[0])
        scores, seconds = play([rollout_player(mcts, simulations, **options), theirs], pairs)
        result = MatchResult.of(scores)
        table.row(
            label,
            f"{simulations} / {budget}",
            " / ".join(map(figure, seconds)),
            ", ".join(map(str, result)),
            f"{result.points:.1%}",
            f"{result.elo:+.0f} ± {result.elo_error:.0f}",
        )


if __name__ == "__main__":
    main(__doc__, [parallel_leaves, accuracy, strength])
