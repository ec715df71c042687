"""Runs a kernel as a program of its own, under the address and undefined-behaviour sanitizers."""

import math
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from branchax._kernels import cuda, translate
from branchax._kernels.code import Code
from branchax._kernels.dialects import CPU
from tests.kernels.emulator import header, with_fake_cuda

_COMMAND = [
    *("c++", "-x", "c++", "-std=c++17", "-w", "-O0", "-ftrivial-auto-var-init=pattern"),
    *("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"),
]
_OPTIONS = {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}


class _SeparateArrays(Code):
    """Gives each array memory of just its size. In one workspace, an overrun would not show."""

    def allocate(self, size, dtype, *, private=False):
        storage = super().allocate(size, dtype, private=private)
        if not storage.is_private:
            self.declarations[-1] = f"static {storage.dtype} {storage.name}[{storage.size}];"
        return storage

    def release(self, storage):
        pass


def write(block, mapped, grid, dialect):
    with mock.patch.object(translate, "Code", _SeparateArrays):
        return translate.translate(block, mapped, len(grid), dialect)


def run(kernel, grid, args, types):
    """Returns the results, having checked that only the aliased arguments were changed."""
    junk = [np.full(math.prod(x.shape) * x.dtype.itemsize, 0xA5, np.uint8) for x in types]
    buffers = [np.array([*grid, 0], np.int32), *args, *junk]
    again = {1 + len(args) + result: 1 + argument for argument, result in kernel.aliases.items()}
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "kernel"
        _call([*_COMMAND, "-o", program, "-"], _source(kernel, math.prod(grid)).encode())
        output = _call(
            [program, *(f"={again[k]}" if k in again else x.nbytes for k, x in enumerate(buffers))],
            b"".join(x.tobytes() for k, x in enumerate(buffers) if k not in again),
            _OPTIONS,
        )
    _, *after = np.split(np.frombuffer(output, np.uint8), np.cumsum([x.nbytes for x in buffers]))
    for number, (old, new) in enumerate(zip(args, after)):
        assert number in kernel.aliases or old.tobytes() == new.tobytes(), "An input was changed."
    return [y.view(x.dtype).reshape(x.shape) for x, y in zip(types, after[len(args) :])]


def _source(kernel, num_lanes):
    if kernel.dialect is CPU:
        source = kernel.source.removesuffix(translate._header(CPU.entry))
        lanes = f"for (int k = 0; k < {num_lanes}; k++) kernel::run_lane(k, 0, 0, (void**)buffers);"
        launch = f"[] {{ {lanes} return true; }}()"
    else:
        # No array is in the workspace, but the entry computes an address in it.
        source = with_fake_cuda(kernel).replace("lane * WORKSPACE_BYTES", "0")
        blocks, threads = cuda.blocks_and_threads(kernel, num_lanes)
        launch = f"fake::launch({blocks}, {threads}, TEAM > 1, [] {{ CALL_LANES(buffers); }})"
    return f"{source}#define LAUNCH(buffers) {launch}\n{header('sanitized_main.h')}"


def _call(command, data, env=None):
    result = subprocess.run(list(map(str, command)), input=data, capture_output=True, env=env)
    assert not result.returncode, result.stderr.decode(errors="replace")[:2000]
    return result.stdout
