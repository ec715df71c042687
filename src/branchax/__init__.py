"""Branches, loops and tree search for JAX in which each lane pays only for its own work."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from branchax._indicators import indicator_add, indicator_dot, indicator_log_lookup, indicators
from branchax._lanes.explain import explain
from branchax._lanes.switch.api import batched_cond, batched_switch
from branchax._lanes.vmap.api import vmap
from branchax._nested import nested
from branchax._scan.associative import associative_scan
from branchax._scan.recurrence import linear_recurrence

if TYPE_CHECKING:
    from branchax import agents, circuits, learn, mcts, ode

__version__ = "0.1.0"
__all__ = [
    "agents",
    "associative_scan",
    "batched_cond",
    "batched_switch",
    "circuits",
    "explain",
    "indicator_add",
    "indicator_dot",
    "indicator_log_lookup",
    "indicators",
    "learn",
    "linear_recurrence",
    "mcts",
    "nested",
    "ode",
    "vmap",
]


def __getattr__(name: str) -> ModuleType:
    """Imports a subpackage when it is first used."""
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
