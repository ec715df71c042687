"""Matches between two players, and the baselines."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from branchax import agents
from tests.agents.two_player_games import NIM, Nim


def takes(count):
    return lambda key, states, subtree: (jnp.full(len(states[0]), count - 1), None)


def by_the_rules(first, second, pile):
    """Returns whether the first player takes the last stone of Nim."""
    mover, counts = 0, (first, second)
    while (pile := pile - counts[mover]) > 0:
        mover ^= counts[mover] != 3
    return mover == 0


@pytest.mark.parametrize(("ours", "theirs"), [(1, 2), (3, 1)])
def test_sides_alternate_and_each_player_makes_its_own_moves(ours, theirs):
    start, *_, end = agents.play_match(NIM, takes(ours), takes(theirs), 13, seed=1)
    piles = start.boards[0]
    assert len(set(piles)) > 2 and (piles[:-1:2] == piles[1::2]).all()
    won = [
        not by_the_rules(theirs, ours, pile) if game % 2 else by_the_rules(ours, theirs, pile)
        for game, pile in enumerate(piles)
    ]
    assert end.scores.tolist() == np.where(won, 1, -1).tolist()
    assert agents.MatchResult.of(end.scores) == (sum(won), 0, 13 - sum(won))


def test_equal_players_share_each_pair_even_if_its_opening_ends_it():
    start, *_, end = agents.play_match(NIM, takes(1), takes(1), 40, opening_moves=3)
    assert start.finished.any() and not start.finished.all() and start.moves.max() == 3
    assert (end.scores[::2] == -end.scores[1::2]).all() and end.scores.all()


def test_the_elo_error_is_the_spread_over_repeated_matches():
    counts = np.random.default_rng(0).multinomial(200, [0.6, 0.3, 0.1], 1000)
    results = [agents.MatchResult(*row) for row in counts.tolist()]
    elos, errors = np.transpose([(result.elo, result.elo_error) for result in results])
    assert elos.mean() == pytest.approx(400 * math.log10(3), abs=3)
    assert errors.mean() == pytest.approx(elos.std(), rel=0.08)


@pytest.mark.parametrize(("wins", "losses"), [(8, 0), (99, 1), (3, 97)])
def test_without_draws_the_error_is_that_of_a_log_odds(wins, losses):
    expected = 400 / math.log(10) * math.sqrt(1 / (wins + 0.5) + 1 / (losses + 0.5))
    assert agents.MatchResult(wins, 0, losses).elo_error == pytest.approx(expected)


@pytest.mark.parametrize("counts", [(1, 0, 0), (0, 0, 50), (0, 9, 0), (0, 0, 0)])
def test_a_one_sided_match_has_a_finite_elo_and_an_error(counts):
    result = agents.MatchResult(*counts)
    assert np.sign(result.elo) == np.sign(counts[0] - counts[2]) and abs(result.elo) < 1000
    assert 0 < result.elo_error < 1000


def plain_uct(pile, num_simulations, rng):
    """Returns the action that a textbook UCT chooses in Nim."""

    def simulate(node, pile):
        """Returns the result for the player to move. A node is [visits, total, children]."""
        if pile <= 0:
            return -1
        if node is None:
            return moved(None, pile, rng.randrange(3))
        children = node[2]
        if untried := [action for action in range(3) if action not in children]:
            action = rng.choice(untried)
            children[action], below = [0, 0, {}], None
        else:
            bound = lambda n, total, _: total / n + math.sqrt(2 * math.log(node[0]) / n)  # noqa: E731
            action = max(children, key=lambda action: bound(*children[action]))
            below = children[action]
        result = moved(below, pile, action)
        children[action][0] += 1
        children[action][1] += result
        return result

    def moved(node, pile, action):
        keeps_turn = action == 2 and pile > 3
        return simulate(node, pile - action - 1) * (1 if keeps_turn else -1)

    root = [1, 0, {}]
    for _ in range(num_simulations):
        simulate(root, pile)
        root[0] += 1
    return max(root[2], key=lambda action: (root[2][action][0], rng.random()))


def test_uct_chooses_as_a_plain_one_does():
    count, rng = 1000, random.Random(0)
    states = jnp.repeat(jnp.array([8, 11]), count), jnp.ones(2 * count, int)
    actions, _ = jax.jit(agents.uct_player(NIM, 24))(jax.random.key(0), states, None)
    plain = [plain_uct(pile, 24, rng) for pile in states[0].tolist()]
    ours, theirs = (np.eye(3)[np.reshape(x, (2, count))].mean(axis=1) for x in (actions, plain))
    assert abs(theirs - 1 / 3).max() > 0.15
    np.testing.assert_allclose(ours, theirs, atol=0.06)


def test_what_cannot_be_played_fairly_is_refused():
    class Hidden(Nim):
        has_hidden_information = True

    with pytest.raises(ValueError, match="UCT cannot play Hidden: it has hidden information"):
        agents.uct_player(Hidden())
    with pytest.raises(ValueError, match="one player"):
        agents.match(agents.PIG, takes(1), takes(1), 2)
    with pytest.raises(ValueError, match=r"two players, so play it with agents\.match"):
        agents.scores(NIM, takes(1), 2)
