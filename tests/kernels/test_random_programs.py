"""A sample of the fuzzer's programs on every target, and proof that its targets catch faults."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import branchax as bx
from branchax._kernels.dialects import CPU, THREAD, WARP
from branchax._kernels.program import lower
from tests.kernels import sanitizers
from tests.kernels.emulator import Emulator, using
from tests.kernels.fuzz import PACK, TARGETS, pack_at

ROWS = np.arange(3 * 40, dtype=np.int32).reshape(3, 40)


@pytest.mark.parametrize("first", range(0, 12 * PACK, PACK))
def test_random_programs_agree_with_jax(first):
    with jax.enable_x64():
        pack_at(first).check(TARGETS[first // PACK % len(TARGETS)])


@dataclass(frozen=True)
class Edited(Emulator):
    old: str
    new: str

    def write(self, *args):
        kernel = super().write(*args)
        assert self.old in kernel.source
        return replace(kernel, source=self.new.join(kernel.source.rsplit(self.old, 1)))


def mirrored(x):
    return (y := x * x) - y[::-1]


def test_the_emulator_shows_a_missing_barrier():
    # One barrier ends the loop that writes `y`, and the next starts the loop that reads it.
    between = "  barrier();\n  barrier();\n"
    with using(Edited(WARP, between, "  barrier();\n")):
        np.testing.assert_array_equal(bx.vmap(mirrored)(ROWS), jax.vmap(mirrored)(ROWS))
    with using(Edited(WARP, between, "")):
        assert (bx.vmap(mirrored)(ROWS) != jax.vmap(mirrored)(ROWS)).any()


def test_the_emulator_shows_a_barrier_that_some_threads_miss():
    faulty = Edited(WARP, "  barrier();", "  if (member) barrier();")
    with using(faulty), pytest.raises(jax.errors.JaxRuntimeError, match="threads parted ways"):
        bx.vmap(mirrored)(ROWS).block_until_ready()


@pytest.mark.parametrize(
    ("dialect", "is_computed", "report"),
    [(CPU, False, "heap-buffer-overflow"), (THREAD, True, "bounds"), (WARP, True, "bounds")],
    ids=["argument", "stack", "shared"],
)
def test_the_sanitizers_show_a_read_one_past_the_end(dialect, is_computed, report):
    def lane(x, i):
        return [jax.lax.dynamic_slice(jnp.cumsum(x) if is_computed else x, [i], [1])]

    types = [jax.ShapeDtypeStruct(shape, np.int32) for shape in ((40,), ())]
    kernel = sanitizers.write(lower(lane, types), [(True,)] * 2, (3,), dialect)
    kernel = replace(kernel, source=kernel.source.replace(", 39);", ", 40);"))
    with pytest.raises(AssertionError, match=report):
        sanitizers.run(kernel, (3,), [ROWS, np.full(3, 99, np.int32)], [ROWS[:, :1]])
