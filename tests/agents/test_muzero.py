from pathlib import Path
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from branchax import agents, mcts
from branchax.agents import networks
from branchax.agents.muzero import bins, network, replay
from branchax.agents.muzero.agent import Params
from branchax.agents.muzero.network import Trajectory
from branchax.agents.muzero.search import policy_for
from tests.agents.worlds import SMALL_MUZERO, Doors
from tests.support import normal

KEY = jax.random.key(0)


class ScaledDoors(Doors):
    def __init__(self, unit):
        self.unit = unit

    def step(self, key, states, actions):
        step = super().step(key, states, actions)
        return step._replace(rewards=self.unit * step.rewards)


class Pictures(Doors):
    """It shows an image of bytes, and going on meets a time limit."""

    def observe(self, states):
        return jnp.tile(states["place"][:, None, None, None], (1, 9, 9, 2)).astype(jnp.uint8)

    def legal_actions(self, states):
        return super().legal_actions(states) & (states["place"] == 0)[:, None]

    def is_truncated(self, states):
        return (states["place"] == 1) | (states["place"] == 2)


@pytest.mark.parametrize(
    ("unit", "settings"),
    [(1e-4, {}), (1e4, {"outcomes": "true", "search": "puct", "simulations": 24})],
)
def test_it_learns_a_model_of_chance_whatever_the_unit_of_reward(unit, settings):
    agent = agents.MuZero(ScaledDoors(unit), **SMALL_MUZERO | settings, exploration=0.4)
    state = agent.placed(jax.jit(agent.init)(KEY))
    for _ in range(50):  # About twice what PUCT needs to start going on.
        # XLA's CPU collectives can deadlock when more than 32 calls are queued.
        state, metrics = jax.block_until_ready(agent.round(state))
    assert metrics["episodes"] < 0.7 * agent.moves_per_round, "it mostly goes on"
    assert metrics["highest_return"] == pytest.approx(unit, rel=0.2)

    @jax.jit
    def imagine(params):
        """Goes on, meets each code, and names each side."""
        model, ids = agent.model(params), jnp.arange(4)
        root = model.root(agent.env.observe(agent.env.reset(KEY, 4)))
        first, afterstates = model.act(None, KEY, jnp.ones(4, int), root.embedding)
        middle, states = model.resolve(None, KEY, ids // 2, afterstates)
        last, afterstates = model.act(None, KEY, 1 + ids % 2, states)
        end, _ = model.resolve(None, KEY, last.chance_logits.argmax(1), afterstates)
        return jax.nn.softmax(first.chance_logits[0]), middle, last.reward.reshape(2, 2), end

    chances, middle, rewards, end = jax.device_get(imagine(state.params))
    np.testing.assert_allclose(chances, 0.5, atol=0.2)
    assert sorted(rewards.argmax(axis=1)) == [0, 1]
    np.testing.assert_allclose(np.sort(rewards) / unit, [[0, 1]] * 2, atol=0.15)
    assert middle.invalid_actions.tolist() == [[True, False, False]] * 4
    assert not middle.reward.any(), "no code changes the reward"
    assert (middle.discount > 0.95).all() and (end.discount < 0.05).all()


def test_the_network_for_search_makes_the_same_transitions(monkeypatch):
    """On an ensemble with random weights, since a new network's zeros would hide a fault."""
    agent = agents.MuZero(Doors(), **SMALL_MUZERO | {"width": 3})  # Some layers are square.
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(agent.init, KEY).params
    ensemble = jax.tree.map(lambda x: rng.normal(size=(2, *x.shape)).astype(x.dtype), shapes)
    states, choices = rng.normal(size=(4, 3)).astype(np.float32), jnp.arange(4) % 2

    def transitions(model):
        _, afterstates = model.act(None, KEY, choices, states)
        return afterstates, model.resolve(None, KEY, choices, afterstates)[1]

    found = eqx.filter_vmap(transitions)(agent.model(ensemble))
    monkeypatch.setattr(network, "for_search", lambda unchanged: unchanged)
    expected = eqx.filter_vmap(transitions)(agent.model(ensemble))
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def test_a_wide_search_reaches_next_states_and_noise_does_not_overrule_the_prior():
    """Of 20 actions the prior prefers the first, and Q the second, by 0.001."""
    logits, zeros = -jnp.arange(20.0)[None], jnp.zeros(1)

    def act(params, key, action, state):
        fields = {"afterstate_value": zeros, "reward": 1e-3 * (action == 1)}
        return mcts.DecisionRecurrentFnOutput(chance_logits=zeros[None], **fields), state

    def resolve(params, key, outcome, state):
        fields = dict.fromkeys(("value", "reward", "discount"), zeros)
        return mcts.ChanceRecurrentFnOutput(action_logits=logits, **fields), state

    @jax.jit
    def search(value_error):
        budget = agents.MuZeroSettings().simulations
        policy, options = policy_for("gumbel", budget, value_error, explores=False)
        root = mcts.RootFnOutput(prior_logits=logits, value=zeros, embedding=())
        output = policy(None, KEY, root, act, resolve, budget, strategy="select", **options)
        return output.action[0], output.search_tree.embeddings.is_decision_node[0, 1:].sum()

    (unsure, next_states), (sure, _) = search(1.0), search(1e-4)
    assert (unsure, sure) == (0, 1) and next_states >= 2


@pytest.mark.parametrize("rule", ["gumbel", "puct"])
def test_a_player_leaves_its_policy_only_for_a_clear_gain(rule):
    """The prior likes an illegal door best, then barely prefers door 0. Door 1 pays a bit more."""
    gains, zeros = jnp.array([-0.2, 0.05, 0.2]), jnp.zeros(3)
    logits = jnp.tile(jnp.array([0.01, 0, 1]), (3, 1))

    def act(params, key, action, gain):
        fields = {"chance_logits": 0 * gain[:, None], "afterstate_value": 0 * gain}
        return mcts.DecisionRecurrentFnOutput(reward=gain * (action == 1) - 5, **fields), gain

    def resolve(params, key, outcome, gain):
        fields = dict.fromkeys(("value", "reward", "discount"), 0 * gain)
        return mcts.ChanceRecurrentFnOutput(action_logits=jnp.zeros((len(gain), 3)), **fields), gain

    class Stub(agents.MuZero):
        def model(self, params):
            root = mcts.RootFnOutput(prior_logits=logits, value=zeros - 5, embedding=gains)
            return SimpleNamespace(root=lambda seen: root, act=act, resolve=resolve)

    agent = Stub(Doors(), **SMALL_MUZERO, search=rule)
    params = Params(None, None, value_error=1.0)
    state, states = SimpleNamespace(params=params, average=None), agent.env.reset(KEY, 3)
    assert agent.search(params, KEY, states, 16, explores=False).action.tolist() == [0, 1, 1]
    assert agent.player(state, 16)(KEY, states, None)[0].tolist() == [0, 0, 1]
    assert agent.player(state, 0)(KEY, states, None)[0].tolist() == [0, 0, 0]


def test_a_time_limit_is_valued_and_an_end_is_not():
    class Stub(agents.MuZero):
        def search(self, params, key, states, budget, explores):
            summary = SimpleNamespace(visit_counts=jnp.ones((2, 3)), qvalues=jnp.ones((2, 3)))
            tree = SimpleNamespace(summary=lambda: summary)
            return mcts.PolicyOutput(
                action=jnp.arange(2), action_weights=jnp.ones((2, 3)), search_tree=tree
            )

        def _value(self, params, states):
            return jnp.where(states["place"] > 0, 10.0, 99.0)

    agent = Stub(Pictures(), lanes=2, moves=3, width=2, network="mlp", exploration=0, discount=0.5)
    episodes = agents.Episodes.start(agent.env, KEY, 2)
    _, moves, _ = jax.jit(agent.self_play)(None, KEY, episodes)
    np.testing.assert_allclose(moves.returns, [[0.7] * 3, [5] * 3])
    assert moves.is_last.all() and moves.is_truncated.tolist() == [[False] * 3, [True] * 3]


@pytest.mark.parametrize(("name", "kind"), [("auto", networks.ResNet), ("mine", eqx.nn.Conv2d)])
def test_images_go_through_a_resnet_or_a_network_of_ones_own(monkeypatch, name, kind):
    monkeypatch.setitem(agents.NETWORKS, "mine", lambda shape, key: kind(shape[0], 3, 2, key=key))
    agent = agents.MuZero(Pictures(), **SMALL_MUZERO, network=name)

    def root(key):
        model = agent.model(agent.init(key).params)
        assert isinstance(model.network.trunk.torso, kind)
        return model.root(agent.env.observe(agent.env.reset(key, 5)))

    assert jax.eval_shape(root, KEY).embedding.shape == (5, SMALL_MUZERO["width"])


def test_a_torso_has_dropout_in_learning_and_none_in_the_search(monkeypatch):
    monkeypatch.setitem(agents.NETWORKS, "mine", lambda shape, key: eqx.nn.Dropout())
    agent = agents.MuZero(Doors(), **SMALL_MUZERO, network="mine")
    model = eqx.filter_eval_shape(lambda: agent.model(agent.init(KEY).params).network)
    arrays, rest = eqx.partition(model.trunk, lambda x: isinstance(x, jax.ShapeDtypeStruct))
    trunk = eqx.combine(jax.tree.map(lambda x: normal(0, *x.shape), arrays), rest)
    seen = np.ones(4, np.float32)
    trajectory = Trajectory(seen, seen[None], np.ones((2, 3), bool), np.zeros(1, int), None)

    learned, searched = jax.jit(
        lambda key: (trunk(trajectory, key=key).states[0], trunk.represent(seen))
    )(KEY)
    (layer,) = trunk.representation.layers
    plain = np.asarray(layer.weight) @ seen + np.asarray(layer.bias)
    np.testing.assert_allclose(searched, plain / np.sqrt(np.mean(plain**2)), atol=1e-4)
    assert not np.allclose(learned, searched, atol=1e-2)


def test_version_1_keeps_its_policy_and_learns_rewards_masks_and_ends():
    folder = Path(__file__).parent.parent / "fixtures/muzero-v1"
    old = load_file(folder / "round-60.safetensors")
    agent, state = agents.load(folder, agents.PIG)
    states, actions = old["replay/states"].reshape(-1, 2), old["replay/actions"].ravel()

    @jax.jit
    def imagine(params):
        model, seen = agent.model(params), agents.PIG.observe(states)
        output, afterstates = model.act(None, KEY, actions, (root := model.root(seen)).embedding)
        arrival, _ = model.resolve(None, KEY, output.chance_logits.argmax(1), afterstates)
        return seen, root.prior_logits, output, arrival

    def layer(name, x):
        return x @ old[f"learner/weights/{name}.weight"].T + old[f"learner/weights/{name}.bias"]

    def mlp(name, x, depth):
        for i in range(depth):
            x = np.maximum(layer(f"trunk/{name}.layers[{i}]", x), 0)
        return layer(f"trunk/{name}.layers[{depth}]", x)

    def normalised(x):
        return x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + 1e-6)

    seen, logits, output, arrival = jax.device_get(imagine(*agent.player(state, 0).args))
    latent = normalised(mlp("representation", seen, 2))
    choice = np.eye(2)[actions] * 8**0.5 / 2
    afterstate = normalised(latent + mlp("act.mlp", np.hstack([latent, choice]), 1))
    odds = np.exp(layer("heads/afterstate_value/layer", afterstate))
    np.testing.assert_allclose(logits, layer("heads/policy/layer", latent), atol=1e-3)
    np.testing.assert_allclose(
        output.reward + output.afterstate_value,
        odds @ state.bins.centres / odds.sum(axis=1),
        atol=1e-2,
    )
    assert agents.pig.skill(agent.player(state, 16)) > 0.5, "without search it is below 0"
    rewards, is_last = old["replay/rewards"].ravel(), old["replay/is_last"].ravel()
    assert np.std(output.reward - rewards) < 0.9 * rewards.std(), "with a latent of only 8"
    assert arrival.discount[~is_last].mean() > 0.9 and not arrival.invalid_actions[:, 0].any()
    np.testing.assert_array_equal(state.replay.returns, old["replay/returns"])
    np.testing.assert_array_equal(state.replay.next_states[:, :-1], old["replay/states"][:, 1:])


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
    return replay.Moves(
        states={"place": times % 3},
        actions=times,
        outcomes=None,
        rewards=1.0 + times,
        next_states={"place": (times + 1) % 4},
        is_last=is_last,
        is_truncated=jnp.zeros((1, 6), bool),
        weights=jnp.ones((1, 6, 3)),
        values=jnp.full((1, 6), 10.0),
        is_random=times == 5,
        returns=10.0 + times,
    )


@pytest.mark.parametrize("is_truncated", [False, True])
def test_a_window_wraps_round_and_has_no_targets_after_the_end(is_truncated):
    @jax.jit
    def batch(is_truncated):
        ring = ring_of(is_last := jnp.arange(6)[None] == 0)
        ring = ring._replace(values=jnp.full((1, 6), 7.0), is_truncated=is_last & is_truncated)
        moments, grid = replay.Moments(jnp.zeros(4), jnp.ones(())), bins.Bins(jnp.arange(20.0))
        return replay.training_batch(Doors(), ring, jnp.array([5]), 3, moments, grid)

    (trajectory, targets), nan = jax.device_get(batch(is_truncated)), np.nan
    assert trajectory.actions.tolist() == [[5, 0, 1]]
    expected = {
        "reward": [6, 1, nan],
        "value": [7, 10, nan, nan],  # The first move was random.
        "afterstate_value": [15, 10, nan],
        "policy": [[1] * 3] * 2 + [[nan] * 3] * 2,
        "legal": [[1, 1, 0]] + [[nan] * 3] * 2,
        "end": [[0], [not is_truncated], [nan]],
        "observation": [[0, 0, 1, 0], [0, 1, 0, 0], [nan] * 4],
    }
    for head, values in expected.items():
        np.testing.assert_allclose(targets[head][0], values, err_msg=head)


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
    moves = ring_of(times == 3)._replace(returns=rewards, values=values[:-1], is_random=times == 6)
    np.testing.assert_allclose(agent._returns(moves, values[-1]), expected[:-1], atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({}, {"lanes": 0}, "lanes must be at least 1"),
        ({}, {"lane": 1}, "no setting lane; it has lanes"),
        ({}, {"moves": 8, "unroll": 8}, "unroll must be below moves"),
        ({"settings": {"MuZero": {}}}, {}, "spell 'MuZero' as 'muzero'"),
        ({}, {"min_value": 1}, "have 0 from one to the other"),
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
