"""`branchax train`: live progress, and then the learning curve."""

import shlex
import sys
from pathlib import Path
from typing import Any

from rich.progress import Progress

from branchax import agents
from branchax._progress import progress_bar
from branchax.agents import hosts
from branchax.agents.checkpoints import Run
from branchax.cli.curve import draw_curve, recent_score

_LOG_SECONDS = 30


class _Reporter:
    """A bar in a terminal, and elsewhere a line now and then."""

    def __init__(self, bar: Progress, title: str) -> None:
        self._bar, self._task = bar, bar.add_task(title, total=None, note="compiling")
        self._logged = -_LOG_SECONDS * 1.0
        self.run: Run | None = None

    def __call__(self, run: Run) -> None:
        self.run = run
        if not (run.metrics and hosts.is_leader()):
            return
        limits = (run.seconds / 60, run.minutes), (len(run.metrics), run.rounds)
        share = max((done / limit for done, limit in limits if limit), default=1)
        self._bar.update(self._task, total=1, completed=share, note=_summary(run))
        if self._bar.disable and run.seconds >= self._logged + _LOG_SECONDS and share < 1:
            self._logged = run.seconds
            print(_summary(run), file=sys.stderr, flush=True)


def train(agent: agents.Agent, game: str, out: Path, **options: Any) -> int:
    with progress_bar(None if hosts.is_leader() else False) as bar:
        report = _Reporter(bar, agent.name)
        try:
            agents.train(agent, out, on_round=report, **options)
        except KeyboardInterrupt as interrupt:
            _conclude(
                report.run, out, f"train {game} --resume --out" if interrupt.args else None, bar
            )
            raise
    _conclude(report.run, out, f"play {game} --checkpoint", bar)
    return 0


def _conclude(run: Run | None, out: Path, next_command: str | None, bar: Progress) -> None:
    bar.stop()
    if run is None or next_command is None or not hosts.is_leader():
        return
    if run.metrics:
        print(_summary(run))
        print(draw_curve(run, out / "curve.png"))
    print(f"Saved. Next: branchax {next_command} {shlex.quote(str(out))}")


def _summary(run: Run) -> str:
    last, score = run.metrics[-1], recent_score(run.metrics)
    scored = (
        "no episode has ended" if score is None else f"score {score:,.{int(abs(score) < 1000)}f}"
    )
    return f"round {last['round']:,}, {run.seconds:,.0f} s, {last['moves']:,} moves, {scored}"
