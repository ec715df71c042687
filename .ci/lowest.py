"""Prints pip constraints that pin each dependency to the lowest version that we allow."""

import tomllib
from pathlib import Path

# These extras are for working on branchax. Their versions are not promised to users.
TOOLS = {"bench", "docs", "lint", "test"}

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for group in [project["dependencies"], *(extras[name] for name in sorted(extras.keys() - TOOLS))]:
    for requirement in group:
        if requirement.startswith("branchax["):
            continue
        if ">=" not in requirement:
            raise SystemExit(f"pyproject.toml: {requirement} needs a lower bound, with >=.")
        print(requirement.replace(">=", "==", 1))
