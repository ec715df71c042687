"""Kernels whose lanes find their own parts of whole arrays."""

import jax
import jax.numpy as jnp
import pytest

from branchax._kernels.program import Unsupported
from branchax._kernels.translate import WholeArrays
from branchax._lanes.kernel_choice import build_on_whole_arrays
from tests.support import assert_close, normal

X = normal(0, 5, 3)


def build(run):
    types = [jax.typeof(X)]
    return build_on_whole_arrays(run, types, types, WholeArrays(is_wide=False), 3, "cpu")


def test_each_lane_writes_its_own_column():
    kernel = build(lambda lane, x, y: [y.at[:, lane].set(x[::-1, lane] + lane)])
    assert_close(jax.jit(lambda x: kernel(x))(X), [X[::-1] + jnp.arange(3)])


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda lane, x, y: [x + 1], "in place"),
        (lambda lane, x, y: [y.at[0, lane].set(1.0) + y], "copies a result"),
    ],
)
def test_a_lane_may_not_write_the_whole_result(run, reason):
    with pytest.raises(Unsupported, match=reason):
        build(run)
