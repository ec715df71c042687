from pathlib import Path

import jax
import numpy as np
import pytest

from branchax import circuits
from branchax._base import store
from tests.circuits.oracle import every_structure, value
from tests.support import assert_close

FIXTURES = Path(__file__).parents[1] / "fixtures"
FIXTURE = FIXTURES / "circuit-v2.safetensors"
ROW = [1, 20.5, 2, 3]


def test_a_saved_circuit_comes_back_the_same(tmp_path):
    circuit = every_structure((2, None, 10))
    circuits.save(tmp_path / "c", circuit)
    loaded = circuits.load(tmp_path / "c")
    assert jax.tree.structure(loaded) == jax.tree.structure(circuit)
    assert_close(loaded, circuit, 0)


def test_version_1_still_opens():
    circuit = circuits.load(FIXTURES / "circuit-v1.safetensors")
    assert (circuit.num_values, circuit.names) == ((2, None, 3), ("a", "b", "c"))
    assert value(circuits.to_graph(circuit), [[1, 0.5, 2]]) == pytest.approx(7.4213e-4, 1e-5)


def test_version_2_keeps_the_columns():
    circuit = circuits.load(FIXTURE)
    assert str(circuit.columns).splitlines() == [
        "  pet    2 categories: 'cat', 'dog'",
        "  mass   real numbers from 0.1",
        "  code   codes 0 to 2",
        "  meals  whole numbers from 1 up to 9",
    ]
    assert circuit.columns.frame.dtypes[3] == ("Int64",)
    assert value(circuits.to_graph(circuit), [ROW]) == pytest.approx(1.65953e-04, 1e-4)


def test_a_circuit_that_could_not_be_loaded_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match="NaN"):
        circuits.save(tmp_path / "c", jax.tree.map(lambda w: w * np.nan, circuits.load(FIXTURE)))
    assert not list(tmp_path.iterdir())


def test_a_forged_file_is_refused_or_is_a_distribution(tmp_path):
    """With a good checksum, so that only the checks of the structure stand in the way."""
    _, arrays, details = store.read(FIXTURE, "circuit")
    rng, x, path = np.random.default_rng(0), np.array([ROW]), tmp_path / "c"
    kinds = [{"num_values": count} for count in (10**15, 10**6, 0)]
    kinds += [{**details["kinds"][0], "labels": x} for x in ([], ["a", "a"], ["a", 1], [[0], [1]])]
    forgeries = [(arrays, {**details, "kinds": [x, *details["kinds"][1:]]}) for x in kinds]
    forgeries += [(arrays, {**details, "frame": ["os", *details["frame"][1:]]})]
    for name, array in arrays.items():
        forgeries += [({**arrays, name: part}, details) for part in (array[1:], array[None])]
        forgeries += [({key: a for key, a in arrays.items() if key != name}, details)]
        if array.dtype.kind == "f":
            for number in -np.inf, 1e300:
                forgeries += [({**arrays, name: np.full(array.shape, number)}, details)]
        for number in (-1, 0, 1, 2**31 - 1) if array.dtype.kind == "i" else [np.nan]:
            changed = array.copy()
            changed.flat[rng.integers(array.size)] = number
            forgeries += [({**arrays, name: changed}, details)]
    refused = 0
    for forgery in forgeries:
        store.save(path, "circuit", *forgery)
        try:
            circuit = circuits.load(path)
        except ValueError as error:
            assert "is damaged" in str(error)
            refused += 1
        else:
            assert all(np.isfinite(weights).any() for weights in jax.tree.leaves(circuit))
            assert value(circuits.to_graph(circuit), x * np.nan) == pytest.approx(1, 1e-5)
    assert refused > len(forgeries) * 0.7
