import jax
import jax.numpy as jnp
import pytest

from branchax import agents
from branchax.agents.games import fingerprint
from branchax.agents.pig import Pig
from tests.agents.worlds import Doors, Tally


class Logistic(agents.Environment):
    """A chaotic map: an error of rounding doubles at each move. An episode lasts `limit` moves."""

    num_actions, num_outcomes = 1, 1

    def __init__(self, rate=3.9, limit=200):
        self.rate, self.limit = rate, limit

    def reset(self, key, count):
        return jax.random.uniform(key, (count,)), jnp.zeros(count, int)

    def legal_actions(self, states):
        return states[1][:, None] < self.limit

    def observe(self, states):
        return states[0][:, None]

    def step(self, key, states, actions):
        x, time = states
        return agents.Step((self.rate * x * (1 - x), time + 1), x)


def test_rounding_is_no_difference_but_a_small_or_late_change_is():
    taken = fingerprint.take(Logistic())
    assert fingerprint.differences(Logistic(rate=3.900001), taken) == []
    assert "next states" in fingerprint.differences(Logistic(rate=3.89), taken)
    assert "ends" in fingerprint.differences(Logistic(limit=201), taken)
    assert fingerprint.differences(Doors(), taken) == ["the types of its states"]


def test_an_option_of_the_generator_is_no_difference():
    taken = fingerprint.take(Logistic())
    with jax.threefry_partitionable(False):
        assert fingerprint.differences(Logistic(), taken) == []


@pytest.fixture(scope="module")
def pig():
    return fingerprint.take(agents.PIG)


@pytest.mark.parametrize(
    ("method", "change", "expected"),
    [
        ("outcome_logits", lambda logits: logits + 3, []),
        ("outcome_logits", lambda logits: logits.at[:, 5].add(0.01), ["chances"]),
        ("observe", lambda seen: seen[:, ::-1], ["observations"]),
        ("patterns", lambda patterns: patterns ^ 1, ["patterns"]),
        ("reset", lambda states: states.at[:, 1].set(1), ["starts"]),
    ],
)
def test_each_method_counts(pig, method, change, expected):
    def changed(self, *args):
        return change(getattr(Pig, method)(self, *args))

    assert fingerprint.differences(type("Pig", (Pig,), {method: changed})(), pig) == expected


def test_states_may_hold_keys():
    assert fingerprint.differences(Tally(), fingerprint.take(Tally())) == []
