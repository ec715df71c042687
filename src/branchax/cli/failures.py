"""Reports what a user can mend in one line, and leaves any other error its traceback."""

import contextlib
import re
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

import jax

from branchax.agents.extras import MissingExtraError

_XLA_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|Out of memory|elements in shape .* too large")


@contextlib.contextmanager
def in_one_line(parser: ArgumentParser, args: Namespace) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if _is_out_of_memory(error):
            parser.error(f"Out of memory. Lower {args.sizes}.")
        if isinstance(error, MissingExtraError):
            parser.error(str(error))
        if not isinstance(error, OSError | TypeError | ValueError) or _is_in_game(error, args.game):
            raise
        if isinstance(error, OSError) and error.filename:
            parser.error(f"{error.filename}: {error.strerror}.")
        parser.error(str(error))


def _is_out_of_memory(error: Exception) -> bool:
    # XLA has no class for it: only its message tells, and that comes under several statuses.
    if isinstance(error, jax.errors.JaxRuntimeError | ValueError):
        return _XLA_OUT_OF_MEMORY.search(str(error)) is not None
    return isinstance(error, MemoryError)


def _is_in_game(error: Exception, game: str) -> bool:
    """Whether it was raised by way of the module that holds a user's own environment."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") == game.partition(":")[0] for frame, _ in frames)
