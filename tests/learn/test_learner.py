import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from branchax import learn
from tests.learn.models import EXAMPLE, KEY, LOSSES, arrays, batch, linear, three_heads
from tests.support import assert_close, needs_nnx

ADAM = optax.adam(0.1)
FIXTURE = Path(__file__).parent.parent / "fixtures/learner-v1.safetensors"


class Scaled(learn.MultiHead):
    def __call__(self, x, *, key=None):
        return super().__call__(x / 255, key=key)


def test_a_subclass_keeps_its_arrays():
    class WithSupport(learn.MultiHead):
        support: jax.Array

        def __init__(self):
            super().__init__(jnp.abs, three_heads().heads)
            self.support = jnp.ones(2)

    assert learn.Learner(WithSupport(), ADAM, LOSSES, EXAMPLE).model.support.tolist() == [1, 1]


@pytest.mark.parametrize("partial", [eqx.Partial, jax.tree_util.Partial])
def test_a_required_key_is_given_in_a_step_and_none_in_a_prediction(partial):
    has_key = []

    def apply(weight, x, *, key):
        has_key.append(key is not None)
        return weight * x

    learner = learn.Learner(partial(apply, jnp.ones(())), ADAM, optax.squared_error, 0.0)
    learner.step(1.0, 2.0)
    learner.predict(1.0)
    assert has_key == [True, False]


def test_an_infinite_weight_survives_a_blend():
    model = eqx.Partial(jnp.add, jnp.array([0, -np.inf]))
    learner = learn.Learner(model, ADAM, optax.squared_error, 0.0)
    learner.sync_target(0.5)
    assert learner.target_model(0.0).tolist() == [0, -np.inf]


@pytest.mark.parametrize("optimizer", [optax.adamw(0.1, weight_decay=0.5), optax.lamb(0.1)])
def test_an_infinite_weight_survives_a_step(optimizer):
    def after_two_steps(logits):
        model = eqx.Partial(lambda logits, x: jax.nn.softmax(x * logits[0] + logits)[1], logits)
        learner = learn.Learner(model, optimizer, optax.squared_error, 0.0)
        assert not any(learner.step(1.0, 0.9).skipped for _ in range(2))
        return learner.model.args[0]

    masked, without = (after_two_steps(jnp.array(x)) for x in ([1.0, 2, -np.inf], [1.0, 2]))
    assert_close(masked, jnp.append(without, -np.inf))


def test_other_threads_see_whole_versions():
    """Every step adds exactly 1 to every weight, so a mixed version would show."""
    count_up = optax.stateless(lambda gradient, _: jax.tree.map(jnp.ones_like, gradient))

    def offset():
        return eqx.Partial(lambda bias, x: jnp.append(x, bias), jnp.zeros(()))

    model = learn.MultiHead(offset(), {"a": offset(), "b": offset()})
    learner = learn.Learner(model, count_up, dict.fromkeys("ab", lambda y, t: y[0] * t), 0.0)
    learner.warm_up(2)
    done = threading.Event()

    def act(read):
        seen = []
        while not done.is_set():
            outputs = read()
            (version,) = np.unique([outputs[name][..., 1:] for name in "ab"])
            seen.append(version)
        return seen

    def train():
        for _ in range(50):
            learner.step(0.0, {"a": 1.0, "b": 1.0})

    with ThreadPoolExecutor(5) as pool:
        readers = [lambda: learner.predict(0.0), lambda: learner.predict(np.zeros(2))]
        actors = [pool.submit(act, read) for read in [*readers, lambda: learner.model(0.0)]]
        try:
            for trainer in [pool.submit(train), pool.submit(train)]:
                trainer.result()
        finally:
            done.set()
    assert all(actor.result() == sorted(actor.result()) for actor in actors)
    assert len({version for actor in actors for version in actor.result()}) > 2
    assert learner.predict(0.0)["a"].tolist() == [0, 100, 100]


def test_the_target_network():
    learner = learn.Learner(three_heads(), ADAM, LOSSES, EXAMPLE)
    first, (x, targets) = arrays(learner.model), batch(0, 4)
    learner.step(x, targets)
    assert_close(learner.predict(x, target=True), jax.vmap(three_heads())(x))
    learner.sync_target(0.25)
    blend = jax.tree.map(lambda a, b: 0.75 * a + 0.25 * b, first, arrays(learner.model))
    assert_close(arrays(learner.target_model), blend)
    learner.sync_target()
    assert_close(learner.predict(x, target=True, heads=["pose"]), learner.predict(x)["pose"])


def test_any_batch_shape_and_flax_parameters():
    network, (x, targets) = nn.Dense(2), batch(0, 6)
    model = jax.tree_util.Partial(network.apply, network.init(KEY, x[0]))
    flat, folded = (learn.Learner(model, ADAM, optax.squared_error, EXAMPLE) for _ in "ab")
    flat.step(x, targets["pose"])
    folded.step(x.reshape(2, 3, 3), targets["pose"].reshape(2, 3, 2))
    assert folded.step(x[:0], targets["pose"][:0]).loss == 0
    assert_close(flat.model, folded.model, 0)
    assert (flat.predict(x) != model(x)).all()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_restored_learner_goes_on_bit_identically(tmp_path, dtype):
    model = three_heads(eqx.nn.Dropout())
    model = jax.tree.map(lambda w: w.astype(dtype) if eqx.is_array(w) else w, model)
    first, second = (
        learn.Learner(model, ADAM, LOSSES, EXAMPLE, key=jax.random.key(seed)) for seed in (1, 2)
    )
    first.step(*batch(0, 4))
    first.sync_target(0.5)
    first.save(tmp_path / "learner")
    second.restore(tmp_path / "learner")
    assert_close(first.step(*batch(1, 4)), second.step(*batch(1, 4)), 0)
    assert_close(*((each.state, arrays(each.target_model)) for each in (first, second)), 0)


def test_a_file_whose_parts_took_different_numbers_of_steps_resumes():
    """The first release wrote it, after a step on "value" and one on all heads."""
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.flatten(ADAM))
    learner = learn.Learner(three_heads(), optimizer, LOSSES, EXAMPLE)
    learner.restore(FIXTURE.with_name("learner-uneven-v1.safetensors"))
    assert not learner.step(*batch(2, 4)).skipped
    counts = {name: state["[1][0].count"] for name, state in learner.state.optimizer.items()}
    assert counts == {"trunk": 3, "heads/value": 3, "heads/label": 2, "heads/pose": 2}


@pytest.mark.parametrize("api", ["linen", pytest.param("nnx", marks=needs_nnx)])
def test_flaxs_running_statistics_are_not_trained(api):
    x = batch(0, 4)[0]
    if api == "nnx":
        from flax import nnx

        model = nnx.BatchNorm(3, use_running_average=True, rngs=nnx.Rngs(0))
    else:
        network = nn.BatchNorm(use_running_average=True)
        model = jax.tree_util.Partial(network.apply, network.init(KEY, x[0]))
    learner = learn.Learner(model, optax.adamw(0.1), optax.squared_error, EXAMPLE)
    learner.step(x, x[::-1])
    pairs = zip(jax.tree.leaves_with_path(model), jax.tree.leaves(learner.model))
    moved = {jax.tree_util.keystr(path): (old != new).any() for (path, old), new in pairs}
    assert moved == {name: "scale" in name or "bias" in name for name in moved}


def test_the_first_file_format_opens():
    learner = learn.Learner(three_heads(), ADAM, LOSSES, EXAMPLE)
    learner.step(*batch(0, 4))
    expected = learner.state
    learner.step(*batch(1, 4))
    learner.restore(FIXTURE)
    assert_close(learner.state, expected)


@pytest.mark.parametrize(
    ("head", "optimizer", "message"),
    [
        (linear(0, 4, 3), ADAM, r"heads/pose/\w+ is float32\[2.*there, and float32\[3.* here"),
        (jnp.sin, ADAM, r"heads/pose/\w+ is float32\[2.*there, and absent here"),
        (linear(0, 4, 2), optax.sgd(0.1, 0.9), "trace.* is absent there"),
    ],
)
def test_a_file_for_another_model_names_the_leaf(head, optimizer, message):
    model = three_heads()
    learner = learn.Learner(
        learn.MultiHead(model.trunk, model.heads | {"pose": head}), optimizer, LOSSES, EXAMPLE
    )
    before = learner.state
    with pytest.raises(ValueError, match=message):
        learner.restore(FIXTURE)
    assert learner.state is before


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (
            {"valu": np.zeros(4)},
            r"'valu', but the heads with a loss are \['value', 'label', 'pose'\]",
        ),
        ({"value": np.zeros(3)}, r"targets\['value'\] has shape \[3\].*\[4\]"),
        ({"pose": np.zeros(4)}, "pose"),
        (np.zeros(4), "must be a dict"),
        ({"value": np.full(4, 2**40)}, "int32 cannot hold"),
        ({"value": np.ma.masked_equal([1.0, 9, 2, 3], 9)}, "masked array"),
    ],
)
def test_bad_targets(targets, message):
    learner = learn.Learner(three_heads(), ADAM, LOSSES, EXAMPLE)
    before = learner.state
    with pytest.raises((TypeError, ValueError), match=message):
        learner.step(np.zeros((4, 3)), targets)
    assert learner.state is before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"losses": {"valu": abs}}, "losses names the head 'valu'"),
        ({"losses": {"value": 1}}, "must be a function"),
        ({"optimizer": optax.adam}, "must be an optimiser"),
        ({"head_optimizers": {"trunk": ADAM}}, "head_optimizers names the head 'trunk'"),
        ({"loss_weights": {"pose": -1}}, "at least 0"),
        ({"model": linear(0, 3, 2)}, "has no heads"),
        ({"model": functools.partial(jnp.dot, EXAMPLE)}, "nothing can learn"),
        ({"model": three_heads(eqx.nn.BatchNorm(4, "rows", mode="batch"))}, "state of its own"),
        ({"model": Scaled(jnp.abs, three_heads().heads)}, "Scaled has a __call__ of its own"),
        ({"model": eqx.nn.Sequential([Scaled(jnp.abs, three_heads().heads)])}, "__call__"),
    ],
)
def test_bad_settings(changes, message):
    settings = {"model": three_heads(), "optimizer": ADAM, "losses": LOSSES, "example": EXAMPLE}
    with pytest.raises((TypeError, ValueError), match=message):
        learn.Learner(**settings | changes)
