"""Circuits: how well they fit the density benchmarks, and how fast they run beside libcirkit."""

import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import psutil

from benchmarks.harness import Table, figure, main, race
from branchax import circuits

# Test log-likelihoods of LearnSPN, RAT-SPN and ID-SPN (Peharz et al., 2019), and of a mixture of
# hidden Chow-Liu trees (Liu and Van den Broeck, 2021).
PUBLISHED = {
    "nltcs": (-6.11, -6.01, -6.02, -6.00),
    "dna": (-82.52, -97.23, -81.21, -79.06),
    "plants": (-12.99, -13.44, -12.54, -14.26),
}
KEY = jax.random.key(0)


def splits(data, name):
    if data is None:
        sys.exit("This section needs --data, a folder with files such as nltcs.train.csv.gz.")
    files = (data / f"{name}.{part}.csv.gz" for part in ("train", "valid", "test"))
    return [np.loadtxt(file, np.int32, delimiter=",") for file in files]


def fitted(train, validation, key):
    start = circuits.hidden_chow_liu(train, key=key)
    return circuits.fit(start, train, key=key, validation=validation, progress=False)[0]


def likelihood(data):
    """The defaults on 8 seeds, and the equal mixture of those 8 fits."""
    columns = ["data", "defaults, worst to best", "s a fit", "mixture of 8"]
    table = Table("Test log-likelihood", *columns, "LearnSPN", "RAT-SPN", "ID-SPN", "HCLT")
    for name, published in PUBLISHED.items():
        train, validation, test = splits(data, name)
        start = time.perf_counter()
        trees = [fitted(train, validation, jax.random.key(seed)) for seed in range(8)]
        seconds = (time.perf_counter() - start) / len(trees)
        *scores, mixed = (c.log_prob(test).mean() for c in [*trees, circuits.mixture(trees)])
        spread = f"{min(scores):.3f} to {max(scores):.3f}"
        table.row(name, spread, figure(seconds), f"{mixed:.3f}", *(f"{x:.2f}" for x in published))


def epoch_seconds(circuit, x, batch_size):
    def seconds(epochs):
        start = time.perf_counter()
        circuits.fit(circuit, x, key=KEY, epochs=epochs, batch_size=batch_size, progress=False)
        return (time.perf_counter() - start) / epochs

    seconds(1)
    return statistics.median(seconds(4) for _ in range(3))


def peer_seconds(cirkit, x):
    if cirkit is None:
        sys.exit("This section needs --cirkit, an environment with libcirkit installed.")
    with tempfile.TemporaryDirectory() as folder:
        np.save(rows := Path(folder, "rows.npy"), x.astype(np.int64))
        command = [cirkit / "bin/python", Path(__file__).with_name("cirkit_peer.py"), rows]
        return json.loads(subprocess.check_output(command))


def speed(data, cirkit):
    columns = ["data", "work", "libcirkit, rows/s", "ours, rows/s", "speed-up"]
    table = Table("Hidden Chow-Liu trees with 32 states", *columns)
    for name in "nltcs", "dna":
        train, validation, _ = splits(data, name)
        x = np.resize(train, (16_384 if name == "nltcs" else 4096, train.shape[1]))
        circuit, peer = fitted(train, validation, KEY), peer_seconds(cirkit, x)
        ours = race({"ours": circuits.Circuit.log_prob}, circuit, jax.device_put(x))["ours"].seconds
        pairs = {
            "`log_prob`": (peer["eager"], ours),
            "`log_prob`, against `torch.compile`": (peer["compiled"], ours),
        }
        for size, seconds in peer["epoch"].items():
            pairs[f"EM epoch, batches of {size}"] = seconds, epoch_seconds(circuit, x, int(size))
        for work, (theirs, ours) in pairs.items():
            rates = figure(len(x) / theirs), figure(len(x) / ours)
            table.row(name, work, *rates, figure(theirs / ours) + "x")


def growth():
    table = Table("Size", "variables", "weights", "compile s", "ns a cell", "working MB")
    for num_variables in 20, 200, 2000:
        flips = np.random.default_rng(0).random((4096, num_variables)) < 0.2
        x = flips.cumsum(1, np.int32) % 2
        circuit = circuits.hidden_chow_liu(x, key=KEY)
        result = race({"ours": circuits.Circuit.log_prob}, circuit, jax.device_put(x))["ours"]
        weights = sum(leaf.size for leaf in jax.tree.leaves(circuit))
        cost = result.compile_seconds, 1e9 * result.seconds / x.size, result.peak_bytes / 1e6
        table.row(f"{num_variables:,}", f"{weights:,}", *map(figure, cost))


def memory():
    """The process's size is read at every step, through the schedule."""
    table = Table("Memory of `fit`, 100 variables", "rows", "data MB", "MB added by the fit")
    process, sizes = psutil.Process(), []

    def step_size(_):
        sizes.append(process.memory_info().rss)
        return 0.5

    x = np.random.default_rng(0).integers(2, size=(1 << 20, 100), dtype=np.int8)
    circuit = circuits.hidden_chow_liu(x[:4096], key=KEY, num_latents=8)
    fit = functools.partial(circuits.fit, circuit, key=KEY, epochs=1, step_size=step_size)
    fit(x[:4096])
    for rows in x[: 1 << 14], x[: 1 << 17], x:
        sizes[:] = [process.memory_info().rss]
        fit(rows)
        added = (max(sizes) - sizes[0]) / 1e6
        table.row(f"{len(rows):,}", figure(rows.nbytes / 1e6), figure(added))


if __name__ == "__main__":
    main(
        __doc__,
        [likelihood, speed, growth, memory],
        data="the folder of the density data",
        cirkit="a virtual environment with libcirkit in it",
    )
