"""What a circuit's queries compile to on an H100, in waves and with one layer an iteration.

Run it in the environment of `make test-cuda`.
"""

from unittest import mock

import jax
import numpy as np

from benchmarks.gpu_compiler import compile_for_h100, count_run
from benchmarks.harness import Table, main
from branchax import circuits
from branchax.circuits import _queries, _sweeps

# The public queries are cached by jit, which would not see a change of loop.
QUERIES = {
    "log_prob": lambda circuit, x: _queries.log_prob(_queries.Network.of(circuit), x),
    "EM": lambda circuit, x: _queries.expected_statistics(_queries.Network.of(circuit), x),
}


def layer_by_layer(query):
    def run(*args):
        with mock.patch.object(_sweeps, "expected_platform", return_value="cpu"):
            return query(*args)

    return run


def workload(structure, rows, variables, latents):
    """Returns a circuit and its rows, in which each bit is a noisy copy of a random earlier one."""
    rng, key = np.random.default_rng(0), jax.random.key(0)
    x = rng.random((max(rows, 2048), variables)) < 0.2
    for variable in range(1, variables):
        x[:, variable] ^= x[:, rng.integers(variable)]
    if structure == "Chow-Liu":
        circuit = circuits.hidden_chow_liu(x, key=key, num_latents=latents)
    else:
        circuit = circuits.rat_spn(x, key=key, depth=5, num_sums=latents, num_leaves=latents)
    return circuit, x[:rows].astype(np.float32)


def launches():
    columns = "circuit, variables, query", "layers", "layer by layer", "in waves"
    table = Table("Launches / waits for the host, for 512 rows", *columns)
    for structure, variables, latents, name in [
        ("Chow-Liu", 180, 32, "log_prob"),
        ("Chow-Liu", 180, 32, "EM"),
        ("Chow-Liu", 784, 32, "log_prob"),
        ("RAT-SPN", 180, 16, "log_prob"),
    ]:
        circuit, x = workload(structure, 512, variables, latents)
        counts = [
            "{:,} / {:,}".format(*count_run(compile_for_h100(query, circuit, x).as_text()))
            for query in (layer_by_layer(QUERIES[name]), QUERIES[name])
        ]
        layers = sum(stack.count for stack in circuit.stacks)
        table.row(f"{structure}, {variables}, {name}", layers, *counts)


if __name__ == "__main__":
    main(__doc__, [launches])
