"""An optimiser sees one model, as in Optax, whose idle heads rest."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

from branchax import learn
from tests.learn.models import EXAMPLE, linear
from tests.support import assert_close, normal

CLIP = optax.clip_by_global_norm(0.5)
X = np.array(normal(0, 4, 3))
TARGETS = {"a": np.array(normal(1, 4, 2)), "outer/b": np.array(normal(2, 4, 2))}
LOSSES = dict.fromkeys(TARGETS, optax.squared_error)


def nested_model():
    outer = learn.MultiHead(jnp.tanh, {"b": linear(2, 2, 2)})
    return learn.MultiHead(linear(0, 3, 2), {"a": linear(1, 2, 2), "outer": outer})


def loss_of(weights, heads=tuple(TARGETS)):
    model = eqx.combine(weights, nested_model())
    outputs = jax.vmap(model)(X)
    outputs["outer/b"] = outputs["outer"]["b"]
    return sum(((outputs[name] - TARGETS[name]) ** 2).mean() for name in heads)


def weights_of(model):
    return eqx.filter(model, eqx.is_array)


def by_optax(optimizer, num_steps):
    optimizer = optax.with_extra_args_support(optimizer)

    @jax.jit
    def step(weights, state):
        value, grad = jax.value_and_grad(loss_of)(weights)
        updates, state = optimizer.update(
            grad, state, weights, value=value, grad=grad, value_fn=loss_of
        )
        return optax.apply_updates(weights, updates), state

    weights = weights_of(nested_model())
    state = optimizer.init(weights)
    for _ in range(num_steps):
        weights, state = step(weights, state)
    return weights


def in_heads(weights):
    return jax.tree.map_with_path(lambda path, _: path[0].name == "heads", weights)


OPTIMIZERS = {
    "clipped gradient": optax.chain(CLIP, optax.adamw(0.1), optax.contrib.reduce_on_plateau()),
    "clipped update": optax.chain(optax.adamw(1.0, weight_decay=0.3, mask=in_heads), CLIP),
    "branch": optax.apply_if_finite(optax.chain(CLIP, optax.sgd(0.1, 0.9)), 1),
    "flat": optax.flatten(optax.chain(CLIP, optax.adam(0.1))),
    "loss": optax.polyak_sgd(),
    "line search": optax.lbfgs(),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_with_all_heads_the_steps_are_optaxs(name):
    learner = learn.Learner(nested_model(), OPTIMIZERS[name], LOSSES, EXAMPLE)
    for _ in range(3):
        assert not learner.step(X, TARGETS).skipped
    assert_close(weights_of(learner.model), by_optax(OPTIMIZERS[name], 3), 1e-4)


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_line_search_sees_every_shard(check_vma):
    search = optax.scale_by_backtracking_linesearch(9, store_grad=True)
    optimizer = optax.chain(CLIP, optax.sgd(9.0), search)
    update = learn.Update(nested_model(), optimizer, LOSSES)
    step = jax.shard_map(
        lambda *args: update(*args, axis_name="rows"),
        mesh=jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,)),
        in_specs=(P(), P("rows"), P("rows")),
        out_specs=P(),
        check_vma=check_vma,
    )
    state, _ = jax.jit(step)(update.init(), X, TARGETS)
    assert_close(weights_of(update.model(state)), by_optax(optimizer, 1))


@pytest.mark.parametrize("way", ["learner", "jit"])
def test_an_idle_head_rests_and_adds_nothing_to_a_norm(way):
    optimizer = optax.chain(optax.add_decayed_weights(0.5), optax.trace(0.9), CLIP, optax.scale(-1))
    learner = learn.Learner(nested_model(), optimizer, LOSSES, EXAMPLE)
    step, targets = jax.jit(learner.update), TARGETS | {"a": np.full((4, 2), np.nan)}
    learner.step(X, TARGETS)
    before = learner.state
    if way == "jit":
        after = step(before, X, targets)[0]
    else:
        learner.step(X, targets)
        after = learner.state
    assert_close(*((s.weights["heads/a"], s.optimizer["heads/a"]) for s in (before, after)), 0)
    moves = jax.tree.map(jnp.subtract, after.weights, before.weights)
    np.testing.assert_allclose(optax.tree.norm(moves), 0.5, 1e-5)


def test_a_heads_own_optimiser_sees_only_that_head():
    optimizer = optax.chain(CLIP, optax.sgd(1.0))
    learner = learn.Learner(
        nested_model(), optimizer, LOSSES, EXAMPLE, head_optimizers={"outer": optimizer}
    )
    before = learner.state.weights
    learner.step(X, TARGETS)
    moves = jax.tree.map(jnp.subtract, learner.state.weights, before)
    norms = optax.tree.norm(moves.pop("heads/outer/b")), optax.tree.norm(moves)
    np.testing.assert_allclose(norms, 0.5, 1e-5)
