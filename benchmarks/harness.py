"""The one way that every benchmark is timed and reported."""

import argparse
import inspect
import os
import platform
import random
import statistics
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import jax


@dataclass
class Result:
    compile_seconds: float
    peak_bytes: int  # XLA's buffers: temporaries and outputs.
    output: object
    samples: list[float] = field(default_factory=list)

    @property
    def seconds(self):
        return statistics.median(self.samples)


def race(contenders: dict[str, Callable], *args, seconds=4.0) -> dict[str, Result]:
    """Times jitted functions of the same arguments side by side.

    They take turns in shuffled order, so that neither a slow spell of the machine nor the one
    before them favours any. One that has used its share of the time sits out, once it has three
    samples. Compile time includes tracing.
    """
    compiled, results = {}, {}
    for name, fun in contenders.items():
        jax.clear_caches()
        start = time.perf_counter()
        compiled[name] = jax.jit(fun).lower(*args).compile()
        elapsed = time.perf_counter() - start
        memory = compiled[name].memory_analysis()
        peak = memory.temp_size_in_bytes + memory.output_size_in_bytes
        results[name] = Result(elapsed, peak, jax.block_until_ready(compiled[name](*args)))

    for name, samples in _turns({name: r.samples for name, r in results.items()}, seconds):
        start = time.perf_counter()
        jax.block_until_ready(compiled[name](*args))
        samples.append(time.perf_counter() - start)
        if results[name].peak_bytes > 1e8:
            # XLA frees its buffers after it has answered, in the next contender's time.
            time.sleep(results[name].peak_bytes / 2e9)
    return results


def race_calls(contenders: dict[str, Callable], seconds=4.0) -> dict[str, float]:
    """As `race`, for Python calls that wait for their own results. Returns each one's seconds."""
    all_samples, repeats = {name: [] for name in contenders}, {}
    for name, call in contenders.items():
        call(), call()
        repeats[name] = 1 + int(0.02 / timeit.timeit(call, number=1))
    for name, samples in _turns(all_samples, seconds):
        samples.append(timeit.timeit(contenders[name], number=repeats[name]))
    return {name: statistics.median(all_samples[name]) / repeats[name] for name in contenders}


def _turns(all_samples, seconds):
    """Yields who is next, with the list that gets its sample."""

    def wants_more(samples):
        return len(samples) < 3 or sum(samples) < seconds / len(all_samples)

    shuffler = random.Random(0)
    while running := [item for item in all_samples.items() if wants_more(item[1])]:
        yield from shuffler.sample(running, len(running))


class Table:
    """Prints a Markdown table, a row as soon as it is measured.

    `report` finds a table by its title, and joins those that share one.
    """

    def __init__(self, title, *columns):
        print(f"\n{title}\n")
        self.row(*columns)
        self.row(*["---"] * len(columns))

    def row(self, *cells):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def figure(value):
    """Two or three significant digits, without an exponent."""
    digits = 0 if value >= 100 else 1 if value >= 10 else 2 if value >= 0.1 else 3
    return f"{value:,.{digits}f}"


def milliseconds(result):
    return figure(1e3 * result.seconds)


def ratio(result, other):
    return figure(result.seconds / other.seconds) + "x"


def compile_times(*results):
    return " / ".join(f"{result.compile_seconds:.2f}" for result in results)


def main(description, sections, **folders):
    """Runs the sections that are named on the command line, or all of them.

    Each of `folders` is a flag, with its help. A section gets those that it has as parameters.
    """
    by_name = {section.__name__: section for section in sections}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(by_name)}")
    for flag, text in folders.items():
        parser.add_argument(f"--{flag}", type=Path, metavar="DIR", help=text)
    options = vars(parser.parse_args())
    names = options["sections"] or list(by_name)
    if unknown := set(names) - set(by_name):
        parser.error(f"no section {', '.join(unknown)}; choose from {', '.join(by_name)}")
    print(setting())
    jax.jit(lambda x: x + 1)(0)  # The first contender must not pay for starting the compiler.
    for name in names:
        by_name[name](*(options[flag] for flag in inspect.signature(by_name[name]).parameters))


def setting():
    return f"JAX {jax.__version__}, Python {platform.python_version()}, {_hardware()}"


def _hardware():
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{os.cpu_count()} cores of {names[0] if names else platform.processor()}"
