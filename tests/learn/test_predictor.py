import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from branchax import learn
from tests.support import Spy, assert_close, compilations

KEY = jax.random.key(0)
W = np.arange(6, dtype=np.float32).reshape(3, 2)


def rows(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def linear(**options):
    return learn.Predictor(lambda w, x: x @ w, np.zeros(3), **options)


def test_a_thousand_batch_sizes_take_twelve_compilations():
    predict, x, w = linear(), rows(1000, 3), jnp.asarray(W)
    with compilations() as compiled:
        for size in range(1, 1001):
            np.testing.assert_allclose(predict(w, x[:size]), x[:size] @ W, 1e-5, 1e-5)
        predict(w, x[0]), predict(w, jax.device_put(x[:77])), predict(w, x[:5].astype(float))
    assert 0 < len(compiled) <= 12


@pytest.mark.parametrize(("most", "largest"), [(1024, 5), (6, 100)])
def test_nothing_compiles_after_a_warm_up(most, largest):
    predict, x = linear(max_batch_size=most), rows(largest, 3)
    predict.warm_up(W, largest)
    with compilations() as compiled:
        for batch in x[0], *(x[:size] for size in range(largest + 1)):
            np.testing.assert_allclose(predict(W, batch), batch @ W, 1e-5, 1e-5)
    assert not compiled


@pytest.mark.parametrize("shape", [(), (1,), (3,), (2, 0), (2, 3)])
@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_pytrees_keys_and_batch_shapes(shape, place):
    def apply(model, x):
        return {"y": model(x["obs"]) * x["gain"], "key": jax.random.fold_in(x["key"], 1)}

    model = eqx.nn.MLP(3, 2, 4, 1, key=KEY)
    predict = learn.Predictor(apply, {"obs": np.zeros(3), "gain": 0, "key": KEY})
    gain = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    x = {"obs": place(rows(*shape, 3)), "gain": place(gain), "key": jax.random.split(KEY, shape)}
    expected = eqx.Partial(apply, model)
    for _ in shape:
        expected = jax.vmap(expected)
    assert_close(predict(model, x), jax.jit(lambda x: expected(x))(x))


def test_results_are_of_the_inputs_kind():
    predict = linear()
    for x in rows(3), rows(3, 3):
        assert type(y := predict(W, x)) is np.ndarray and y.flags.writeable
        assert isinstance(predict(W, jnp.asarray(x)), jax.Array)


def test_flax_parameters_and_changed_constants():
    network, x = nn.Dense(2), rows(3, 3)
    params = network.init(KEY, x[0])
    assert_close(learn.Predictor(network.apply, x[0])(params, x), network.apply(params, x))
    predict = learn.Predictor(lambda params, x: params[0](x) * params[1], x[0])
    for params in (jnp.sin, 2), (jnp.cos, 2), (jnp.cos, 3), (jnp.cos, np.float32(4)):
        assert_close(predict(params, x), params[0](x) * params[1])


def test_one_example_costs_one_and_padding_is_real_rows():
    spy = Spy()
    predict, x = learn.Predictor(lambda _, x: spy(x), np.zeros(1)), 1 + rows(130, 1) ** 2
    predict(None, x[0])
    assert len(spy.batches) == 1
    predict(None, x[:3])
    assert len(spy.batches) == 1 + 4 and np.isin(spy.rows, x).all()
    predict(None, x)
    assert len(spy.batches) == 1 + 4 + 130


def test_under_transformations():
    predict, x = linear(), rows(2, 3, 3)
    for batch in x, x[0, 0]:
        expected = jax.grad(lambda w, x=batch: (x @ w).sum())(W)
        assert_close(jax.grad(lambda w, x=batch: predict(w, x).sum())(W), expected)
    assert_close(jax.jit(jax.vmap(predict, (None, 0)))(W, x), x @ W)
    assert_close(jax.jit(lambda: predict(W, x))(), x @ W)


@pytest.mark.parametrize("example", [np.float32(0), np.int32(0)])
def test_traced_input_is_cast_too(example):
    predict = learn.Predictor(lambda _, x: x * x, example)
    assert jax.jit(predict)(None, np.uint8(200)) == 40_000


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ({"a": np.zeros((5, 4)), "n": 1}, r"x\['a'\] has shape \[5, 4\].*shape, \[3\]"),
        ({"a": 1.0, "n": 1}, r"shape \[\].*\[3\]"),
        ({"a": np.zeros((5, 3)), "n": [1, 2]}, r"shape \[5\].*shape \[2\]"),
        ({"a": np.zeros(3)}, "structure"),
        ({"a": np.zeros(3), "n": 0.5}, "int32 cannot hold"),
        ({"a": np.zeros(3), "n": 2**40}, "int32 cannot hold"),
        ({"a": ["x", "y", "z"], "n": 1}, "must hold numbers"),
        ({"a": [[1, 2, 3], [1]], "n": 1}, "differ in length"),
    ],
)
def test_bad_input(x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        learn.Predictor(lambda _, x: x, {"a": np.zeros(3), "n": 0})(None, x)
