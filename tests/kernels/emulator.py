"""Runs the source that is written for a GPU on the CPU, with a warp's threads as fibers.

    with emulated("warp"):
        bx.vmap(fun)(batch)

This checks the code of a lane and its barriers. It says nothing of NVRTC or of XLA's launcher.
"""

import contextlib
import math
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import branchax as bx
from branchax._kernels import cpu, cuda
from branchax._kernels.dialects import THREAD, WARP, Dialect
from branchax._kernels.translate import translate
from branchax._lanes import kernel_choice

DIALECTS = {"thread": THREAD, "warp": WARP}

# A part of the key of `jax.jit`'s cache, so that a function is lowered again for each back end.
_backend = jax.make_user_context(default_value=None)


def emulated(dialect):
    """Returns a context in which kernels are always used, and are a "thread"'s or a "warp"'s."""
    return using(Emulator(DIALECTS[dialect]))


@contextlib.contextmanager
def using(backend):
    """Puts a back end in the place of the CPU's own, under `bx.kernels("always")`."""
    swapped = mock.patch.dict(kernel_choice.BACKENDS, cpu=backend)
    with swapped, _backend(backend), bx.kernels("always"):
        yield


def header(name):
    return (Path(__file__).parent / name).read_text()


def with_fake_cuda(kernel):
    """Returns a GPU's source as plain C++, in which `CALL_LANES(buffers)` is one thread's work."""
    count = kernel.source.partition("\n")[0].count("void*")
    pointers = "".join(f"(buffers)[{number}], " for number in range(count))
    call = f"#define CALL_LANES(buffers) lanes({pointers}(char*)(buffers)[{count}])"
    return "\n".join([header("fake_cuda.h"), kernel.source, call, ""])


@dataclass(frozen=True)
class Emulator:
    """A back end, with the functions that `kernel_choice.BACKENDS` asks for."""

    dialect: Dialect

    check_available = staticmethod(cpu.check_available)

    def write(self, block, mapped, grid, is_wide=None):
        return translate(block, mapped, len(grid), self.dialect)

    def build(self, kernel):
        source = with_fake_cuda(kernel) + header("fake_launcher.h")
        # If they were visible, all the kernels in a process would share their static variables.
        return cpu._register(source, (*cpu._command(), "-O0", "-fvisibility=hidden"))

    def launch(self, kernel, grid, args, types):
        num_lanes = math.prod(grid)
        workspaces = jax.ShapeDtypeStruct((num_lanes, max(kernel.workspace_bytes, 1)), np.uint8)
        aliases = {2 + argument: result for argument, result in kernel.aliases.items()}
        call = jax.ffi.ffi_call(
            self.build(kernel), [*types, workspaces], input_output_aliases=aliases
        )
        sizes = np.array(cuda.blocks_and_threads(kernel, num_lanes), np.int32)
        return call(sizes, np.array([*grid, 0], np.int32), *args)[:-1]
