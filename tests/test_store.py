import errno
import json
import os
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
    arrays, details = store.load(path, "thing")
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
                store.load(path, "thing")


def test_foreign_newer_and_absurd_files(path, monkeypatch):
    with pytest.raises(ValueError, match="holds a 'thing', not a 'circuit'"):
        store.load(path, "circuit")
    monkeypatch.setattr(store, "VERSION", 0)
    with pytest.raises(ValueError, match="Upgrade branchax"):
        store.load(path, "thing")
    header = json.dumps({"x": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}})
    for contents, message in [
        (safetensors.numpy.save({"x": np.ones(1)}), "branchax did not write it"),
        (struct.pack("<Q", len(header)) + header.encode(), "is not a branchax file"),
        (b"a,b\n1,2\n3,4\n", "is not a branchax file"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=message):
            store.load(path, "thing")


def test_a_full_disk_costs_no_earlier_file(path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=rf"No space left.*{path.name}"):
        store.save(path, "thing", {}, None)
    assert [(file, file.read_bytes()) for file in path.parent.iterdir()] == [(path, before)]
