"""A run's folder: its last two checkpoints, and its metrics as JSON Lines."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax

from branchax import _store
from branchax.agents.agent import Agent
from branchax.agents.environment import Environment
from branchax.agents.muzero import MuZero
from branchax.agents.n_tuple import NTuple

AGENTS: dict[str, type[Agent]] = {agent.name: agent for agent in (NTuple, MuZero)}
METRICS = "metrics.jsonl"
_KIND = "run"


@dataclass
class Run:
    """All that a checkpoint holds besides the agent's state."""

    game: str
    agent: str
    settings: dict[str, Any]
    seed: int
    minutes: float | None = None  # When it is to stop.
    rounds: int | None = None
    metrics: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, agent: Agent, seed: int) -> "Run":
        return cls(type(agent.env).__name__, agent.name, dataclasses.asdict(agent.settings), seed)

    @property
    def seconds(self) -> float:
        return self.metrics[-1]["seconds"] if self.metrics else 0.0


def agent_named(name: str) -> type[Agent]:
    if name not in AGENTS:
        raise ValueError(f"The agent {name!r} is unknown. Add its class to agents.AGENTS.")
    return AGENTS[name]


def in_folder(folder: Path) -> list[Path]:
    """The checkpoints, oldest first."""
    found = (re.fullmatch(r"round-(\d+)\.safetensors", name) for name in os.listdir(folder))
    return [folder / match[0] for match in sorted(filter(None, found), key=lambda m: int(m[1]))]


def save(folder: Path, run: Run, state: Any) -> None:
    """Nothing is deleted until the new checkpoint is whole."""
    _store.save_tree(folder / f"round-{len(run.metrics)}.safetensors", _KIND, state, vars(run))
    for old in in_folder(folder)[:-2] + _drafts(folder):
        old.unlink()


def read_run(folder: Path, env: Environment) -> Run:
    with _latest(folder) as path:
        _, saved = _store.load(path, _KIND)
        with _store.reading(path):
            run = Run(**saved["details"])
    if run.game != type(env).__name__:
        raise ValueError(f"{folder} was trained on {run.game!r}, not {type(env).__name__!r}.")
    return run


def read_state(folder: Path, agent: Agent) -> Any:
    with _latest(folder) as path:
        return _store.load_tree(path, _KIND, jax.jit(agent.init)(jax.random.key(0)))[0]


def load(folder: _store.StrPath, env: Environment) -> tuple[Agent, Any]:
    """Returns the agent and its state, from a run's latest checkpoint."""
    run = read_run(Path(folder), env)
    agent = agent_named(run.agent)(env, **run.settings)
    return agent, read_state(Path(folder), agent)


def write_metrics(folder: Path, run: Run) -> None:
    """Drops the lines that a killed run wrote after its last checkpoint."""
    _store.write_atomically(folder / METRICS, "".join(map(_line, run.metrics)).encode())


def append_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    with (folder / METRICS).open("a") as file:
        file.write(_line(metrics))


def is_unused(folder: Path) -> bool:
    return not folder.exists() or set(folder.iterdir()) == set(_drafts(folder))


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keeps other runs out, with a lock that dies with the process. Windows has no such lock."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        if os.name == "posix":
            _lock(folder, stack)
        yield


def _lock(folder: Path, stack: contextlib.ExitStack) -> None:
    import fcntl

    stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
    with contextlib.suppress(OSError):  # Some network file systems cannot lock.
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another run is writing to {folder}.") from None


def _drafts(folder: Path) -> list[Path]:
    """What a kill in the middle of a write leaves behind."""
    return [path for path in folder.iterdir() if _store.is_draft(path)]


@contextlib.contextmanager
def _latest(folder: Path) -> Iterator[Path]:
    if not (paths := in_folder(folder) if folder.is_dir() else []):
        raise ValueError(f"{folder} is not a folder with a checkpoint.")
    try:
        yield paths[-1]
    except ValueError as error:
        remedy = f" Move it away to use {paths[-2].name}." if paths[:-1] else ""
        raise ValueError(f"{error}{remedy}") from None


def _line(metrics: dict[str, Any]) -> str:
    return json.dumps(metrics) + "\n"
