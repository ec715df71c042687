"""Reads the command line, and refuses a bad one in one line."""

import argparse
import dataclasses
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import branchax
from branchax._base.checks import printable
from branchax.agents import AGENTS
from branchax.agents.settings import COUNT, POSITIVE, Choice, Range
from branchax.cli import commands
from branchax.cli.cores import use_every_core
from branchax.cli.play import INTERRUPTED

_GAME = "2048, pig, or your own environment as module:name"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _build_parser()
    args = parser.parse_args(argv)
    use_every_core()
    try:
        return args.command(args)
    except (OSError, TypeError, ValueError) as error:
        if commands.is_users_fault(error, args.game):
            raise  # They need the traceback.
        parser.error(_explained(error))
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        return INTERRUPTED


def _explained(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error)


def _build_parser() -> _Parser:
    parser = _Parser(prog="branchax", description=branchax.__doc__)
    parser.add_argument("--version", action="version", version=branchax.__version__)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command, add_flags, summary in [
        (commands.play, _add_play_flags, "play a batch of games by tree search"),
        (commands.train, _add_train_flags, "train an agent by self-play"),
    ]:
        subparser = subparsers.add_parser(command.__name__, help=summary, description=summary)
        subparser.set_defaults(command=command)
        subparser.add_argument("game", metavar="GAME", help=_GAME)
        add_flags(subparser)
    return parser


def _add_play_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for flag, default, low, meaning in [
        ("--games", 32, 1, "games to play side by side"),
        ("--simulations", 50, 0, "simulations for each move; with a checkpoint, 0 is no search"),
        ("--seed", 0, 0, "the same seed plays the same games"),
    ]:
        number = _reader(Range(int, low, 2**32 - 1))
        add(flag, type=number, default=default, metavar="N", help=f"{meaning} (default {default})")
    add("--json", action="store_true", help='print only {"scores": [...]}')
    add("--checkpoint", type=Path, metavar="DIR", help="play the agent that was trained there")


def _add_train_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--agent", choices=list(AGENTS), help="(default n-tuple)")
    add("--out", type=Path, metavar="DIR", help="an unused folder (default runs/GAME-AGENT)")
    add("--resume", action="store_true", help="go on from the latest checkpoint, with its settings")
    for flag, allowed, meaning in [
        ("--minutes", POSITIVE, "stop after this long in all, across resumes (default 2)"),
        ("--rounds", Range(int, 0, COUNT.high), "stop after this many rounds in all"),
        ("--seed", Range(int, 0, 2**32 - 1), "the same seed trains the same agent (default 0)"),
    ]:
        add(flag, type=_reader(allowed), metavar="N", help=meaning)
    add("--save-every", type=_reader(POSITIVE), default=30, metavar="SECONDS", help="(default 30)")
    _add_settings(
        parser.add_argument_group("settings", "A game may change their defaults.").add_argument
    )

    add = parser.add_argument_group("several hosts", "Run it on each. They share DIR.").add_argument
    add("--coordinator", type=_address, metavar="ADDRESS:PORT", help="where host 0 listens")
    add("--hosts", type=_reader(COUNT), metavar="N", help="how many there are")
    add("--host", type=_reader(Range(int, 0, COUNT.high)), metavar="N", help="this one, from 0")


def _add_settings(add: Callable[..., Any]) -> None:
    by_name: dict[str, dict[str, Any]] = {}
    for agent in AGENTS.values():
        for field in dataclasses.fields(agent.settings_type):
            by_name.setdefault(field.name, {})[agent.name] = field
    for name, fields in by_name.items():
        about = next(iter(fields.values())).metadata
        defaults = ", ".join(f"{agent} {field.default}" for agent, field in fields.items())
        values: dict[str, Any] = (
            {"choices": about["allowed"].options}
            if isinstance(about["allowed"], Choice)
            else {"type": _reader(about["allowed"]), "metavar": "N"}
        )
        flag, text = "--" + name.replace("_", "-"), f"{about['meaning']} ({defaults})"
        add(flag, dest=commands.SETTING + name, help=text, **values)


def _address(text: str) -> str:
    """JAX would abort on a bad one, or wait for minutes."""
    if not (match := re.fullmatch(r"\S+:(\d{1,5})", text)) or not 0 < int(match[1]) < 2**16:
        raise argparse.ArgumentTypeError(f"expected ADDRESS:PORT, got {text!r}")
    return text


def _reader(allowed: Range) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            return allowed.check("it", allowed.kind(text))
        except ValueError:
            raise argparse.ArgumentTypeError(f"expected {allowed}, got {text!r}") from None

    return read
