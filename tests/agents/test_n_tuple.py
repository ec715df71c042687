import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import branchax as bx
from branchax import agents, storage
from branchax._base import store
from branchax.agents import checkpoints, pig
from branchax.agents.devices import SHARED, SPLIT, lane_mesh, sharded
from branchax.agents.games.planning import Planner
from branchax.agents.n_tuple import self_play, tables
from tests.support import assert_close, integers, normal


@functools.cache
def expectimax(left, pot, choose):
    if not left:
        return 0
    bank = pot + expectimax(left - 1, 0, choose)
    if pot >= 30:
        return bank
    pots = [0, *range(pot + 2, pot + 7)]
    return choose([bank, np.mean([expectimax(left - 1, each, choose) for each in pots])])


def test_pigs_exact_scores():
    assert pig.expected_score() == pytest.approx(expectimax(20, 0, max))
    assert pig.expected_score(0.5) == pytest.approx(expectimax(20, 0, np.mean))


def test_pig_is_played_as_it_is_solved():
    def hold_at_15(key, states, subtree):
        return (states[:, 1] < 15).astype(int), None

    scores = agents.scores(agents.PIG, hold_at_15, 20_001)
    assert len(scores) == 20_001
    assert scores.mean() == pytest.approx(pig.expected_score(np.arange(36) < 15), abs=0.4)


def test_it_learns_pig():
    agent = agents.NTuple(agents.PIG, lanes=64, moves=8192)
    state = agent.placed(jax.jit(agent.init)(jax.random.key(0)))
    assert pig.skill(agent.player(state, 0)) < 0.5
    for _ in range(3):
        state, _ = agent.round(state)
    assert pig.skill(agent.player(state, 0)) > 0.98
    assert pig.skill(agent.player(state, 30)) > 0.95


class Line(agents.Game):
    """Five steps pay 1 each. Half of the episodes meet a time limit after the first three."""

    num_actions, num_outcomes, num_patterns = 1, 1, 6

    def reset(self, key, count):
        return jnp.zeros(count, int), jnp.where(jax.random.bernoulli(key, shape=(count,)), 3, 5)

    def legal_actions(self, states):
        return (states[0] < states[1])[:, None]

    def is_truncated(self, states):
        return (states[0] == 3) & (states[1] == 3)

    def observe(self, states):
        return states[0][:, None] * 1.0

    def act(self, states, actions):
        return (states[0] + 1, states[1]), jnp.ones(len(actions))

    def outcome_logits(self, afterstates):
        return jnp.zeros((len(afterstates[0]), 1))

    def resolve(self, afterstates, outcomes):
        return afterstates

    def patterns(self, afterstates):  # Alike in every table, which is the likeliest to diverge.
        return jnp.tile(afterstates[0][:, None, None], (1, 2, 4))


@bx.kernels("never")
def test_a_time_limit_is_no_end_and_a_large_batch_converges():
    agent = agents.NTuple(Line(), lanes=512, moves=640, learning_rate=1, exploration=0)
    state, metrics = agent.round(agent.placed(jax.jit(agent.init)(jax.random.key(0))))
    np.testing.assert_allclose(2 * np.sum(state.weights, 0)[1:], [4, 3, 2, 1, 0], atol=0.01)
    assert metrics["total_score"] / metrics["episodes"] == pytest.approx(4, abs=0.02)
    assert metrics["episodes"] == pytest.approx(512 * 640 / 5, rel=0.01)


@bx.kernels("never")
def test_the_search_takes_a_time_limit_for_no_end():
    planner = Planner(Line(), lambda afterstates: 5.0 - afterstates[0])
    states = jnp.array([2, 2]), jnp.array([3, 5])
    summary = jax.jit(lambda key: planner.search(key, states, 8).search_tree.summary())
    np.testing.assert_allclose(summary(jax.random.key(0)).qvalues, 3)


def test_returns_follow_the_definition():
    reward, has_return, is_greedy = normal(0, 9), np.arange(9) < 7, np.arange(9) != 3
    best, expected = normal(1, 9) * has_return, [0.0]
    for t in reversed(range(9)):
        follows = has_return[t] and is_greedy[t]
        expected.insert(0, 0.7 * best[t] + 0.3 * (reward[t] + expected[0]) if follows else best[t])
    steps = self_play.Record(None, None, reward, best, is_greedy, has_return)
    returns = self_play.lambda_returns(jax.tree.map(lambda x: jnp.array(x)[None], steps), 0.3)
    np.testing.assert_allclose(returns[0], expected[:-1], atol=1e-6)


def test_a_step_on_two_devices_follows_the_definition():
    indices, is_used = np.array(integers(0, 40, 48, 2), np.uint32), np.arange(48) % 5 > 0
    errors = np.array(normal(1, 48)) * is_used
    weights, sums = np.array(normal(2, 40)), np.abs(np.array(normal(3, 40, 2))).cumsum(axis=1)
    sums[:9] = 0
    specs, step = (
        (SHARED, SPLIT, SPLIT, SPLIT),
        functools.partial(tables.learn, rate=0.8, total_rate=1.5),
    )
    learn = jax.jit(sharded(step, lane_mesh(jax.devices()), specs, SHARED))
    learned = learn(tables.Tables(weights.reshape(2, 20), sums), indices, errors, is_used)

    counts = np.bincount(indices[is_used].ravel(), minlength=40)
    coherence = np.array([total / size if size else 1 for total, size in sums])
    rates = np.minimum(0.8 * coherence, 1.5 / np.maximum(counts, 1))
    weights, sums = weights.copy(), sums.copy()
    for sample in np.flatnonzero(is_used):
        for index in indices[sample]:
            weights[index] += rates[index] * errors[sample] / 2
            sums[index] += [errors[sample], abs(errors[sample])] if sample % 3 == 0 else 0
    assert_close(learned, tables.Tables(weights.reshape(2, 20), sums))


def test_patterns_and_tables_out_of_range():
    weights, patterns = jnp.arange(6.0).reshape(2, 3), jnp.array([[[2, 1]], [[3, 0]], [[0, -1]]])
    values = jax.jit(lambda: tables.value(weights, tables.select(weights, patterns)))()
    np.testing.assert_array_equal(values, [6, np.nan, np.nan])
    with pytest.raises(ValueError, match="limit of 2,147,483,647 weights"):
        tables.Tables.zeros(4, 2**29)


def test_version_1_keeps_the_values_of_2048s_tuples_of_5_cells(tmp_path, monkeypatch):
    weights = np.random.default_rng(0).random((4, 16**5), np.float32)
    boards = np.array(integers(0, 16, 3, 16), np.int8)
    episodes = {"states": boards, "scores": np.zeros(3, np.float32)}
    old = {"weights": weights, "episodes": episodes, "key": jax.random.key(0)}
    run = {"game": "Game2048", "agent": "n-tuple", "settings": {"lanes": 3}, "seed": 0}
    monkeypatch.setitem(store.VERSIONS, "run", 1)
    path = tmp_path / "round-0.safetensors"
    storage.save(path, old | {"num_steps": np.float32(0)}, kind="run", details=run)
    _, state = checkpoints.load(tmp_path, agents.GAME_2048)

    cells = [[0, 1, 2, 3, 4], [4, 5, 6, 7, 8], [0, 1, 2, 4, 5], [4, 5, 6, 8, 9]]
    for board, patterns in zip(boards.reshape(3, 4, 4), agents.GAME_2048.patterns(boards)):
        views = [np.rot90(b, turns).ravel() for b in (board, board.T) for turns in range(4)]
        expected = weights[range(4), np.array(views)[:, cells] @ 16 ** np.arange(5)].sum()
        assert state.weights[range(4), np.array(patterns)].sum() == pytest.approx(expected)


def test_2048s_patterns_are_the_same_for_every_symmetry():
    board = np.array([[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11], [12, 13, 14, 17]], np.int8)
    boards = np.array([np.rot90(b, turns).ravel() for b in (board, board.T) for turns in range(4)])
    patterns = np.sort(agents.GAME_2048.patterns(boards), axis=1)
    assert (patterns == patterns[0]).all() and 0x543210 in patterns[0, :, 0]
    assert len(np.unique(patterns)) == 32 and patterns.max() < agents.GAME_2048.num_patterns
