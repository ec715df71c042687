import jax
import jax.numpy as jnp
import pytest

from branchax import agents
from tests.agents.worlds import Tally


def test_rules_may_loop_branch_and_hold_keys():
    agent = agents.NTuple(Tally())
    jax.eval_shape(agent.round, jax.eval_shape(agent.init, jax.random.key(0)))


def test_a_game_that_starts_at_its_end_scores_nothing():
    def first_action(key, states, subtree):
        return jnp.zeros(len(states[0]), int), None

    assert agents.scores(Tally(), first_action, 4).tolist() == [6, 0, 6, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_outcomes": 2}, r"outcome_logits must give float32\[3, 2\]; got float32\[3, 1\]"),
        ({"act": lambda self, x, a: (x[1], 0)}, r"act, for rewards, must give int32\[3\]"),
        ({"patterns": lambda self, x: jnp.zeros((3, 1), int)}, r"integers of \[3, views, tables"),
        ({"patterns": agents.Game.patterns}, "Mine has no patterns"),
        ({"num_patterns": 0}, "Mine.num_patterns must be at least 1"),
    ],
)
def test_bad_rules(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        agents.NTuple(type("Mine", (Tally,), changes)())
