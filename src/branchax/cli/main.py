"""The command's entry point. It imports nothing slow until it can handle Ctrl-C."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from types import FrameType

from branchax.cli.status import INTERRUPTED


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the `branchax` command, and returns its exit status."""
    try:
        with _exiting_on_ctrl_c():
            from branchax import use_every_core
            from branchax.cli import failures, flags
        use_every_core()  # First, since a user's agent may start JAX when it is imported.
        parser = flags.build_parser(argv)
        args = parser.parse_args(argv)
        with failures.in_one_line(parser, args):
            return args.command(args)
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        return INTERRUPTED


@contextlib.contextmanager
def _exiting_on_ctrl_c() -> Iterator[None]:
    """Exits without raising. An import can swallow KeyboardInterrupt, or make it an ImportError."""

    def stop(number: int, frame: FrameType | None) -> None:
        print("Stopped.", file=sys.stderr, flush=True)
        os._exit(INTERRUPTED)

    with contextlib.ExitStack() as stack:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, stop))
        yield
