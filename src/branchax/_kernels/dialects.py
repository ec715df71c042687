"""The targets that a lane's code can be written for."""

from typing import NamedTuple


class Dialect(NamedTuple):
    """All that differs between targets in the text of a kernel."""

    description: str
    headers: tuple[str, ...]  # In `include/`. They come before the lane's function.
    entry: str  # The header that comes after it, and calls it for each lane.
    team: int = 1  # The threads that work on one lane together.
    vector: int = 1  # The width of a SIMD register, in floats.
    private_size: int = 256  # An array with more elements is shared by the team.
    shared_bytes: int = 0  # Fast memory for those. The rest are in the lane's workspace.


CPU = Dialect("a CPU", ("types.h", "cpu_math.h", "operations.h"), "cpu_entry.h", vector=8)
_CUDA_HEADERS = "types.h", "cuda_math.h", "operations.h"
THREAD = Dialect("a GPU, with a thread for each lane", _CUDA_HEADERS, "cuda_entry.h")
WARP = Dialect(
    "a GPU, with a warp for each lane",
    _CUDA_HEADERS,
    "cuda_entry.h",
    team=32,
    private_size=8,
    shared_bytes=8 << 10,
)
