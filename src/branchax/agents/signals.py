"""Puts off Ctrl-C and SIGTERM. A round donates its state, so one cut short has nothing to save."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

TERMINATED = 128 + signal.SIGTERM  # The status that a shell gives a process that it has ended.


@contextlib.contextmanager
def deferred() -> Iterator[set[int]]:
    """Yields the set of the signals that have arrived. A second Ctrl-C raises at once.

    A program's own handler of SIGTERM is called on leaving. Only the main thread gets signals.
    """
    arrived: set[int] = set()
    if threading.current_thread() is not threading.main_thread():
        yield arrived
        return

    def note(number: int, frame: FrameType | None) -> None:
        arrived.add(number)
        # A second SIGTERM is no sign of impatience: one can come by each of several parents.
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    # A handler that is None was set outside Python, and could not be put back.
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) is not None]
    handlers = {number: signal.signal(number, note) for number in numbers}
    try:
        yield arrived
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if signal.SIGTERM in arrived and callable(handlers[signal.SIGTERM]):
            signal.raise_signal(signal.SIGTERM)
