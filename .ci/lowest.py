"""Prints pip constraints that pin each dependency to the lowest version that we allow.

They cover the library and those of its extras that the tests install, but not the tests' tools.
"""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]


def from_our_extras(requirements: list[str]) -> Iterator[str]:
    """Yields what the requirements of the form `branchax[a,b]` stand for."""
    for requirement in requirements:
        if match := re.fullmatch(r"branchax\[(.*)\]", requirement):
            for name in re.split(r",\s*", match[1]):
                yield from (each for each in extras[name] if not each.startswith("branchax["))
                yield from from_our_extras(extras[name])


for requirement in [*project["dependencies"], *from_our_extras(extras["test"])]:
    if not (match := re.match(r"([\w.-]+).*?>=\s*([\w.]+)", requirement)):
        raise SystemExit(f"pyproject.toml: {requirement} needs a lower bound, with >=.")
    print(f"{match[1]}=={match[2]}")
