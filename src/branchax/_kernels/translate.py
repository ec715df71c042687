"""Writes the whole source of a kernel: one lane's function, and the entry that runs every lane."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple

from branchax._kernels import analysis
from branchax._kernels.arrays import Array, Storage
from branchax._kernels.code import Code
from branchax._kernels.dialects import Dialect
from branchax._kernels.dtypes import BOOL, I32, U8
from branchax._kernels.emitter import Emitter, scalar
from branchax._kernels.ops import RULES
from branchax._kernels.program import Block, Unsupported, Value

# The lanes form a grid, with an axis for each `vmap`. This says, for one argument, which of those
# axes it has. It is shared along the others.
Mapped = tuple[bool, ...]


class WholeArrays(NamedTuple):
    """Every lane gets the whole of each argument and result, and finds its own part of them.

    Its function is `(lane's number, *arguments, *results) -> results`. The results come unwritten,
    and the lanes together must write each element once. So a lane's part may be strided or ragged.
    """

    is_wide: bool  # Whether a lane gets a warp on a GPU.


Layout = Sequence[Mapped] | WholeArrays


@dataclass(frozen=True)
class Kernel:
    """A kernel's source, and what launching it needs.

    Its buffers are the grid's shape as 32-bit integers, the arguments, and then the results.
    """

    source: str
    dialect: Dialect
    aliases: dict[int, int]  # From each argument that is updated in place, to its result.
    workspace_bytes: int  # For each lane.
    widest_loop: int


def translate(block: Block, layout: Layout, rank: int, dialect: Dialect) -> Kernel:
    """Returns the kernel that runs `block` on a grid of lanes with `rank` axes."""
    code = Code(dialect)
    aliases = {}
    code.declarations.append("const i32* grid = (const i32*)buffers[0];")
    code.declarations.append("const i32 zero = hidden_zero();")
    try:
        if isinstance(layout, WholeArrays):
            num_buffers = len(block.arguments)
            _write_on_whole_arrays(code, block)
        else:
            num_buffers = 1 + len(block.arguments) + len(block.results)
            aliases = _aliases(block, layout)
            _write_on_rows(code, block, layout, rank, aliases)
    except RecursionError:
        raise Unsupported("its slices or loops are nested too deeply") from None

    buffers = [f"buffer{number}" for number in range(num_buffers)]
    lines = [
        f"#define PARAMETERS {', '.join(f'void* {name}' for name in buffers)}",
        f"#define BUFFERS {', '.join(buffers)}",
        f"constexpr int NUM_BUFFERS = {len(buffers)}, GRID_RANK = {rank}, TEAM = {dialect.team};",
        f"constexpr long long WORKSPACE_BYTES = {code.workspace_bytes};",
        "namespace kernel {",
        *map(_header, dialect.headers),
        *code.constants,
        "LANE_FUNCTION void run_lane(i64 lane, i32 member, char* workspace, void** buffers) {",
        *(f"  {declaration}" for declaration in code.declarations),
        *code.statements,
        "}",
        "}  // namespace kernel",
        _header(dialect.entry),
    ]
    return Kernel("\n".join(lines), dialect, aliases, code.workspace_bytes, code.widest_loop)


def _write_on_rows(
    code: Code, block: Block, mapped: Sequence[Mapped], rank: int, aliases: dict[int, int]
) -> None:
    """Writes a lane that reads its own row of each argument, and writes one of each result."""
    first_result = 1 + len(block.arguments)
    targets = [
        _row_of_lane(code, first_result + number, value, (True,) * rank)
        for number, value in enumerate(block.results)
    ]
    arguments = {
        value: targets[aliases[number]]
        if number in aliases
        else _row_of_lane(code, 1 + number, value, mapped[number])
        for number, value in enumerate(block.arguments)
    }
    emitter = Emitter(code, RULES, block, arguments, [targets[k] for k in aliases.values()])
    with emitter.run() as results:
        emitter.assign(targets, results)


def _write_on_whole_arrays(code: Code, block: Block) -> None:
    """Writes a lane in the `WholeArrays` layout."""
    lane, *values = block.arguments
    first_result = len(block.arguments) - len(block.results)
    arrays = {lane: scalar("i32(lane)", I32)}
    for buffer, value in enumerate(values, 1):
        name = f"p{buffer}"
        dtype = U8 if value.dtype == BOOL else value.dtype
        code.declarations.append(f"{dtype}* {name} = ({dtype}*)buffers[{buffer}];")
        storage = Storage(name, dtype, value.size, False, is_shared_result=buffer >= first_result)
        arrays[value] = Array.stored_in(storage, value.shape, value.dtype)
    targets = [arrays[value] for value in block.arguments[first_result:]]
    with Emitter(code, RULES, block, arrays, targets).run() as results:
        if any(result.storage is not target.storage for result, target in zip(results, targets)):
            raise Unsupported("it does not write its results in place")


def _aliases(block: Block, mapped: Sequence[Mapped]) -> dict[int, int]:
    """Pairs arguments with the results that update them. XLA copies any that is still needed."""
    positions = {value: number for number, value in enumerate(block.arguments)}
    aliases: dict[int, int] = {}
    for number, (origin, result) in enumerate(zip(analysis.origins(block), block.results)):
        position = positions.get(origin)
        is_same_array = origin.shape == result.shape and result.size > 0
        if position is not None and all(mapped[position]) and is_same_array:
            aliases.setdefault(position, number)
    return aliases


def _row_of_lane(code: Code, buffer: int, value: Value, mapped: Mapped) -> Array:
    """Returns the part of a buffer that belongs to the current lane."""
    name = f"p{buffer}"
    dtype = U8 if value.dtype == BOOL else value.dtype
    axes = sum(is_mapped << axis for axis, is_mapped in enumerate(mapped))
    row = "lane" if all(mapped) else f"row_of(lane, grid, {axes})"
    start = f"({dtype}*)buffers[{buffer}] + {row} * {value.size}"
    code.declarations.append(f"{dtype}* {name} = {start};")
    return Array.stored_in(Storage(name, dtype, value.size, False), value.shape, value.dtype)


def _header(name: str) -> str:
    return (resources.files(__package__) / "include" / name).read_text(encoding="utf-8")
