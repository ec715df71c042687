"""Stratified outcomes: each draw is fair, and the counts keep up with the probabilities."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import qmc

from branchax import mcts
from branchax.mcts._rules.chance import stratified_outcome
from tests.mcts.toys import on_host, on_path

TOTALS = np.add.outer(np.arange(1.0, 7), np.arange(1.0, 7)).ravel()
LANES = 256


@jax.jit
def outcomes(probabilities):
    """Returns 100 draws from each of 8,192 nodes, whose offsets fill the cube evenly."""
    draws = jax.vmap(stratified_outcome, (None, 0, None))
    offsets = np.float32(qmc.Sobol(3, seed=0).random(8192))
    return jax.vmap(draws, (None, None, 0))(probabilities, jnp.arange(100), offsets)


@pytest.mark.parametrize(
    ("weights", "most_astray"),
    [
        ([1] * 8, 1),
        ([0, 1, 1, 0, 0, 1, 0, 0], 1),
        ([0, 0, 0, 0, 0, 0, 0, 1], 0),
        ([9, 1, 0, 0, 9, 1, 9, 1], 3),
        ([500, 1, 30, 7, 90, 2, 200, 60], 3),
    ],
)
def test_every_draw_is_fair_and_no_count_strays(weights, most_astray):
    probabilities = np.float32(weights) / sum(weights)
    is_drawn = np.asarray(outcomes(probabilities))[..., None] == np.arange(8)
    assert abs(is_drawn.mean(axis=0) - probabilities).max() < 0.02
    assert not is_drawn[..., probabilities == 0].any()
    due = np.arange(1, 101)[:, None] * probabilities
    assert abs(is_drawn.cumsum(axis=1) - due).max() <= most_astray


def test_nan_probabilities_give_an_outcome_in_range():
    assert np.isin(outcomes(np.full(8, np.nan, np.float32)), range(8)).all()


def roll_twice(policy, totals, simulations, **options):
    """The only action rolls two dice, twice. The second roll pays the product of the totals."""

    def act(params, key, action, first):
        logits, value = jnp.zeros((len(action), 36)), 7 * jnp.where(first == 0, 7, first)
        return mcts.DecisionRecurrentFnOutput(chance_logits=logits, afterstate_value=value), first

    def roll(params, key, outcome, first):
        total = jnp.asarray(totals)[outcome]
        fields = {"reward": first * total, "discount": 0 * total + 1, "terminal": first > 0}
        logits = jnp.zeros((len(outcome), 1))
        return mcts.ChanceRecurrentFnOutput(action_logits=logits, value=7 * total, **fields), total

    zeros = jnp.zeros(LANES)
    root = mcts.RootFnOutput(prior_logits=zeros[:, None], value=zeros + 49, embedding=zeros)
    return functools.partial(
        policy,
        None,
        root=root,
        decision_recurrent_fn=act,
        chance_recurrent_fn=roll,
        num_simulations=simulations,
        **options,
    )


@pytest.mark.parametrize(
    ("policy", "options", "path"),
    [
        (mcts.stochastic_gumbel_muzero_policy, {"gumbel_scale": 0}, "plain"),
        (mcts.stochastic_muzero_policy, {"stratify_outcomes": True}, "whole"),
    ],
)
def test_values_are_the_expectation_however_the_dice_are_numbered(policy, options, path):
    @jax.jit
    def search(key, totals):
        return roll_twice(policy, totals, 120, **options)(key).search_tree

    with on_path(path):
        trees = [
            on_host(search(jax.random.key(i), x)) for i, x in enumerate((TOTALS, TOTALS[::-1]))
        ]
    for tree, totals in zip(trees, (TOTALS, TOTALS[::-1])):
        first_rolls = tree.action_from_parent[:, 2:38] - 1
        assert (np.sort(first_rolls) == np.arange(36)).all()
        assert abs(totals[first_rolls].mean(axis=0) - 7).max() < 4 * TOTALS.std() / LANES**0.5
        q = tree.children_values[:, 0, 0]
        assert abs(q.mean() - 49) < min(4 * q.std() / LANES**0.5, 0.5)
    assert (trees[0].action_from_parent != trees[1].action_from_parent).any()


def test_draws_stay_stratified_from_search_to_search():
    """It starts from a search that is not stratified, whose chance node has no offset yet."""

    def go_on(subtree, key):
        search = roll_twice(mcts.stochastic_gumbel_muzero_policy, TOTALS, 4, subtree=subtree)
        return search(key).subtree, None

    @jax.jit
    def first_rolls(keys):
        first = roll_twice(
            mcts.stochastic_gumbel_muzero_policy, TOTALS, 1, max_nodes=41, stratify_outcomes=False
        )
        return jax.lax.scan(go_on, first(keys[0]).subtree, keys)[0].action

    with on_path("plain"):
        edges = np.asarray(first_rolls(jax.random.split(jax.random.key(0), 9)))
    assert (np.sort(edges)[:, -36:] == 1 + np.arange(36)).all()
    assert len(set(edges[:, 2])) > 30
