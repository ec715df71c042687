"""Builds a kernel with the system's C++ compiler, and calls it through JAX's foreign interface."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from jax import Array

from branchax._kernels import cache
from branchax._kernels.dialects import CPU
from branchax._kernels.program import Block, Unsupported
from branchax._kernels.translate import Kernel, Layout, translate

MAX_WORKSPACE_BYTES = 1 << 30
_REGISTERING = threading.Lock()
_FLAGS = (
    *("-x", "c++", "-std=c++17", "-O2", "-fpeel-loops", "-march=native", "-fopenmp-simd", "-w"),
    *("-fno-math-errno", "-fno-trapping-math", "-fno-exceptions", "-fPIC"),
    # Only the loops that are marked are vectorised. GCC 12 gets some of the other ones wrong.
    *("-fno-tree-vectorize", "-ftree-slp-vectorize"),
    # Or a loop that copies becomes a `memcpy`, whose narrow stores stall the wide loads after them.
    "-fno-builtin",
)


def check_available() -> None:
    """Raises `Unsupported` unless there is a C++ compiler that runs."""
    _compiler_macros(_command())


def write(
    block: Block, layout: Layout, grid: tuple[int, ...], is_wide: bool | None = None
) -> Kernel:
    """Returns the kernel for a block. `is_wide` matters only on a GPU."""
    kernel = translate(block, layout, len(grid), CPU)
    if kernel.workspace_bytes > MAX_WORKSPACE_BYTES:
        raise Unsupported(f"a lane needs {kernel.workspace_bytes:,} bytes of working memory")
    return kernel


def build(kernel: Kernel) -> str:
    """Compiles and registers a kernel. Returns its FFI target, which every process names alike."""
    with _REGISTERING:  # XLA refuses a second library under a name that it knows.
        return _register(kernel.source, _command())


def launch(
    kernel: Kernel,
    grid: tuple[int, ...],
    args: Sequence[Array],
    types: Sequence[jax.ShapeDtypeStruct],
) -> Sequence[Array]:
    """Runs a kernel on a grid of lanes, and returns its results, which have these `types`."""
    aliases = {1 + argument: result for argument, result in kernel.aliases.items()}
    call = jax.ffi.ffi_call(build(kernel), types, input_output_aliases=aliases)
    return call(np.array([*grid, 0], np.int32), *args)


def _command() -> tuple[str, ...]:
    """Returns the compiler's command, with its flags."""
    if os.name != "posix":
        raise Unsupported("kernels are built only on Linux and macOS")
    try:
        return *shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS
    except ValueError as error:
        raise Unsupported(f"the variable CXX is not a command ({error})") from None


def _run(command: Sequence[str], source: str) -> str:
    """Runs the compiler on some source, and returns what it prints."""
    try:
        result = subprocess.run(
            [*command, "-"], input=source, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise Unsupported(
            f"the C++ compiler `{command[0]}` cannot be run ({error.strerror})"
        ) from None
    if result.returncode:
        lines = [line for line in result.stderr.splitlines() if "error" in line]
        raise Unsupported(f"`{command[0]}` failed: {lines[0] if lines else result.stderr.strip()}")
    return result.stdout


@functools.cache
def _compiler_macros(command: tuple[str, ...]) -> str:
    """Returns the compiler's own macros, which name its version and this processor's features."""
    return _run([*command, "-E", "-dM"], "")


@functools.cache
def _register(source: str, command: tuple[str, ...]) -> str:
    """Loads a kernel's library, from the cache or the compiler, and returns its target's name."""
    key = cache.content_hash(source, *command, _compiler_macros(command), jax.lib.__version__)
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / f"{key}.so"

            def compiled() -> bytes:
                _run([*command, f"-I{jax.ffi.include_dir()}", "-shared", "-o", str(path)], source)
                return path.read_bytes()

            # A copy is loaded, so that nothing done to the cache can reach a running program.
            path.write_bytes(cache.cached(key, compiled))
            library = ctypes.CDLL(str(path))
    except OSError as error:
        raise Unsupported(
            f"a library cannot be loaded from the temporary folder: {error}"
        ) from None
    name = f"branchax_{key[:32]}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library.handler), platform="cpu")
    return name
