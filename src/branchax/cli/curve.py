"""A run's learning curve."""

import io
from pathlib import Path
from typing import Any

from branchax._base import files
from branchax.agents.checkpoints import Run

_EPISODES = 500  # In a smoothed score.
_ROUNDS = 1000  # Likewise, at most, so that a long run does not slow down.
_POINTS = 500  # About the most in a smoothed curve.


def recent_score(metrics: list[dict[str, Any]], end: int) -> float | None:
    """The mean of the last rounds before `end`: some hundred episodes, and a fifth at most."""
    total, count = 0.0, 0
    for age, line in enumerate(reversed(metrics[max(end - _ROUNDS, 0) : end])):
        if count >= _EPISODES or (count and age > end // 5):
            break
        total, count = total + line["episodes"] * (line["score"] or 0), count + line["episodes"]
    return total / count if count else None


def draw_curve(run: Run, path: Path) -> str:
    """Returns a line that says where the picture is, or how to get one."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return "For a picture of the learning curve: pip install matplotlib"
    figure = Figure((6, 3.5), dpi=120, layout="constrained")
    axes, minutes = figure.subplots(), [line["seconds"] / 60 for line in run.metrics]
    ends = range(len(minutes), 0, -1 - len(minutes) // _POINTS)
    smoothed: Any = [recent_score(run.metrics, end) for end in ends]
    axes.plot(minutes, [line["score"] for line in run.metrics], ".", color="0.8", markersize=3)
    axes.plot([minutes[end - 1] for end in ends], smoothed)
    axes.set_title(f"{run.agent} on {run.game}", parse_math=False)
    axes.set(xlabel="minutes", ylabel="mean score in training", xlim=0)
    figure.savefig(picture := io.BytesIO(), format="png")
    try:
        files.write_atomically(path, picture.getvalue())
    except OSError as error:  # The run itself is saved, so this is no failure.
        return f"The learning curve could not be written to {path}: {error.strerror}."
    return f"The learning curve is in {path}"
