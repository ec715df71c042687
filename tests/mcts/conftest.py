import jax
import pytest


@pytest.fixture(autouse=True)
def quick_root_noise(request, monkeypatch):
    """Gives both libraries other noise, because the gamma sampler is most of their compile time."""

    def noise(key, alpha, shape):
        return jax.nn.softmax(jax.random.uniform(key, (*shape, len(alpha))) / alpha)

    if request.node.originalname != "test_defaults":
        monkeypatch.setattr(jax.random, "dirichlet", noise)
