import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from branchax import learn
from tests.learn.models import KEY, arrays, batch, linear
from tests.support import Spy, assert_close

X = batch(0, 7)[0]
INDEX = np.array([2, 0, 0, 1, 2, 2, 0])


def test_it_nests_and_runs_only_the_heads_asked_for():
    def never(x):
        raise AssertionError

    inner = learn.MultiHead(jnp.abs, {"root": jnp.sqrt, "idle": never})
    chain = eqx.nn.Sequential([eqx.nn.Lambda(jnp.negative), inner])
    model = learn.MultiHead(jnp.square, {"chain": chain, "half": lambda x: x / 2, "idle": never})
    assert model(3.0, heads=["chain/root", "half"]) == {"chain": {"root": 3}, "half": 4.5}
    assert model(3.0, heads="half", key=KEY) == {"half": 4.5}
    with pytest.raises(ValueError, match=r"'root', but the heads are \['chain', 'chain/root'"):
        model(3.0, heads=["root"])


def test_each_head_has_a_key_of_its_own():
    model = learn.MultiHead(eqx.nn.Identity(), dict.fromkeys("ab", eqx.nn.Dropout()))
    both = model(jnp.ones(64), key=KEY)
    assert (both["a"] != both["b"]).any()
    assert_close(model(jnp.ones(64), key=KEY, heads=["b"])["b"], both["b"])
    routed = model.route(["a", "a"], jnp.ones((2, 64)), key=KEY)
    assert (routed[0] != routed[1]).any()


def test_a_bound_key_is_kept():
    dropout = eqx.Partial(eqx.nn.Dropout(), key=KEY)
    model, x = learn.MultiHead(jnp.abs, {"a": dropout}), jnp.ones(64)
    assert_close(model(x, key=KEY)["a"], dropout(x))


def experts():
    return learn.MultiHead(linear(0, 3, 4), {n: linear(i, 4, 2) for i, n in enumerate("zyx")})


@pytest.mark.parametrize("strategy", ["compact", "select"])
def test_routing_matches_running_every_head(strategy):
    def routed(model):
        return jnp.sin(model.route(INDEX, X, strategy=strategy)) @ np.ones(2) @ np.arange(7)

    def dense(model):
        every = jax.vmap(model)(X)
        chosen = jnp.stack([every["zyx"[i]][row] for row, i in enumerate(INDEX)])
        return jnp.sin(chosen) @ np.ones(2) @ np.arange(7)

    ours, theirs = (
        eqx.filter_jit(eqx.filter_value_and_grad(f))(experts()) for f in (routed, dense)
    )
    assert_close(arrays(ours), arrays(theirs), 1e-4)


def test_routing_a_batch_split_over_an_explicit_axis():
    model = learn.MultiHead(eqx.nn.Dropout(), {"a": jnp.sin, "b": jnp.cos})
    route, data = jax.jit(lambda *data: model.route(*data, key=KEY)), (INDEX[:4], X[:4])
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))):
        index, x = jax.device_put(data, jax.P("rows"))
        results = [np.asarray(route(each, x)) for each in (index, INDEX[:4])]  # Split, and not.
    np.testing.assert_allclose(results, [route(*data)] * 2, 1e-6)


def test_a_head_sees_only_its_own_rows():
    spy = Spy()
    model = learn.MultiHead(lambda x: x, {"plain": lambda x: -x, "spied": spy})
    model.route(INDEX % 2, X, strategy="compact")
    assert {tuple(row) for row in spy.batches} == {tuple(X[3])}


def test_a_route_to_nowhere():
    model = experts()
    for index, message in [([0, 3], "from 0 to 2"), (["z", "w"], "'w', but the heads are")]:
        with pytest.raises(ValueError, match=message):
            model.route(index, X[:2])
    y = jax.jit(lambda index: model.route(index, X[:3]))(jnp.array([-1, 1, 3]))
    assert np.isnan(y[::2]).all()
    assert_close(y[1], model(X[1])["y"])
