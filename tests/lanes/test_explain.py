import inspect

import jax
import jax.numpy as jnp
from jax import lax

import branchax as bx
from branchax import mcts
from tests.mcts.toys import Toy

X = jax.ShapeDtypeStruct((512, 256), jnp.float32)


def model(x, w):
    x = lax.cond(x[0] > 0, lambda: jnp.tanh(x @ w), lambda: x)
    x = lax.while_loop(lambda x: x[0] < 1, lambda x: jnp.exp(x), x)
    return lax.cond(w[0, 0] > 0, jnp.sin, jnp.cos, x)


@bx.kernels("never")
def test_each_branch_and_loop_has_its_line_and_its_reason():
    fun, w = jax.jit(bx.vmap(model, (0, None))), jnp.eye(256)
    assert "note" not in str(fun.trace(X, w).jaxpr), "and this trace must not be reused"
    steps = bx.explain(fun, X, w)
    first = inspect.getsourcelines(model)[1]
    lines = [int(step.source.split(":")[1]) - first for step in steps]
    assert [(line, step.kind, step.compacted) for line, step in zip(lines, steps)] == [
        (1, "cond", False),
        (1, "cond", True),
        (2, "while", True),
        (3, "cond", False),
    ]
    for words in ("test_explain.py", "branch 1 in chunks", "512, 128", "take the same branch"):
        assert words in str(steps)
    assert str(steps).count("on 512 lanes") == 3, "both branches of a cond share one heading"


@bx.kernels("never")
def test_the_default_device_decides_the_plan(monkeypatch):
    def is_compacted():
        steps = bx.explain(bx.vmap(lambda x, w: model(x, w), (0, None)), X, jnp.eye(256))
        return [step.compacted for step in steps]

    on_a_cpu = is_compacted()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert is_compacted() != on_a_cpu
    for device in "cpu", jax.devices("cpu")[0]:
        with jax.default_device(device):
            assert is_compacted() == on_a_cpu


def test_batched_switch_and_its_derivative():
    def loss(x, name):
        return bx.batched_cond(x[:, 0] > 0, getattr(jnp, name), jnp.negative, x).sum()

    steps = bx.explain(jax.grad(loss), X, name="sin")
    compacted = [step.kind for step in steps if step.compacted]
    assert compacted == ["batched_switch", "batched_switch's derivative"]
    assert all("test_explain.py" in step.source for step in steps)


@bx.kernels("never")
def test_the_search():
    def explained(**options):
        return bx.explain(
            lambda *args: Toy().call(mcts, "stochastic", *args, **options), *Toy().inputs()
        )

    selection, networks = explained()
    assert (selection.compacted, networks.compacted) == (True, False)
    assert "cost less" in networks.reason
    assert "toys.py" in selection.source
    selection, networks = explained(strategy="compact", qtransform=mcts.Tree.qvalues)
    assert (selection.action, networks.compacted) == ("runs at every level", True)


def test_nothing_to_explain():
    assert "No branch or loop" in str(bx.explain(jnp.sin, X))
