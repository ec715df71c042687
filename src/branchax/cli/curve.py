"""A run's learning curve."""

from pathlib import Path
from typing import Any

from branchax.agents.checkpoints import Run

_EPISODES = 500  # In a smoothed score.


def recent_score(metrics: list[dict[str, Any]]) -> float | None:
    """The mean over the last rounds: enough for some hundred episodes, and a fifth at most."""
    total, count = 0.0, 0
    for age, line in enumerate(reversed(metrics)):
        if count >= _EPISODES or (count and age > len(metrics) // 5):
            break
        total, count = total + line["episodes"] * (line["score"] or 0), count + line["episodes"]
    return total / count if count else None


def draw_curve(run: Run, path: Path) -> str:
    """Returns a line that says where the picture is, or how to get one."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return "For a picture of the learning curve: pip install 'branchax[plot]'"
    figure = Figure((6, 3.5), dpi=120, layout="constrained")
    axes, minutes = figure.subplots(), [line["seconds"] / 60 for line in run.metrics]
    smoothed: Any = [recent_score(run.metrics[: i + 1]) for i in range(len(minutes))]
    axes.plot(minutes, [line["score"] for line in run.metrics], ".", color="0.8", markersize=3)
    axes.plot(minutes, smoothed)
    axes.set_title(f"{run.agent} on {run.game}", parse_math=False)
    axes.set(xlabel="minutes", ylabel="mean score in training", xlim=0)
    figure.savefig(path)
    return f"The learning curve is in {path}"
