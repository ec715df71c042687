import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from branchax.agents import networks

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
