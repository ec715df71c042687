import jax
import jax.numpy as jnp
import numpy as np
import pytest

from branchax import agents
from branchax.agents.muzero import bins, replay
from tests.agents.worlds import SMALL_MUZERO, Doors
from tests.support import normal

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    "settings",  # The second starts with a range that is far too narrow for the prize of 1.
    [{}, {"outcomes": "true", "search": "puct", "simulations": 24, "max_value": 0.05}],
)
def test_it_learns_a_model_of_chance(settings):
    agent = agents.MuZero(Doors(), **SMALL_MUZERO | settings, exploration=0.4)
    state = agent.placed(jax.jit(agent.init)(KEY))
    for _ in range(50):  # About twice what PUCT needs to start going on.
        # XLA's CPU collectives can deadlock when more than 32 calls are queued.
        state, metrics = jax.block_until_ready(agent.round(state))
    assert metrics["episodes"] < 0.7 * agent.moves_per_round, "it mostly goes on"
    assert (metrics["lowest_return"], metrics["highest_return"]) == pytest.approx((0, 1), abs=0.2)

    @jax.jit
    def imagine(params):
        """Goes on, meets each code, and names each side."""
        model, ids = agent.model(params), jnp.arange(4)
        root = model.root(agent.env.observe(agent.env.reset(KEY, 4)))
        chance, afterstates = model.act(None, KEY, jnp.ones(4, int), root.embedding)
        _, states = model.resolve(None, KEY, ids // 2, afterstates)
        last, afterstates = model.act(None, KEY, 1 + ids % 2, states)
        rewards = model.resolve(None, KEY, last.chance_logits.argmax(1), afterstates)[0].reward
        return jax.nn.softmax(chance.chance_logits[0]), rewards.reshape(2, 2)

    chances, rewards = jax.device_get(imagine(state.params))
    np.testing.assert_allclose(chances, 0.5, atol=0.2)
    assert sorted(rewards.argmax(axis=1)) == [0, 1] and (rewards.max(axis=1) > 0.85).all()


def test_bins_are_even_after_the_transform_and_keep_the_mean():
    grid, targets = bins.Bins.between(-50, 4000, 21), jnp.array([-50, -3, 0, 0.1, 700, 4000])
    x = np.float64(grid.centres)
    np.testing.assert_allclose(
        np.diff(np.sign(x) * (np.sqrt(abs(x) + 1) - 1) + x / 1000, 2), 0, atol=1e-4
    )
    assert x[[0, -1]].tolist() == [-50, 4000]
    places = grid.places(targets)
    shares = 1 / 21 - jax.grad(lambda logits: bins.loss(logits, places).sum())(jnp.zeros((6, 21)))
    assert ((shares > 1e-5).sum(axis=1) <= 2).all()
    np.testing.assert_allclose(shares @ x, targets, atol=0.01)


@pytest.mark.parametrize(("low", "high"), [(0, 1001), (-3000, 5), (-2000, 20_000)])
def test_a_layer_predicts_alike_on_wider_bins(low, high):
    @jax.jit
    def means(low, high):
        grid = bins.Bins.between(-1000, 1000, 64)
        wider = grid.widened(low, high)
        # For each one-hot input, a bell round one bin.
        weight = -((jnp.arange(64)[:, None] - jnp.array([5, 31, 45, 58])) ** 2) / 8
        moved, bias = grid.moved_layer(weight, jnp.zeros(64), wider)
        return grid.mean(weight.T), wider.mean(moved.T + bias), wider.covers(low, high)

    before, after, is_covered = means(low, high)
    np.testing.assert_allclose(after, before, rtol=0.03, atol=1)
    assert is_covered


def ring_of(is_last):
    times = jnp.arange(6)[None]
    states, weights = {"place": times % 3}, jnp.ones((1, 6, 3))
    return replay.Moves(
        states,
        times,
        None,
        1.0 + times,
        is_last,
        weights,
        jnp.full((1, 6), 10.0),
        times == 5,
        10.0 + times,
    )


def test_a_window_wraps_round_and_is_empty_after_the_end():
    ring = ring_of(jnp.arange(6)[None] == 0)._replace(values=jnp.full((1, 6), 7.0))
    trajectory, targets = replay.lessons(Doors(), ring, jnp.array([5]), unroll=3)
    assert trajectory.actions.tolist() == [[5, 0, 1]]
    assert trajectory.observations[0].sum(axis=1).tolist() == [1, 1, 0, 0]
    assert targets["reward"].tolist() == [[6, 1, 0]]
    assert targets["value"].tolist() == [[7, 10, 0, 0]], "the first move was random"
    assert np.isnan(targets["policy"][0, :, 0]).tolist() == [False, False, True, True]


@pytest.mark.parametrize(("num_moves", "whole"), [(4, [0, 1]), (9, [0, 3, 4, 5])])
def test_whole_windows_are_drawn_by_priority_and_weighted_back(num_moves, whole):
    places, weights = replay.draw(KEY, ring_of(None), num_moves, 2, 0.5, (20_000,))
    priorities = np.sqrt(np.array(whole) + np.mean(whole) / 10)
    counts, totals = np.bincount(places, minlength=6), np.bincount(places, weights, minlength=6)
    assert np.flatnonzero(counts).tolist() == whole
    np.testing.assert_allclose(counts[whole] / 20_000, priorities / priorities.sum(), atol=0.01)
    np.testing.assert_allclose(totals[whole] / totals.sum(), 1 / len(whole), atol=0.02)


def test_returns_follow_the_definition():
    rewards, values, times = normal(0, 8), normal(1, 9), jnp.arange(8)
    expected = [values[-1]]
    for t in reversed(range(8)):
        future = values[t + 1] if t + 1 == 6 else 0.6 * values[t + 1] + 0.4 * expected[0]
        expected.insert(0, rewards[t] + 0.9 * future * (t != 3))
    agent = agents.MuZero(Doors(), **SMALL_MUZERO, discount=0.9, trace=0.4)
    moves = ring_of(times == 3)._replace(rewards=rewards, values=values[:-1], is_random=times == 6)
    np.testing.assert_allclose(agent._returns(moves, values[-1]), expected[:-1], atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({}, {"lanes": 0}, "lanes must be at least 1"),
        ({}, {"lane": 1}, "no setting lane; it has lanes"),
        ({}, {"unroll": 32}, "unroll must be below moves"),
        ({"settings": {"MuZero": {}}}, {}, "spell 'MuZero' as 'muzero'"),
        ({}, {"min_value": 1}, "with 0 from one to the other"),
        ({"num_actions": 2}, {}, r"legal_actions must give bool\[3, 2\]; got bool\[3, 3\]"),
        ({"num_outcomes": None}, {}, "Mine.num_outcomes must be an integer"),
        ({"observe": lambda self, x: x["place"]}, {}, r"observe must give int32\[3, 1\]"),
        ({"step": lambda self, key, x, a: (x, a)}, {}, "step must return a Step"),
        (
            {"step": lambda self, key, x, a: agents.Step({"place": a / 2}, a)},
            {},
            r"as reset does, must give int32",
        ),
        (
            {"step": lambda self, key, x, a: agents.Step(x, a)},
            {"outcomes": "true"},
            "no true outcomes",
        ),
    ],
)
def test_bad_input(changes, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        agent = agents.MuZero(type("Mine", (Doors,), changes)(), **{"width": 16} | settings)
        jax.eval_shape(agent.init, KEY)
