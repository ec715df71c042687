"""Imports point one way: each layer imports only from those before it."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import branchax

PACKAGE = Path(branchax.__file__).parent
FIELDS = {"circuits", "learn", "mcts", "ode"}
PARTS = FIELDS | {"storage", "agents", "cli"}
LAYERS = [
    {"_base"},
    {"_tracing"},
    {"_kernels"},
    {"_lanes"},
    {"_scan", "_indicators", "_nested", "storage"},
    FIELDS,
    {"agents"},
    {"cli"},
]
HEIGHTS = {part: height for height, layer in enumerate(LAYERS) for part in layer}


def imports_of(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("branchax", "bx"):
            yield f"branchax.{node.attr}"  # The package loads a field when it is asked for.


def is_allowed(part, name):
    package, _, rest = name.partition(".")
    target, _, inside = rest.partition(".")
    if package != "branchax" or target in (part, ""):
        return bool(package)  # A relative import would slip past these rules.
    if part == "agents":  # They show what users can build, so they get no more than users do.
        return target in branchax.__all__ and not inside
    if target not in HEIGHTS:  # A public name of the core, which the package's top level holds.
        return target != "*" and HEIGHTS[part] >= HEIGHTS["mcts"]
    return HEIGHTS[target] < HEIGHTS[part]


@pytest.mark.parametrize(
    ("part", "source", "expected"),
    [
        ("mcts", "from branchax._lanes.rows import take_rows", True),
        ("mcts", "from branchax import learn", False),
        ("mcts", "from ..ode import solve", False),
        ("mcts", "import branchax as bx; bx.ode.solve", False),
        ("_lanes", "from branchax import *", False),
        ("_lanes", "def f(): import branchax.mcts.tree", False),
        ("_lanes", "from branchax._kernels import build", True),
        ("_lanes", "from branchax import vmap", False),
        ("_kernels", "from branchax._lanes import rows", False),
        ("_base", "from branchax._tracing import compat", False),
        ("_scan", "from branchax._nested import nested", False),
        ("agents", "from branchax import mcts, indicators", True),
        ("agents", "from branchax.mcts._engine.forest import Forest", False),
        ("agents", "from branchax._lanes import rows", False),
        ("agents", "from branchax._base import checks", False),
        ("agents", "from branchax.cli import main", False),
    ],
)
def test_the_rules(part, source, expected):
    assert all(is_allowed(part, name) for name in imports_of(source)) == expected


def test_every_module_keeps_to_them():
    paths = set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py", PACKAGE / "__main__.py"}
    wrong = [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for path in paths
        for name in imports_of(path.read_text())
        if not is_allowed(path.relative_to(PACKAGE).parts[0].removesuffix(".py"), name)
    ]
    assert paths and not wrong


def test_the_core_loads_no_field_and_starts_no_backend():
    code = (
        "import sys, branchax, jax;"
        f"[getattr(branchax, name) for name in set(branchax.__all__) - {PARTS}];"
        "print(*sys.modules);"
        "jax.config.update('jax_num_cpu_devices', 3)"  # Raises once a backend has started.
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    heavy = {"equinox", "optax", "rich", "safetensors", "scipy.sparse"}
    assert "branchax" in loaded and not loaded & (heavy | {f"branchax.{part}" for part in PARTS})
