"""The search against mctx's on each path, with proof that the path was taken."""

import functools

import jax
import pytest

import branchax as bx
from branchax import mcts

pytest.importorskip("mctx")

from tests.mcts.test_paths import SEARCHES
from tests.mcts.toys import POLICIES, Toy, assert_same_output, on_path

KERNELS = {"plain": [], "steps": ["search's tree"], "whole": ["whole search"]}
TOYS = {"narrow": Toy(), "wide": Toy(actions=40, outcomes=33)}


def cases(names):
    """A CPU has all of this in tests/mcts, so there one case shows that the test runs."""
    return list(names)[:1] if jax.default_backend() == "cpu" else list(names)


def kernels_of(search, *args):
    return [step.kind for step in bx.explain(search, *args) if step.kernel]


@pytest.mark.parametrize("path", ["steps", "whole"])
@pytest.mark.parametrize("name", cases(["sampled", "puct", "stochastic gumbel"]))
def test_masks_ends_reuse_and_samples_give_the_plain_paths_tree(name, path):
    search = SEARCHES[name][0]
    with on_path(path):
        assert set(kernels_of(search)) == set(KERNELS[path])
        actual = jax.jit(lambda: search())()
    with on_path("plain"):
        assert_same_output(actual, jax.jit(lambda: search())())


@pytest.mark.parametrize("policy", POLICIES)
def test_the_default_is_a_kernel(policy):
    assert kernels_of(functools.partial(Toy().call, mcts, policy), *Toy().inputs())


@pytest.mark.parametrize("path", KERNELS)
@pytest.mark.parametrize("policy", cases(sorted(POLICIES)))
@pytest.mark.parametrize("name", cases(TOYS))
def test_each_path_gives_mctxs_tree(name, policy, path):
    toy = TOYS[name]
    with on_path(path):
        assert kernels_of(functools.partial(toy.call, mcts, policy), *toy.inputs()) == KERNELS[path]
        toy.check(policy)
