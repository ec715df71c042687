"""Where reuse meets sampled actions, masks and the depth limit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from branchax import mcts
from tests.mcts.toys import on_host
from tests.support import assert_close

LANES = 2
ZEROS = np.zeros(LANES, np.float32)
BELOW = np.array([[5, 6, 7]] * LANES)  # The samples of every state that the model reaches.
NO_MASK = np.zeros(BELOW.shape, bool)


def step(params, key, action, keys):
    samples = mcts.SampledActions(actions=BELOW)
    fields = {"reward": 1.0 * (action == 5), "discount": ZEROS + 1, "value": ZEROS}
    return mcts.RecurrentFnOutput(prior_logits=samples, **fields), keys


def policy(simulations, subtree, actions, invalid=NO_MASK, max_depth=9, value=ZEROS):
    """The embedding is a PRNG key, which no arithmetic may touch."""
    logs = jnp.where(invalid, -jnp.inf, 0)
    samples = mcts.SampledActions(actions=actions, log_policy=logs, log_proposal=logs)
    key = jax.random.key(0)
    root = mcts.RootFnOutput(
        prior_logits=samples, value=value, embedding=jax.random.split(key, LANES)
    )
    options = {"gumbel_scale": 0, "max_nodes": 30, "subtree": subtree}
    return mcts.gumbel_muzero_policy(
        None, key, root, step, simulations, invalid, max_depth, **options
    )


@jax.jit
def search(subtree, actions, invalid, max_depth):
    return policy(12, subtree, actions, invalid, max_depth)


@pytest.fixture(scope="module")
def first():
    """Starts from a placeholder. Lane 0 is padded in front, with an action that it also has."""
    empty = jax.jit(lambda: policy(0, None, BELOW + 9, value=ZEROS + 99).subtree)()
    padding = np.array([[True, False, False], [False, False, False]])
    with jax.numpy_rank_promotion("raise"):  # As in the tests, so that it is compiled once.
        return search(empty, np.array([[5, 5, 1], [5, 1, 5]]), padding, 9)


def test_an_empty_start_leaves_nothing_behind(first):
    output = on_host(first)
    assert output.sampled_actions.tolist() == [[5, 5, 1], [5, 1, 5]]
    assert not output.search_tree.raw_values[:, 0].any()


def test_a_masked_slot_is_no_sample(first):
    priors = jax.nn.softmax(on_host(first).search_tree.children_prior_logits[:, 0])
    assert_close(priors, np.array([[0, 1 / 2, 1 / 2], [2 / 3, 1 / 3, 0]], np.float32))
    assert first.subtree.after(np.array([5, 5])).is_kept.all()


def test_the_new_mask_holds_for_kept_samples(first):
    subtree = first.subtree.after(np.array([5, 5]))
    output = on_host(search(subtree, np.array([[8, 9, 5]] * LANES), BELOW == 7, 9))
    assert (output.sampled_actions == BELOW).all() and (output.action != 5).all()
    assert not output.search_tree.children_visits[:, 0, 0].any()


def test_a_root_whose_kept_samples_are_all_masked_starts_afresh(first):
    subtree = first.subtree.after(np.array([5, 5]))
    subtree = subtree.replace(invalid=subtree.invalid | (BELOW != 5)[:, None])
    output = on_host(search(subtree, np.array([[8, 9, 5]] * LANES), BELOW == 7, 9))
    assert (output.action >= 8).all() and (output.search_tree.node_visits[:, 0] == 13).all()


def test_no_node_is_kept_below_the_depth_limit(first):
    subtree = first.subtree.after(np.array([5, 5]))
    deep, shallow = (on_host(search(subtree, BELOW, NO_MASK, depth)) for depth in (9, 1))
    assert deep.search_tree.children_visits[:, 1:].any()
    assert not shallow.search_tree.children_visits[:, 1:].any()
    assert (shallow.search_tree.node_visits[:, 0] == deep.search_tree.node_visits[:, 0]).all()
