"""NVRTC builds the GPU's source, and NVIDIA's assembler accepts the PTX, as a driver must."""

import re
import subprocess
from importlib import metadata

import jax
import pytest

from branchax._kernels import cuda
from branchax._kernels.program import Unsupported, lower
from branchax._kernels.translate import Kernel, translate
from tests.kernels.emulator import DIALECTS
from tests.kernels.fuzz import PACK, pack_at
from tests.kernels.test_elementwise import ROUNDED, exact_operations
from tests.kernels.values import FLOATS, INTEGERS


@pytest.fixture(autouse=True)
def wide_types():
    with jax.enable_x64():
        yield


def assemble(kernel, folder):
    """Builds a kernel as far as an H100's machine code, and returns its PTX."""
    (ptxas,) = (path for path in metadata.files("nvidia-cuda-nvcc") if path.name == "ptxas")
    (folder / "lanes.ptx").write_text(ptx := cuda.build(kernel))
    command = [ptxas.locate(), "--gpu-name=sm_90", "--opt-level=0", "lanes.ptx"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return ptx


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("first", range(0, 6 * PACK, PACK))
def test_random_programs_build(first, dialect, tmp_path):
    pack = pack_at(first)
    kernel = translate(pack.block, pack.mapped, len(pack.grid), DIALECTS[dialect])
    ptx = assemble(kernel, tmp_path)
    # XLA passes the grid, the arguments, the results and the workspaces, each as one pointer.
    parameters = re.search(r"\.entry lanes\((.*?)\)", ptx, re.S)[1]
    assert parameters.count(".u64") == 2 + len(pack.args) + len(pack.block.results)
    assert ("bar.warp.sync" in ptx) == (dialect == "warp")


@pytest.mark.parametrize("dtype", [*FLOATS, INTEGERS[0], INTEGERS[-1]], ids=str)
def test_every_elementwise_operation_builds_for_the_oldest_driver(dtype, tmp_path):
    functions = list(exact_operations(dtype).values())
    if dtype in FLOATS:
        functions += [*ROUNDED.values(), lambda x, y: jax.lax.cbrt(x)]
    types = [jax.ShapeDtypeStruct((40,), dtype)] * 2
    block = lower(lambda x, y: [fun(x, y) for fun in functions], types)
    ptx = assemble(cuda.write(block, [(True,)] * 2, (3,)), tmp_path)
    # That of CUDA 13.0. The assembler refuses any instruction that is newer.
    assert re.findall(r"^\.version (.*)", ptx, re.M) == ["9.0"]


def test_source_that_does_not_build_gives_nvrtcs_reason():
    with pytest.raises(Unsupported, match=r"NVRTC failed: .*nonsense"):
        cuda.build(Kernel("int x = nonsense;", DIALECTS["thread"], {}, 0, 0))
