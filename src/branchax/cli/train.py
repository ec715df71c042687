"""`branchax train`: live progress, and then the learning curve."""

import math
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from rich.progress import Progress

from branchax import agents
from branchax._base.progress import progress_bar
from branchax.agents import hosts, signals
from branchax.agents.checkpoints import Run
from branchax.cli.curve import draw_curve, latest, recent_score
from branchax.cli.play import short
from branchax.cli.status import INTERRUPTED

_LOG_SECONDS = 30


class _Reporter:
    """A bar in a terminal, and elsewhere a line now and then."""

    def __init__(self, bar: Progress, title: str, resumes: bool) -> None:
        self._bar, self._task = bar, bar.add_task(title, total=None, note="compiling")
        self._logged, self._resumes = -math.inf, resumes
        self.run: Run | None = None

    def __call__(self, run: Run) -> None:
        if self.run is None and hosts.is_leader():
            self._greet(run)
        self.run = run
        if not (run.metrics and hosts.is_leader()):
            return
        limits = (run.seconds / 60, run.minutes), (run.num_rounds, run.rounds)
        share = max((done / limit for done, limit in limits if limit), default=1)
        self._bar.update(self._task, total=1, completed=share, note=_summary(run))
        if self._bar.disable and run.seconds >= self._logged + _LOG_SECONDS and share < 1:
            self._logged = run.seconds
            _note(_summary(run))

    def _greet(self, run: Run) -> None:
        """Says so where `--resume` will not do what it seems to."""
        if self._resumes and run.is_done:
            _note("This run has reached its limit. To go on, raise --minutes or --rounds.")
        elif self._resumes and not run.num_rounds:
            _note(f"No round has been saved, so the {run.agent} agent starts from the beginning.")


def train(agent: agents.Agent, game: str, out: Path, **options: Any) -> int:
    """Runs `agents.train` with these options, prints what to do next, and returns the status."""
    if not (kind := type(agent)).__module__.startswith("branchax."):
        game += f" --agent {kind.__module__}:{kind.__name__}"
    if ":" in (network := getattr(agent.settings, "network", "")):
        game += f" --network {network}"
    resume = f"train {game} --resume --out"
    with progress_bar(None if hosts.is_leader() else False) as bar:
        report = _Reporter(bar, agent.name, options["resume"])
        try:
            agents.train(agent, out, on_round=report, **options)
        except SystemExit as stop:
            bar.stop()
            if stop.code == signals.TERMINATED:
                _conclude(report.run, out, resume)
            raise
        except KeyboardInterrupt as interrupt:
            bar.stop()
            if interrupt.args:  # The first Ctrl-C, after which `agents.train` has saved.
                _conclude(report.run, out, resume)
            elif report.run is not None:  # The second. An orderly exit would wait for the round.
                _note("Stopped. The earlier checkpoints are kept.")
                os._exit(INTERRUPTED)
            raise
    _conclude(report.run, out, f"play {game} --checkpoint")
    return 0


def _conclude(run: Run | None, out: Path, next_command: str) -> None:
    if run is None or not hosts.is_leader():
        return
    if run.metrics:
        print(_summary(run))
        print(draw_curve(run, out / "curve.png"))
    print(f"Saved. Next: branchax {next_command} {shlex.quote(str(out))}")


def _note(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _summary(run: Run) -> str:
    last, score = run.metrics[-1], recent_score(run.metrics, len(run.metrics))
    scored = "no episode has ended lately" if score is None else f"score {short(score)}"
    if (points := latest(run.metrics, "eval_points")) is not None:
        scored = f"{points:.0%} of the points against the baseline"
    elif (evaluated := latest(run.metrics, "eval_score")) is not None:
        scored += f", {short(evaluated)} in evaluation"
    return f"round {last['round']:,}, {run.seconds:,.0f} s, {last['moves']:,} moves, {scored}"
