"""The training loop: rounds, checkpoints, and stopping."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from branchax._base import checks
from branchax.agents import checkpoints, hosts
from branchax.agents.agent import Agent, Metrics
from branchax.agents.checkpoints import Run

DEFAULT_MINUTES = 2.0


def train(
    agent: Agent,
    out: str | Path,
    *,
    minutes: float | None = None,
    rounds: int | None = None,
    seed: int = 0,
    resume: bool = False,
    save_every: float = 30,
    on_round: Callable[[Run], None] = lambda run: None,
) -> Any:
    """Trains into the folder `out`, and returns the agent's state.

    Ctrl-C finishes the round and saves before it raises. A second one raises at once.

    Args:
        minutes: Stops after this long in all, across resumes. If neither this nor `rounds` is
            given, the run's own limits hold, or else two minutes.
        rounds: Stops after this many in all.
        resume: Goes on from the latest checkpoint. The agent and the seed must be the same.
        save_every: Seconds between checkpoints.
        on_round: Is called at the start, and after each round.
    """
    run, folder = Run.of(agent, checks.check_count("seed", seed, 0, 2**32 - 1)), Path(out)
    run.minutes = minutes and checks.check_number("minutes", minutes, 0)
    run.rounds = rounds and checks.check_count("rounds", rounds)
    checks.check_number("save_every", save_every, 0)
    with contextlib.ExitStack() as stack:
        with hosts.together():
            state = _open(agent, folder, run, resume, stack)
        if run.minutes is None and run.rounds is None:
            run.minutes = DEFAULT_MINUTES
        state, is_interrupted = agent.placed(state), stack.enter_context(_deferred_interrupt())
        began, saved = time.monotonic() - run.seconds, -math.inf
        while True:
            on_round(run)
            is_due = time.monotonic() - saved >= save_every
            is_done, must_stop, is_due = hosts.on_any(run.is_done, is_interrupted.is_set(), is_due)
            if is_done or must_stop or is_due:
                saved = time.monotonic()
                _save(folder, run, state)
            if must_stop:
                raise KeyboardInterrupt(f"Saved round {len(run.metrics)}.")
            if is_done:
                return state
            state, metrics = agent.round(state)
            _record(folder, run, agent, jax.device_get(metrics), time.monotonic() - began)


def _open(agent: Agent, folder: Path, run: Run, resume: bool, stack: contextlib.ExitStack) -> Any:
    """Returns the state to start from, and brings `run` up to it. An error changes no file."""
    if resume and not folder.is_dir():
        raise ValueError(f"{folder} is not a folder, so there is no run to resume.")
    if hosts.is_leader():
        stack.enter_context(checkpoints.claimed(folder))
    if checkpoints.is_unused(folder):
        return jax.jit(agent.init)(jax.random.key(run.seed))
    if not resume:
        remedy = "Resume its run, or choose" if checkpoints.in_folder(folder) else "Choose"
        raise ValueError(f"{folder} is not empty. {remedy} another folder.")
    _take_up(run, checkpoints.read_run(folder, agent.env), folder)
    state = checkpoints.read_state(folder, agent)
    if hosts.is_leader():
        checkpoints.write_metrics(folder, run)
    return state


def _take_up(run: Run, saved: Run, folder: Path) -> None:
    ours, theirs = ({"agent": r.agent, "seed": r.seed, **r.settings} for r in (run, saved))
    for name, value in theirs.items():
        if ours.get(name) != value:
            raise ValueError(f"The run in {folder} has {name} {value!r}, not {ours.get(name)!r}.")
    run.metrics = saved.metrics
    if run.minutes is None and run.rounds is None:
        run.minutes, run.rounds = saved.minutes, saved.rounds


def _save(folder: Path, run: Run, state: Any) -> None:
    state = hosts.gathered(state)
    with hosts.together():
        if hosts.is_leader():
            checkpoints.save(folder, run, state)


def _record(folder: Path, run: Run, agent: Agent, metrics: Metrics, seconds: float) -> None:
    numbers, count = {name: value.item() for name, value in metrics.items()}, len(run.metrics) + 1
    for name, number in numbers.items():
        if not math.isfinite(number):
            raise ValueError(
                f"In round {count}, {name} is {number}. Check that the environment's numbers are "
                f"finite and any patterns below num_patterns, or start again with a lower learning "
                f"rate. The earlier checkpoints are kept."
            )
    total, episodes = numbers.pop("total_score"), numbers.pop("episodes")
    line: dict[str, Any] = {
        "round": count,
        "seconds": round(seconds, 3),
        "moves": count * agent.moves_per_round,
    }
    line |= {"episodes": episodes, "score": total / episodes if episodes else None, **numbers}
    run.metrics.append(line)
    with hosts.together():
        if hosts.is_leader():
            checkpoints.append_metrics(folder, line)


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """A round uses up its state, so one that is cut short would leave nothing to save."""
    is_interrupted, before = threading.Event(), signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or before is None:
        yield is_interrupted
        return

    def defer(*_: Any) -> None:
        is_interrupted.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, defer)
    try:
        yield is_interrupted
    finally:
        signal.signal(signal.SIGINT, before)
