import jax
import pytest


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def kernels_as_marked(request):
    if not request.node.get_closest_marker("optimised"):
        request.getfixturevalue("quickly_built_kernels")
