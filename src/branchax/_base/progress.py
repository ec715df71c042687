"""The progress bar of everything that trains."""

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


def progress_bar(is_shown: bool | None = None) -> Progress:
    """Returns a progress display on standard error. Each task needs a text field called `note`.

    By default it is shown only in a terminal or a notebook.
    """
    console = Console(stderr=True)
    if is_shown is None:
        is_shown = console.is_terminal or console.is_jupyter
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        console=console,
        disable=not is_shown,
        refresh_per_second=4,
    )
