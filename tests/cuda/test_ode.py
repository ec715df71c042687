"""Solves, compiled for an H100. There is no card, so nothing is run."""

import pytest

from benchmarks.gpu_compiler import count_kernels, list_control_flow
from benchmarks.launches import ODE_BATCHES, compiled_solves


@pytest.mark.parametrize("name", ODE_BATCHES)
def test_a_batch_of_solves_leaves_no_loop_or_branch_to_xla(name):
    text = compiled_solves(name)
    assert list_control_flow(text) == []
    assert count_kernels(text) == (2 if "adjoint" in name else 1)
