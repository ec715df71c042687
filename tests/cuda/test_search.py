"""The search, compiled for an H100: no simulation makes a needless trip to the host."""

import jax.numpy as jnp
import pytest

from benchmarks.gpu_compiler import compile_for_h100, count_kernels, count_loop_body
from tests.mcts.plain import Game
from tests.mcts.toys import on_path

SIMULATIONS = 50
POLICIES = [(rule, outcomes) for rule in ("puct", "gumbel") for outcomes in (None, 32)]


def compiled(rule, outcomes, **options):
    game = Game(actions=20, outcomes=outcomes)  # With masks and ends.

    def search(key, states):
        return game.search(rule, key, states, SIMULATIONS, max_depth=9, **options).action_weights

    return compile_for_h100(search, jnp.zeros(2, jnp.uint32), jnp.arange(128)).as_text()


@pytest.mark.parametrize(("rule", "outcomes"), POLICIES)
def test_one_kernel_lies_between_two_calls_of_the_model(rule, outcomes):
    with on_path("steps"):
        body = count_loop_body(compiled(rule, outcomes), SIMULATIONS)
    assert (body.lane_kernels, body.control_flow, body.copies) == (1, 0, [])


@pytest.mark.parametrize(("rule", "outcomes"), POLICIES[1:3])
def test_with_a_small_model_the_whole_search_is_one_kernel(rule, outcomes):
    text = compiled(rule, outcomes)
    assert count_kernels(text) == 1
    with pytest.raises(ValueError, match="No loop"):
        count_loop_body(text, SIMULATIONS)


def test_compacting_two_networks_takes_one_trip():
    body = count_loop_body(compiled("puct", 32, strategy="compact"), SIMULATIONS)
    assert (body.lane_kernels, body.control_flow, body.table_copies) == (1, 1, 0)


def test_parallel_leaves_with_proofs_take_two_kernels_a_call_and_no_trip():
    body = count_loop_body(compiled("puct", 32, parallel_leaves=10, prove=True), SIMULATIONS // 10)
    assert (body.lane_kernels, body.control_flow, body.table_copies) == (2, 0, 0)
