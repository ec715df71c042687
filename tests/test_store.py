import errno
import json
import os
import stat
import struct

import numpy as np
import pytest
import safetensors.numpy

from branchax._base import store

ARRAYS = {"scalar": np.float32(2), "turned": np.arange(6).reshape(2, 3).T, "empty": np.ones((0, 2))}


@pytest.fixture
def path(tmp_path):
    store.save(tmp_path / "file", "thing", ARRAYS, {"name": "é"})
    return tmp_path / "file"


def test_what_is_saved_is_loaded(path):
    _, arrays, details = store.read(path, "thing")
    assert details == {"name": "é"}
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(arrays[name], array, strict=True)


def test_no_cut_or_changed_byte_goes_unnoticed(path):
    whole = path.read_bytes()
    for place in range(len(whole)):
        for damaged in (
            whole[:place],
            whole[:place] + bytes([whole[place] ^ 2]) + whole[place + 1 :],
        ):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=path.name):
                store.read(path, "thing")


def test_foreign_newer_and_absurd_files(path, monkeypatch):
    with pytest.raises(ValueError, match="holds a 'thing', not a 'circuit'"):
        store.read(path, "circuit")
    monkeypatch.setitem(store.VERSIONS, "thing", 0)
    with pytest.raises(ValueError, match="Upgrade branchax"):
        store.read(path, "thing")
    header = json.dumps({"x": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}})
    for contents, message in [
        (safetensors.numpy.save({"x": np.ones(1)}), "branchax did not write it"),
        (struct.pack("<Q", len(header)) + header.encode(), "is not a branchax file"),
        (b"a,b\n1,2\n3,4\n", "is not a branchax file"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=message):
            store.read(path, "thing")


def test_a_full_disk_costs_no_earlier_file(path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=rf"No space left.*{path.name}"):
        store.save(path, "thing", {}, None)
    assert [(file, file.read_bytes()) for file in path.parent.iterdir()] == [(path, before)]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_a_file_keeps_its_permissions_and_its_draft_has_no_more(path, monkeypatch, mode):
    modes = []
    monkeypatch.setattr(os, "fsync", lambda file: modes.append(os.fstat(file).st_mode))
    path.chmod(mode)
    owner = (1, 2) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    (link := path.with_name("link")).symlink_to(path)
    store.save(link, "thing", {}, "new")
    assert modes[0] == path.stat().st_mode == stat.S_IFREG | mode
    assert (path.stat().st_uid, path.stat().st_gid) == owner
    assert link.is_symlink() and store.read(path, "thing") == (1, {}, "new")


def test_a_new_file_is_as_private_as_any_other(path):
    (plain := path.with_name("plain")).write_text("")
    assert path.stat().st_mode == plain.stat().st_mode


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("file/", "Names a folder"),
        ("file/.", "Names a folder"),
        ("file/../file", "Not a directory"),
        ("absent/", "Names a folder"),
        ("folder", "Is a directory"),
        ("pipe", "not a regular file"),
    ],
)
def test_only_a_regular_file_is_replaced_or_read(path, name, cause):
    def listing():
        return {each.name: each.stat().st_ino for each in path.parent.iterdir()}

    os.mkfifo(path.with_name("pipe"))
    path.with_name("folder").mkdir()
    before = listing()
    with pytest.raises(OSError, match=cause):
        store.save(f"{path.parent}/{name}", "thing", {}, None)
    with pytest.raises(OSError, match=name):
        store.read(f"{path.parent}/{name}", "thing")
    assert listing() == before


def test_a_write_protected_file_is_not_replaced(path, monkeypatch):
    path.chmod(0o444)
    if os.geteuid() == 0:  # Nothing is protected from root.
        monkeypatch.setattr(os, "access", lambda path, mode: False)
    with pytest.raises(PermissionError, match="write-protected"):
        store.save(path, "thing", {}, None)
