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
from safetensors import SafetensorError

from branchax._base import store
from branchax.agents.agent import Agent
from branchax.agents.games.environment import Environment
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

    @property
    def is_done(self) -> bool:
        is_late = self.minutes is not None and self.seconds >= 60 * self.minutes
        return is_late or (self.rounds is not None and len(self.metrics) >= self.rounds)


def agent_named(name: str) -> type[Agent]:
    if name not in AGENTS:
        raise ValueError(f"The agent {name!r} is unknown. Add its class to agents.AGENTS.")
    return AGENTS[name]


def in_folder(folder: Path) -> list[Path]:
    """The checkpoints, oldest first."""
    found = (re.fullmatch(r"round-(\d+)\.safetensors", name) for name in os.listdir(folder))
    return [folder / match[0] for match in sorted(filter(None, found), key=lambda m: int(m[1]))]


def save(folder: Path, run: Run, state: Any) -> None:
    """No checkpoint is deleted until the new one is whole."""
    for draft in _drafts(folder):
        draft.unlink()
    path = folder / f"round-{len(run.metrics)}.safetensors"
    try:
        store.save_tree(path, _KIND, state, vars(run))
    except SafetensorError as error:  # The metrics are in the header, which holds 100 MB.
        raise ValueError(
            f"{path} cannot hold the metrics of so many rounds ({error}). The earlier checkpoints "
            f"are kept. For so long a run, use more moves in a round."
        ) from None
    for old in in_folder(folder)[:-2]:
        old.unlink()


def read_run(folder: Path, env: Environment) -> Run:
    path = _latest(folder)
    try:
        _, saved = store.load(path, _KIND)
        with store.reading(path):
            run = Run(**saved["details"])
    except ValueError as error:
        earlier = in_folder(folder)[:-1]
        remedy = f" Move it away to use {earlier[-1].name}." if earlier else ""
        raise ValueError(f"{error}{remedy}") from None
    if run.game != type(env).__name__:
        raise ValueError(f"{folder} was trained on {run.game!r}, not {type(env).__name__!r}.")
    return run


def read_state(folder: Path, agent: Agent) -> Any:
    like = jax.jit(agent.init)(jax.random.key(0))  # First, as a live run deletes old checkpoints.
    return store.load_tree(_latest(folder), _KIND, like)[0]


def load(folder: store.StrPath, env: Environment) -> tuple[Agent, Any]:
    """Returns the agent and its state, from a run's latest checkpoint."""
    run = read_run(Path(folder), env)
    agent = agent_named(run.agent)(env, **run.settings)
    return agent, read_state(Path(folder), agent)


def write_metrics(folder: Path, run: Run) -> None:
    """Drops the lines that a killed run wrote after its last checkpoint."""
    store.write_atomically(folder / METRICS, "".join(map(_line, run.metrics)).encode())


def append_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    try:
        with (folder / METRICS).open("a") as file:
            file.write(_line(metrics))
    except OSError as error:  # That of a full disk names no file.
        raise OSError(error.errno, error.strerror, str(folder / METRICS)) from None


def is_unused(folder: Path) -> bool:
    if not folder.is_dir():
        return not folder.exists()
    return set(folder.iterdir()) == set(_drafts(folder))


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keeps other runs out, with a lock that dies with the process. Windows has no such lock."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. A run needs a folder.")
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
    return [path for path in folder.iterdir() if store.is_draft(path)]


def _latest(folder: Path) -> Path:
    if not (paths := in_folder(folder) if folder.is_dir() else []):
        raise ValueError(f"{folder} is not a folder with a checkpoint. Give a run's folder.")
    return paths[-1]


def _line(metrics: dict[str, Any]) -> str:
    return json.dumps(metrics) + "\n"
