"""The tests that `make gpu` runs, on the default device. They pass on a CPU too."""

import jax
import pytest


@pytest.fixture(autouse=True)
def as_on_a_card():
    """Compiles for a card as for a user, but with all of a float32's bits in a product."""
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    with jax.default_matmul_precision("highest"):
        yield
