"""Imports the packages that branchax's extras install."""

import importlib
from types import ModuleType


class MissingExtraError(ModuleNotFoundError):
    """A package is not installed. The message says which extra has it."""


def import_extra(package: str, extra: str) -> ModuleType:
    """Returns a package, or raises a `MissingExtraError` that names the extra which has it."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        message = f"{error.name} is not installed. Run: pip install 'branchax[{extra}]'"
        raise MissingExtraError(message, name=error.name) from None
