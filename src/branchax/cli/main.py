"""Reads the command line, and refuses a bad one in one line."""

import argparse
from collections.abc import Callable, Sequence
from typing import NoReturn

import branchax
from branchax.agents.player_2048 import bytes_needed
from branchax.cli.cores import use_every_core
from branchax.cli.memory import free_bytes
from branchax.cli.play import play


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _build_parser()
    args = parser.parse_args(argv)
    use_every_core()
    needed, free = bytes_needed(args.games, args.simulations), free_bytes()
    if needed > free:
        parser.error(
            f"{args.games:,} games at {args.simulations:,} simulations need about "
            f"{needed // 10**6:,} MB, but {free // 10**6:,} MB is free. "
            f"Lower --games or --simulations."
        )
    return play(args.games, args.simulations, args.seed, as_json=args.json)


def _build_parser() -> _Parser:
    parser = _Parser(prog="branchax", description=branchax.__doc__)
    parser.add_argument("--version", action="version", version=branchax.__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    summary = "play a batch of games by tree search"
    add = commands.add_parser("play", help=summary, description=summary).add_argument
    add("game", choices=["2048"])
    for flag, default, low, meaning in [
        ("--games", 32, 1, "games to play side by side"),
        ("--simulations", 50, 1, "simulations for each move"),
        ("--seed", 0, 0, "the same seed plays the same games"),
    ]:
        number = _whole_number(low, 2**32 - 1)
        add(flag, type=number, default=default, metavar="N", help=f"{meaning} (default {default})")
    add("--json", action="store_true", help='print only {"scores": [...]}')
    return parser


def _whole_number(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if text.isdecimal() and low <= float(text) <= high:  # `int` refuses very long numbers.
            return int(text)
        raise argparse.ArgumentTypeError(
            f"expected a whole number from {low} to {high}, got {text!r}"
        )

    return parse
