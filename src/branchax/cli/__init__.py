"""The `branchax` command."""

from branchax.cli.main import main

__all__ = ["main"]
