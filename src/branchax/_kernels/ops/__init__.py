"""The table of operations: for each StableHLO name, the function that writes its code."""

from branchax._kernels.emitter import Rule
from branchax._kernels.ops import (
    control,
    elementwise,
    indexing,
    reductions,
    shapes,
    sorting,
    windows,
)

RULES: dict[str, Rule] = {
    **control.RULES,
    **elementwise.RULES,
    **indexing.RULES,
    **reductions.RULES,
    **shapes.RULES,
    **sorting.RULES,
    **windows.RULES,
}
