import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from branchax import agents
from branchax.agents import pig
from branchax.agents.n_tuple import agent as n_tuple
from tests.support import integers, normal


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


def test_returns_follow_the_definition():
    reward, is_real, is_greedy = normal(0, 9), np.arange(9) < 7, np.arange(9) != 3
    best, expected = normal(1, 9) * is_real, [0.0]
    for t in reversed(range(9)):
        follows = is_real[t] and is_greedy[t]
        expected.insert(0, 0.7 * best[t] + 0.3 * (reward[t] + expected[0]) if follows else best[t])
    moves = n_tuple._Move(None, reward, best, jnp.array(is_real), is_greedy)
    returns = agents.NTuple(agents.PIG, trace=0.3)._returns(moves)
    np.testing.assert_allclose(returns, expected[:-1], atol=1e-6)


def test_lanes_that_share_their_weights_do_not_overshoot():
    patterns = jnp.broadcast_to(integers(0, 3, 8, 4), (512, 8, 4))
    lesson = patterns, jnp.ones(512), jnp.ones(512, bool)
    weights, _ = jax.jit(n_tuple._learn)(1.0, jnp.zeros((4, 3)), lesson)
    assert n_tuple._value(weights, patterns[0]) == pytest.approx(1, abs=1e-4)


def test_2048s_patterns_are_the_same_for_every_symmetry():
    board = np.array([[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11], [12, 13, 14, 17]], np.int8)
    boards = np.array([np.rot90(b, turns).ravel() for b in (board, board.T) for turns in range(4)])
    patterns = np.sort(agents.GAME_2048.patterns(boards), axis=1)
    assert (patterns == patterns[0]).all() and 0x43210 in patterns[0, :, 0]
    assert len(np.unique(patterns)) == 32 and patterns.max() < agents.GAME_2048.num_patterns
