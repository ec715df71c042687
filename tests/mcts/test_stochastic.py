"""What Stochastic MuZero's networks are given, and when they are compacted."""

import warnings

import jax
import jax.numpy as jnp
import mctx
import numpy as np
import pytest

from branchax import mcts
from tests.mcts.toys import WIDTH, Toy, assert_same_output, on_path
from tests.support import Spy, normal


def spied_on(lanes, **options):
    """Returns the search's output, and the spies on the ids and states that each network got."""
    spies = {name: Spy() for name in ("action", "state", "outcome", "afterstate")}

    class Watched(Toy):
        def decision_fn(self, params, key, action, x):
            output, x = super().decision_fn(params, key, spies["action"](action), spies["state"](x))
            return output, x + 100

        def chance_fn(self, params, key, outcome, x):
            outcome, x = spies["outcome"](outcome), spies["afterstate"](x)
            return super().chance_fn(params, key, outcome, x - 100)

    Watched(lanes=lanes, actions=7, outcomes=3).run(mcts, "stochastic", **options)
    return spies


@pytest.mark.parametrize("strategy", ["compact", "select"])
def test_networks_get_only_valid_ids_and_embeddings(strategy):
    spies = spied_on(16, strategy=strategy, independent_lanes=True, num_simulations=30)
    assert set(spies["action"].rows) == set(range(7))
    assert set(spies["outcome"].rows) == set(range(3))
    assert (abs(spies["state"].rows) < 50).all()
    assert (spies["afterstate"].rows > 50).all()


def test_one_network_a_lane():
    spies = spied_on(256, independent_lanes=True, num_simulations=20)
    assert len(spies["action"].rows) + len(spies["outcome"].rows) < 1.1 * 256 * 20


@on_path("plain")
def test_states_and_afterstates_share_storage():
    toy = Toy()
    jaxpr = jax.make_jaxpr(lambda *args: toy.call(mcts, "stochastic", *args))(*toy.inputs())
    loop = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "scan"][-1]
    assert [var.aval.shape for var in loop.outvars].count((13 * toy.lanes, WIDTH)) == 1


def costly(disturb):
    weights = normal(0, WIDTH, 2048) / 9, normal(1, 2048, WIDTH) / 45

    class Costly(Toy):
        def network(self, params, ids, x):
            return super().network(params, ids, jnp.tanh(x @ weights[0]) @ weights[1] + disturb(x))

    return Costly(lanes=40)


@on_path("steps")
def test_a_costly_independent_model_is_compacted_without_a_warning():
    toy = costly(jnp.sin)
    assert "batched_switch" in str(
        jax.make_jaxpr(lambda *args: toy.call(mcts, "stochastic", *args))(*toy.inputs())
    )
    toy.check("stochastic")


def test_a_costly_positional_model_gets_the_full_batch_and_one_warning():
    toy = costly(lambda x: jax.random.normal(jax.random.key(0), x.shape))
    with warnings.catch_warnings(record=True, action="always") as caught:
        actual = toy.run(mcts, "stochastic")
    (warning,) = caught
    assert warning.category is mcts.LaneDependenceWarning
    assert warning.filename.endswith("toys.py")
    for words in ("random_bits", "test_stochastic.py", "independent_lanes=True", "unchecked"):
        assert words in str(warning.message)
    assert_same_output(actual, toy.run(mctx, "stochastic"))


def test_the_promise_compacts_what_cannot_be_proved():
    toy = costly(lambda x: x[jnp.arange(len(x)), jnp.argmax(x, axis=1)][:, None])
    toy.check("stochastic", {"independent_lanes": True})


def test_visits_follow_the_probabilities_of_outcomes():
    chances = jnp.array([0.5, 0.3, 0.2])

    def decide(params, key, action, state):
        logits, value = jnp.log(chances)[None], jnp.zeros(1)
        return mcts.DecisionRecurrentFnOutput(chance_logits=logits, afterstate_value=value), ()

    def draw(params, key, outcome, afterstate):
        zero = jnp.zeros(1)
        fields = {"reward": 10.0 * outcome, "discount": zero, "value": zero}
        return mcts.ChanceRecurrentFnOutput(action_logits=zero[:, None], **fields), ()

    root = mcts.RootFnOutput(prior_logits=jnp.zeros((1, 1)), value=jnp.zeros(1), embedding=())
    search = jax.jit(lambda key: mcts.stochastic_muzero_policy((), key, root, decide, draw, 500))
    summary = search(jax.random.key(0)).search_tree.summary()
    np.testing.assert_allclose(summary.qvalues, [[7.0]], atol=0.1)
