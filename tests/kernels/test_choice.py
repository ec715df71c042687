"""When a kernel is taken, each reason for the plain path, and what the user is told."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import branchax as bx
from branchax._kernels import cpu, cuda, program
from branchax._lanes.kernel_choice import KernelRequest
from branchax._lanes.lane_function import lane_map
from tests.kernels.emulator import Emulator, using
from tests.support import assert_close, normal, stablehlo, start_python

X = normal(0, 4, 6)


def mapped(fun, mode):
    """Asks for a kernel, as the search does."""
    return lambda x: lane_map(fun, x, plain=jax.vmap(fun), request=KernelRequest("a test", mode))


def has_kernel(fun, x, platform="cpu"):
    return "@branchax_" in stablehlo(lambda x: fun(x), x, platform=platform)


def check_plain_path(fun, reason, x=X):
    """Under "auto" the result is right and `explain` gives the reason, which "always" raises."""
    assert not has_kernel(mapped(fun, "auto"), x)
    assert_close(jax.jit(mapped(fun, "auto"))(x), jax.jit(jax.vmap(fun))(x))
    step = bx.explain(mapped(fun, "auto"), x)[0]
    assert (step.action, step.kernel) == ("no kernel", "")
    assert re.search(reason, step.reason)
    with pytest.raises(ValueError, match=f"a test cannot be a kernel, because .*{reason}"):
        jax.jit(mapped(fun, "always"))(x)


def test_a_request_is_granted_unless_it_says_never():
    assert has_kernel(mapped(jnp.cumsum, "auto"), X)
    assert not has_kernel(mapped(jnp.cumsum, "never"), X)
    assert_close(mapped(jnp.cumsum, "auto")(X), jnp.cumsum(X, axis=1))


def test_explain_gives_the_kernel_and_its_source():
    (step,) = explanation = bx.explain(mapped(jnp.cumsum, "auto"), X)
    assert "void run_lane(" in step.kernel
    assert re.fullmatch(
        r".*test_choice.py:\d+.*: a test on 4 lanes\n    one kernel: built for a CPU",
        repr(explanation),
    )


def test_the_mode_is_part_of_the_key_of_jits_cache():
    fun = jax.jit(bx.vmap(jnp.cumsum))
    for mode, expected in ("always", True), ("never", False), ("auto", False), ("always", True):
        with bx.kernels(mode):
            assert ("@branchax_" in fun.lower(X).as_text()) == expected


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match=r"mode.*sometimes"), bx.kernels("sometimes"):
        pass


@pytest.mark.parametrize(
    ("mode", "printed"), [("always", "one kernel"), ("yes", "BRANCHAX_KERNELS")]
)
def test_the_environment_sets_the_mode(mode, printed, monkeypatch):
    monkeypatch.setenv("BRANCHAX_KERNELS", mode)
    script = "import branchax as bx, numpy; print(bx.explain(bx.vmap(abs), numpy.ones(2)))"
    assert printed in "".join(start_python("-c", script).communicate())


def test_a_tpu_takes_the_plain_path():
    assert not has_kernel(mapped(jnp.cumsum, "auto"), X, "tpu")
    with pytest.raises(ValueError, match="only for CPUs and NVIDIA's GPUs"):
        has_kernel(mapped(jnp.cumsum, "always"), X, "tpu")


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [
        ("no-such-compiler", "`no-such-compiler` cannot be run"),
        ("false", "`false` failed"),
        ("c++ -Drun_lane=1", "failed: .*error"),
        ("true", "cannot be loaded"),
        ("c++ 'unclosed", "CXX"),
    ],
)
def test_a_missing_or_failing_compiler_gives_the_plain_path(compiler, reason, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    check_plain_path(jnp.cumsum, reason)


def test_an_exported_program_takes_the_plain_path():
    exported = jax.export.export(jax.jit(mapped(jnp.cumsum, "auto")))(X)
    assert_close(exported.call(X), jnp.cumsum(X, axis=1))
    with pytest.raises(ValueError, match="an exported program cannot hold one"):
        jax.export.export(jax.jit(mapped(jnp.cumsum, "always")))(X)


@pytest.mark.parametrize("shape", ["lanes, 6", "4, width"])
def test_symbolic_shapes_can_be_exported(shape):
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), X.dtype)
    exported = jax.export.export(jax.jit(mapped(jnp.sin, "auto")))(symbolic)
    assert_close(exported.call(X), jnp.sin(X))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_lanes_that_xla_splits_take_the_plain_path_and_stay_split(kind):
    sharding = NamedSharding(jax.make_mesh((2,), ("lanes",), (kind,)), P("lanes"))
    x = jax.device_put(X, sharding)
    with jax.set_mesh(sharding.mesh):
        check_plain_path(jnp.cumsum, "under shard_map, each device would run the kernel", x)
        assert jax.jit(mapped(jnp.cumsum, "auto"))(x).sharding.is_equivalent_to(sharding, 2)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_under_shard_map_each_device_runs_the_kernel(kind):
    mesh = jax.make_mesh((2,), ("lanes",), (kind,))
    x = jax.device_put(X, NamedSharding(mesh, P("lanes")))
    fun = jax.shard_map(mapped(jnp.cumsum, "auto"), in_specs=P("lanes"), out_specs=P("lanes"))
    with jax.set_mesh(mesh):
        assert has_kernel(fun, x)
        assert bx.explain(fun, x)[0].action == "one kernel"
        assert_close(jax.jit(fun)(x), np.cumsum(X, axis=1))


def far_apart(x):
    return lax.reduce_window(x, 0.0, lax.add, (1,), (2**30,), "VALID", base_dilation=(2**30,))


def slices_of_slices(x):
    start, x = x[0].astype(int), jnp.tile(x, 200)
    while len(x) > 1:
        x = lax.dynamic_slice(x, [start], [len(x) - 1], allow_negative_indices=False)
    return x


def with_callback(x):
    return jax.pure_callback(np.sin, x, x, vmap_method="sequential")


@pytest.mark.parametrize(
    ("fun", "reason"),
    [
        (lambda x: jnp.linalg.eigvalsh(jnp.diag(x * x)), "library routine"),
        (lambda x: jnp.abs(x + 1j), "the type complex"),
        (lambda x: x.astype(jnp.float8_e5m2).astype(x.dtype), "the type f8E5M2"),
        (lambda x: jnp.sum(jnp.tile(x, 3000) > 0, dtype=x.dtype), "more than 16,384 floats"),
        (with_callback, "cannot export"),
    ],
    ids=["routine", "complex", "float8", "long sum", "callback"],
)
def test_an_unsupported_program_takes_the_plain_path(fun, reason):
    check_plain_path(fun, reason)


@pytest.mark.parametrize(
    ("fun", "reason"),
    [
        (lambda x: lax.rng_bit_generator(x[:4].view("uint32"), (2,)), "`rng_bit_generator`"),
        (lambda x: jnp.broadcast_to(x, (2**28, 6)), "an array of more than"),
        (lambda x: jnp.sort(jnp.broadcast_to(x, (2**26, 6)))[0], "bytes of working memory"),
        (
            lambda x: jax.jit(lambda x: jnp.asarray(np.arange(2**20 + 1))[x])(x.astype(int)),
            "constants",
        ),
        (far_apart, "pads or dilates an axis"),
        (slices_of_slices, "nested too deeply"),
    ],
    ids=["operation", "array", "workspace", "constants", "dilation", "depth"],
)
def test_other_reasons_are_explained(fun, reason):
    assert reason in bx.explain(mapped(fun, "auto"), X)[0].reason


def test_a_program_that_is_too_long_takes_the_plain_path(monkeypatch):
    monkeypatch.setattr(program, "MAX_OPERATIONS", 2)
    check_plain_path(lambda x: jnp.sin(jnp.cos(jnp.tan(x))), "more than 2 operations")


def test_a_side_effect_takes_the_plain_path_and_still_happens():
    seen = []

    def lane(x):
        jax.debug.callback(lambda x: seen.append(float(x)), x[0])
        return x + 1

    jax.jit(mapped(lane, "auto"))(X)
    jax.effects_barrier()
    assert sorted(seen) == sorted(X[:, 0].tolist())
    check_plain_path(lane, "side effect")


def test_always_refuses_a_collective():
    with bx.kernels("always"), pytest.raises(ValueError, match=r"`psum.*` at .* is a collective"):
        bx.vmap(lambda x: lax.psum(x, "lanes"), axis_name="lanes")(X)


class PretendCard(Emulator):
    """The GPU's own checks and choice of dialect, on the emulator."""

    check_available = staticmethod(cuda.check_available)
    write = staticmethod(cuda.write)


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(cuda, "_nvrtc", cpu.check_available)
    monkeypatch.setattr(cuda, "_cards", jax.devices)
    monkeypatch.setattr(cuda, "launch", (card := PretendCard(object())).launch)
    cuda._problem_with_card.cache_clear()
    with using(card):
        yield card
    cuda._problem_with_card.cache_clear()


def test_a_card_that_passes_its_check_gives_a_narrow_lane_a_thread_and_a_wide_one_a_warp(card):
    for x, team in (X, "a thread"), (normal(0, 70, 40), "a warp"):
        assert team in bx.explain(mapped(jnp.sort, "auto"), x)[0].reason
        assert_close(jax.jit(mapped(jnp.sort, "always"))(x), np.sort(x))


@pytest.mark.parametrize(
    ("fault", "reason"), [("raises", "no such target"), ("skips a block", "results differ")]
)
def test_a_card_that_fails_its_check_warns_once_and_gives_the_plain_path(
    card, fault, reason, monkeypatch
):
    def launch(kernel, grid, args, types):
        if fault == "raises":
            raise RuntimeError("no such target")
        return card.launch(kernel, (64,), args, types)

    monkeypatch.setattr(cuda, "launch", launch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_plain_path(jnp.cumsum, f"a trial kernel failed on this GPU: .*{reason}")
    assert [reason in str(warning.message) for warning in caught] == [True]
