import json

import numpy as np
import pytest

from branchax.agents import Games
from branchax.cli import main, memory

QUICK = ["play", "2048", "--games", "4", "--simulations", "8"]


def test_json_is_all_that_is_printed_and_follows_the_seed(capsys):
    def scores(seed):
        assert main([*QUICK, "--json", "--seed", seed]) == 0
        out, err = capsys.readouterr()
        assert err == ""
        return json.loads(out)["scores"]

    assert len(scores("1")) == 4
    assert scores("1") == scores("1") != scores("2")


def test_a_terminal_gets_a_live_board_and_a_report(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert main(QUICK) == 0
    out = capsys.readouterr().out
    for words in ("moves", "Finished 4 games", "Score: mean", "100%", "simulations a second"):
        assert words in out


@pytest.mark.parametrize(
    ("finished", "flags", "expected"),
    [
        ([True, False], ["--json"], '{"scores": [1200]}'),
        ([True, False], [], "Finished 1 of 2 games.\nScore: mean 1,200"),
        ([False, False], [], "Stopped before any game had finished."),
    ],
)
def test_ctrl_c_prints_what_has_finished(capsys, monkeypatch, finished, flags, expected):
    def interrupted(*args):
        yield Games(np.ones((2, 16), int), np.array([1200, 8]), np.ones(2), np.array(finished))
        raise KeyboardInterrupt  # Not a real signal: a job in the background ignores those.

    monkeypatch.setattr("branchax.agents.play_2048", interrupted)
    assert main([*QUICK, *flags]) == 130
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ([], "COMMAND"),
        (["play", "chess"], "'chess'"),
        ([*QUICK, "--games", "0"], "--games: expected a whole number from 1 to"),
        ([*QUICK, "--simulations", "1e3"], "--simulations"),
        ([*QUICK, "--seed", "-1"], "from 0 to 4294967295"),
        ([*QUICK, "--fast"], "--fast"),
        ([*QUICK, "--games", "9" * 5000], "--games: expected a whole number"),
        ([*QUICK, "--simulations", "9" * 9], "Lower --games or --simulations"),
    ],
)
def test_a_bad_request_gets_one_line(capsys, argv, cause):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err


def test_a_containers_limit_counts(capsys, monkeypatch, tmp_path):
    files = [tmp_path / name for name in ("absent", "unlimited", "limited")]
    files[1].write_text("max\n")
    files[2].write_text("1000000\n")
    monkeypatch.setattr(memory, "_LIMIT_FILES", files)
    with pytest.raises(SystemExit, match="2"):
        main(QUICK)
    assert "but 0 MB is free" in capsys.readouterr().err
