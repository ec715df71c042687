import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.tree_util import Partial

from branchax.agents import networks
from tests.support import needs_nnx

KEY = jax.random.key(0)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_has_the_values_and_gradients_of_xlas(stride):
    def by_xla(layer, x):
        planes, kernel = x.transpose(2, 0, 1)[None], layer.weight.transpose(3, 2, 0, 1)
        y = lax.conv_general_dilated(planes, kernel, (stride, stride), [(1, 1)] * 2)
        return y[0].transpose(1, 2, 0) + layer.bias

    @jax.jit
    def both(x):
        layer = networks.Convolution(2, 3, stride, key=KEY)
        losses = lambda f, x: jnp.sin(f(x)).sum(), lambda f, x: jnp.sin(by_xla(f, x)).sum()
        return [jax.tree.leaves(jax.value_and_grad(f, (0, 1))(layer, x)) for f in losses]

    for got, expected in zip(*both(np.random.default_rng(0).normal(size=(5, 4, 2)))):
        np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "shape", "kind"),
    [
        ("auto", (5,), networks.MLP),
        ("auto", (4, 4, 2), networks.MLP),
        ("auto", (6, 7, 2), networks.ResNet),
        ("auto", (210, 160, 3), networks.ResNet),
        ("resnet", (21, 39), networks.ResNet),
    ],
)
def test_a_torso_gives_features_for_any_observation(name, shape, kind):
    def features():
        torso = networks.torso(name, shape, KEY, width=12)
        assert isinstance(torso, kind)
        return torso(jnp.ones(shape, bool))

    assert jax.eval_shape(features).shape == (12,)


@pytest.mark.parametrize(("name", "cause"), [("resnet", r"got \[4\]"), ("mine", "NETWORKS")])
def test_a_torso_that_cannot_be_built_is_refused(name, cause):
    with pytest.raises(ValueError, match=cause):
        networks.torso(name, (4,), KEY)


def linen_batch_norm(shape, key):
    module = nn.BatchNorm(use_running_average=True)
    return Partial(module.apply, module.init(key, jnp.zeros(shape)))


def nnx_layer(name, argument, shape, key):
    from flax import nnx

    return getattr(nnx, name)(argument, rngs=nnx.Rngs(key))


def closure(shape, key):
    weight = jax.random.normal(key, shape)
    return lambda x: weight * x


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (linen_batch_norm, "batch statistics"),
        pytest.param(Partial(nnx_layer, "BatchNorm", 4), "batch statistics", marks=needs_nnx),
        (lambda shape, key: eqx.nn.BatchNorm(4, "batch", mode="ema"), "batch statistics"),
        pytest.param(Partial(nnx_layer, "Dropout", 0.5), "a key", marks=needs_nnx),
        (closure, "would never learn"),
        (lambda shape, key: eqx.nn.Linear(3, 2, key=key), r"fails on an observation of \[4\]"),
    ],
)
def test_a_network_that_would_learn_wrongly_is_refused(build, cause, monkeypatch):
    monkeypatch.setitem(networks.NETWORKS, "mine", build)
    with pytest.raises(TypeError, match=cause):
        eqx.filter_eval_shape(networks.torso, "mine", (4,), KEY)
