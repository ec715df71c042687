"""A run's metrics, as JSON Lines: one line a round."""

import json
from pathlib import Path
from typing import Any

from branchax import storage

NAME = "metrics.jsonl"
_FIELDS = {"round", "seconds", "moves", "episodes", "score"}

Line = dict[str, Any]


def read(folder: Path, num_rounds: int) -> list[Line]:
    """Returns the lines of the first `num_rounds` rounds, or as many of them as the log has."""
    path = folder / NAME
    if not (num_rounds and path.exists()):
        return []
    if not path.is_file():  # Opening a pipe would wait for a writer.
        raise ValueError(f"{path} is not a regular file.")
    lines = []
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            if (line := _parse(text)) is None:
                if text.strip() and text.endswith(b"\n"):  # Else it is blank, or was cut short.
                    raise ValueError(f"Line {number} of {path} is damaged. Mend it or delete it.")
                continue
            if line["round"] <= num_rounds:
                lines.append(line)
            if line["round"] >= num_rounds:
                break
    return lines


def write(folder: Path, lines: list[Line]) -> None:
    """Replaces the log."""
    storage.write_atomically(folder / NAME, "".join(map(_format, lines)).encode())


def append(folder: Path, line: Line) -> None:
    storage.append(folder / NAME, _format(line).encode())


def sync(folder: Path) -> None:
    """Returns once the lines so far are on the disk."""
    if (path := folder / NAME).exists():
        storage.append(path, b"", sync=True)


def _format(line: Line) -> str:
    return json.dumps(line) + "\n"


def _parse(text: bytes) -> Line | None:
    """Returns None unless the text holds a round's metrics."""
    try:
        line = json.loads(text)
        numbers = [0 if name == "score" and line[name] is None else line[name] for name in _FIELDS]
    except (KeyError, TypeError, ValueError):
        return None
    return line if all(isinstance(number, int | float) for number in numbers) else None
