"""The cache of built kernels on disk."""

import os
import shlex
import stat
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import branchax as bx
from branchax._kernels import cache
from tests.support import start_python


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BRANCHAX_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


def fetch(key, built):
    """Returns what is stored, or `built` if the cache has to build."""
    return cache.cached(key, lambda: built)


def test_an_entry_is_built_once_in_a_private_folder(folder):
    assert [fetch("a", b"first"), fetch("a", b"second"), fetch("b", b"b")] == [b"first"] * 2 + [
        b"b"
    ]
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert sorted(path.name for path in folder.iterdir()) == ["a.kernel", "b.kernel"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: b"",
        lambda x: x[:10],
        lambda x: x[:-1],
        lambda x: x[:-1] + b"?",
        lambda x: x + b"?",
    ],
    ids=["empty", "no checksum", "truncated", "changed", "extended"],
)
def test_a_damaged_entry_is_built_again_and_replaced(folder, damage):
    fetch("a", b"first")
    (folder / "a.kernel").write_bytes(damage((folder / "a.kernel").read_bytes()))
    assert [fetch("a", b"second"), fetch("a", b"third")] == [b"second"] * 2


def test_an_entry_under_another_name_is_not_used(folder):
    fetch("a", b"first")
    (folder / "a.kernel").rename(folder / "b.kernel")
    assert fetch("b", b"second") == b"second"


def test_the_entries_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    for age, key in enumerate("abc"):
        fetch(key, bytes(1000))
        os.utime(folder / f"{key}.kernel", (age, age))
    fetch("a", b"")
    fetch("d", bytes(1000))
    assert sorted(path.stem for path in folder.iterdir()) == ["a", "c", "d"]


@pytest.mark.parametrize("fault", ["others can write", "another owner"])
def test_a_folder_that_is_not_private_is_neither_read_nor_written(folder, fault, monkeypatch):
    fetch("a", b"planted")
    if fault == "others can write":
        folder.chmod(0o777)
    else:
        monkeypatch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
    assert [fetch("a", b"built"), fetch("b", b"built")] == [b"built"] * 2
    assert [path.name for path in folder.iterdir()] == ["a.kernel"]


def test_a_home_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "home").touch()  # Nothing can be made inside a file, even by root.
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in "BRANCHAX_CACHE_DIR", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)
    assert [fetch("a", b"first"), fetch("a", b"second")] == [b"first", b"second"]


def test_a_folder_that_has_become_read_only_still_serves(monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError

    fetch("a", b"first")
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(cache.tempfile, "NamedTemporaryFile", refuse)
    assert [fetch("a", b"second"), fetch("b", b"built")] == [b"first", b"built"]


def test_writers_that_evict_each_other_never_give_a_wrong_entry(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 250_000)
    keys = [str(number % 5) for number in range(300)]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda k: fetch(k, k.encode() * 10**5) == k.encode() * 10**5, keys))
    assert sum(path.stat().st_size for path in folder.iterdir()) <= cache.MAX_BYTES


def test_processes_build_at_once_and_a_later_one_builds_nothing(folder, tmp_path, monkeypatch):
    log, compiler = tmp_path / "log", tmp_path / "compiler"
    compiler.write_text(f'echo "$@" >> {shlex.quote(str(log))}; exec c++ "$@"')
    monkeypatch.setenv("CXX", shlex.join(["sh", str(compiler)]))
    monkeypatch.setenv("BRANCHAX_KERNELS", "always")
    script = "import branchax as bx, numpy; print(bx.vmap(abs)(numpy.array([-1, 2])))"

    def count_builds(num_processes):
        log.write_text("")
        for process in [start_python("-c", script) for _ in range(num_processes)]:
            assert process.communicate()[0] == "[1 2]\n"
        return log.read_text().count("-shared")

    assert count_builds(2) > 0
    assert len(list(folder.iterdir())) == 1
    assert count_builds(1) == 0


def test_threads_that_lower_one_kernel_at_once_share_it():
    def run(_):
        with bx.kernels("always"):
            return jax.jit(bx.vmap(lambda x: x * 7919 + 13))(np.arange(3, dtype=np.int32)).tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, range(3))) == [[13, 7932, 15851]] * 3
