import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

from branchax import learn
from tests.learn.models import EXAMPLE, KEY, LOSSES, arrays, batch, linear, three_heads
from tests.support import Spy, assert_close, compilations

ADAMW = optax.adamw(optax.linear_schedule(0.1, 0.01, 4), weight_decay=0.1)
OPTIONS = {"head_optimizers": {"pose": optax.sgd(0.2, 0.9)}, "loss_weights": {"label": 0.5}}
SCHEDULE = [["value"], ["value", "label", "pose"], ["label", "pose"], [], ["value"], ["pose"]]


def by_hand():
    """Optax on the present heads, with their missing targets left out by indexing."""
    model, states, losses = three_heads(), {}, []
    for seed, names in enumerate(SCHEDULE):
        x, targets = batch(seed, 6)

        def loss(model, x=x, targets=targets, names=names):
            outputs, total = jax.vmap(model)(x), 0.0
            for name in names:
                seen = targets[name] >= 0 if name == "label" else ~np.isnan(targets[name])
                mean = LOSSES[name](outputs[name][seen], targets[name][seen]).mean()
                total += OPTIONS["loss_weights"].get(name, 1) * mean
            return total

        value, gradient = eqx.filter_jit(eqx.filter_value_and_grad(loss))(model)
        losses.append(value)
        for name in [*names, "trunk"] if names else []:

            def part(model, name=name):
                return model.trunk if name == "trunk" else model.heads[name]

            optimizer, weights = OPTIONS["head_optimizers"].get(name, ADAMW), arrays(part(model))
            state = states.get(name) or optimizer.init(weights)
            updates, states[name] = optimizer.update(part(gradient), state, weights)
            model = eqx.tree_at(part, model, eqx.apply_updates(part(model), updates))
    return arrays(model), np.array(losses)


@pytest.fixture(scope="module")
def expected():
    return by_hand()


def with_gaps_for_the_others(seed, names):
    (x, targets), nothing = batch(seed, 6), batch(seed, 6, missing=1)[1]
    return x, nothing | {name: targets[name] for name in names}


def sharded(update, **options):
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (P(), P("rows"), P("rows")), "out_specs": P()}
    return jax.jit(jax.shard_map(update, mesh=mesh, **specs, **options))


def test_the_learner_matches_optax(expected):
    learner, losses = learn.Learner(three_heads(), ADAMW, LOSSES, EXAMPLE, **OPTIONS), []
    for seed, names in enumerate(SCHEDULE):
        x, targets = with_gaps_for_the_others(seed, names)
        report = learner.step(x, targets if seed % 2 else {name: targets[name] for name in names})
        assert {name for name, count in report.counts.items() if count} == set(names)
        losses.append(report.loss)
    assert_close(arrays(learner.model), expected[0])
    np.testing.assert_allclose(losses, expected[1], 1e-5)


@pytest.mark.parametrize("way", ["jit", "shard_map", "shard_map unchecked", "vmap"])
def test_presence_known_only_at_run_time(expected, way):
    update = learn.Update(three_heads(), ADAMW, LOSSES, **OPTIONS)

    def mapped(*args):
        pairs = jax.tree.map(lambda a: jnp.stack([a, a]), args)
        return jax.tree.map(lambda a: a[1], jax.vmap(update)(*pairs))

    step = {
        "jit": jax.jit(update),
        "shard_map": sharded(update),
        "shard_map unchecked": sharded(lambda *a: update(*a, axis_name="rows"), check_vma=False),
        "vmap": jax.jit(mapped),
    }[way]
    state = update.init()
    for seed, names in enumerate(SCHEDULE):
        before, (state, report) = state, step(state, *with_gaps_for_the_others(seed, names))
        np.testing.assert_allclose(report.loss, expected[1][seed], 1e-5)
        for part in (f"heads/{name}" for name in LOSSES if name not in names):
            assert_close(*((s.weights[part], s.optimizer[part]) for s in (state, before)), 0)
    assert_close(arrays(update.model(state)), expected[0])


def watched(forward, backward):
    @jax.custom_vjp
    def identity(x):
        return forward(x)

    identity.defvjp(lambda x: (forward(x), None), lambda _, cotangent: (backward(cotangent),))
    return identity


def test_an_idle_head_and_its_own_trunk_run_neither_way():
    spies = [Spy() for _ in range(4)]
    inner = learn.MultiHead(watched(*spies[:2]), {"deep": watched(*spies[2:])})
    model = learn.MultiHead(linear(0, 3, 2), {"busy": linear(1, 2, 2), "outer": inner})
    losses = {"busy": optax.squared_error, "outer": {"deep": optax.squared_error}}
    update, (x, targets) = learn.Update(model, ADAMW, losses), batch(0, 4, missing=0)
    step, pose = jax.jit(update), targets["pose"]
    step(update.init(), x, {"busy": pose, "outer/deep": pose * np.nan})
    assert [len(spy.batches) for spy in spies] == [0] * 4
    step(update.init(), x, {"busy": pose, "outer/deep": pose})
    assert [len(spy.batches) for spy in spies] == [4] * 4


def test_shards_agree_when_one_has_no_target_and_draw_as_one_device():
    update = learn.Update(three_heads(eqx.nn.Dropout()), ADAMW, LOSSES)
    x, targets = batch(0, 6)
    targets["value"][3:], targets["label"][:] = np.nan, -1
    assert_close(*(f(update.init(), x, targets) for f in (sharded(update), jax.jit(update))))


def test_a_batch_split_over_an_explicit_axis():
    model = learn.MultiHead(eqx.nn.Dropout(), {"pose": linear(0, 3, 2)})
    update, (x, targets) = learn.Update(model, ADAMW, {"pose": LOSSES["pose"]}), batch(0, 4)
    data = x, {"pose": targets["pose"]}
    expected = jax.jit(update)(update.init(), *data)
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))):
        result = jax.jit(update)(update.init(), *jax.device_put(data, P("rows")))
    assert_close(*jax.device_get([(state.weights, report) for state, report in (result, expected)]))


def test_donation_spares_the_model_and_a_negative_row_weight_skips_the_step():
    head, key = linear(0, 3, 2), jax.random.key(1)
    model = learn.MultiHead(jnp.abs, {"pose": head, "copy": head})
    update, (x, targets) = learn.Update(model, ADAMW, {"pose": LOSSES["pose"]}), batch(0, 2, 0)
    step = jax.jit(update, donate_argnums=0)
    for weights, skipped in ([1, 1], False), ([3, -1], True):
        state, data = update.init(key), {"pose": targets["pose"]}
        assert step(state, x, data, row_weights=np.array(weights))[1].skipped == skipped
    assert not head.weight.is_deleted()
    with pytest.raises(TypeError, match="state must come from init"):
        update(model, x, data)


def test_a_missing_target_is_replaced_by_one_in_the_losss_domain():
    def log_ratio(output, target):
        return (output - jnp.log(target)) ** 2

    x, target = batch(0, 3)[0], np.array([np.nan, 2.0, 3.0])
    gappy, whole = (learn.Learner(linear(0, 3, "scalar"), ADAMW, log_ratio, EXAMPLE) for _ in "ab")
    assert not gappy.step(x, target).skipped
    whole.step(x[1:], target[1:])
    assert_close(gappy.state, whole.state)
    assert gappy.step(x, target * np.nan).loss == 0
    assert_close(gappy.model, whole.model)


def test_padding_changes_nothing_and_row_weights_count_rows():
    learner = learn.Learner(three_heads(eqx.nn.Dropout()), ADAMW, LOSSES, EXAMPLE, key=KEY)
    x, targets = batch(0, 5)
    unpadded = jax.jit(learner.update)(learner.state, x, targets)
    report = learner.step(x, targets)
    assert_close((learner.state, report), unpadded)

    weighted, repeated = (
        learn.Learner(linear(0, 3, 2), ADAMW, LOSSES["pose"], EXAMPLE) for _ in "ab"
    )
    times = [2, 0, 1, 3, 1]
    weighted.step(x, targets["pose"], row_weights=times)
    repeated.step(x.repeat(times, 0), targets["pose"].repeat(times, 0))
    assert_close(weighted.state, repeated.state)


def test_dropout_differs_by_row_and_step_and_is_off_in_predictions():
    spy = Spy()
    model = eqx.nn.Sequential([eqx.nn.Dropout(), learn.MultiHead(spy, {"sum": linear(0, 64, 1)})])
    learner = learn.Learner(model, ADAMW, {"sum": optax.squared_error}, np.ones(64))
    for _ in range(2):
        learner.step(np.ones((2, 64)), {"sum": np.ones((2, 1))})
    assert len({tuple(row) for row in spy.batches}) == 4
    head = learner.model.layers[1].heads["sum"]
    assert_close(learner.predict(np.ones(64))["sum"], head(jnp.ones(64)))
    assert (head.weight != model.layers[1].heads["sum"].weight).any()


@pytest.mark.parametrize("fault", ["input", "target", "gradient", "overflow"])
def test_a_step_that_is_not_finite_is_skipped(fault):
    losses = LOSSES | {"value": lambda output, target: jnp.abs(output * target) ** 0.5}
    learner = learn.Learner(
        three_heads(),
        ADAMW,
        losses,
        EXAMPLE,
        loss_weights={"pose": 1e25 if fault == "overflow" else 1},
    )
    before, (x, targets) = learner.state, batch(0, 4)
    x[0, 0] = np.nan if fault == "input" else 1
    targets["value"][0] = {"target": np.inf, "gradient": 0}.get(fault, 1)
    assert learner.step(x, targets).skipped and learner.state.num_skipped == 1
    assert_close(learner.state[:2], before[:2], 0)


@pytest.mark.parametrize("way", ["learner", "jit"])
def test_a_step_that_makes_any_weight_infinite_is_skipped_as_a_whole(way):
    infinite_at_first = {"pose": optax.sgd(lambda step: 0.1 / jnp.sqrt(step))}
    learner = learn.Learner(
        three_heads(), ADAMW, LOSSES, EXAMPLE, head_optimizers=infinite_at_first
    )
    before = learner.state
    if way == "jit":
        state, report = jax.jit(learner.update)(before, *batch(0, 4))
    else:
        report, state = learner.step(*batch(0, 4)), learner.state
    assert report.skipped and state.num_skipped == 1
    assert_close(state[:2], before[:2], 0)


def test_compilations_do_not_grow_with_the_sets_of_heads():
    names = "abcde"
    model = learn.MultiHead(linear(0, 3, 2), {name: linear(1, 2, 2) for name in names})
    clipped = optax.chain(optax.clip_by_global_norm(1), ADAMW)
    learner = learn.Learner(model, clipped, dict.fromkeys(names, optax.squared_error), EXAMPLE)
    x, targets = batch(0, 4)
    for chosen in "abc", "cde":
        learner.step(x, dict.fromkeys(chosen, targets["pose"]))
    with compilations() as compiled:
        for chosen in "ab", "ae", "bcd", "abde", "ce":
            learner.step(x[:3], dict.fromkeys(chosen, targets["pose"][:3]))
        only_first = np.full((4, 2), np.nan)
        only_first[0] = 1
        chosen = {"a": only_first, "b": np.ones((4, 2)), "c": np.ones((4, 2))}
        learner.step(x, chosen, row_weights=[0, 1, 1, 1])
    assert not compiled
