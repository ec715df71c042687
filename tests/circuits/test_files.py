from pathlib import Path

import jax
import numpy as np
import pytest

from branchax import circuits
from branchax._base import store
from tests.circuits.oracle import every_structure, table, value
from tests.support import assert_close

FIXTURE = Path(__file__).parents[1] / "fixtures" / "circuit-v1.safetensors"


def test_a_saved_circuit_comes_back_the_same(tmp_path):
    circuit = every_structure((2, None, 10))
    circuits.save(tmp_path / "c", circuit)
    loaded = circuits.load(tmp_path / "c")
    assert jax.tree.structure(loaded) == jax.tree.structure(circuit)
    assert_close(loaded, circuit, 0)


def test_version_1_still_opens():
    circuit = circuits.load(FIXTURE)
    assert (circuit.num_values, circuit.names) == ((2, None, 3), ("a", "b", "c"))
    assert value(circuits.to_graph(circuit), [[1, 0.5, 2]]) == pytest.approx(7.4213e-4, 1e-5)


def test_a_circuit_that_could_not_be_loaded_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match="NaN"):
        circuits.save(tmp_path / "c", jax.tree.map(lambda w: w * np.nan, circuits.load(FIXTURE)))
    assert not list(tmp_path.iterdir())


def test_a_forged_file_is_refused_or_is_a_distribution(tmp_path):
    """With a good checksum, so that only the checks of the structure stand in the way."""
    arrays, details = store.load(FIXTURE, "circuit")
    rng, x, path = np.random.default_rng(0), table(0, (2, None, 3), 1), tmp_path / "c"
    forgeries = [
        (arrays, {**details, "num_values": [count, None, 3]}) for count in (10**15, 10**6, 0)
    ]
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
