import jax
import pytest


@pytest.fixture(autouse=True)
def quick_root_noise(request, monkeypatch):
    """Gives both libraries other noise, because the gamma sampler is most of their compile time."""

    def noise(key, alpha, shape):
        return jax.nn.softmax(jax.random.uniform(key, (*shape, len(alpha))) / alpha[None])

    if request.node.name != "test_defaults[muzero]":
        monkeypatch.setattr(jax.random, "dirichlet", noise)


@pytest.fixture(autouse=True)
def no_rank_promotion():
    """Programs that run with this check on under mctx must still do so."""
    with jax.numpy_rank_promotion("raise"):
        yield
