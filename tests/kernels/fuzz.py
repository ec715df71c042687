"""Compares kernels of random programs with JAX, which runs each lane by itself.

    python -m tests.kernels.fuzz --programs 10000

Programs are packed into one kernel, to save compiling. Packs go to the targets in turn.
"""

import argparse
import collections
import functools
import os
import tempfile
import traceback

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

import branchax as bx
from branchax._kernels.dialects import CPU
from branchax._kernels.program import lower
from tests.kernels import sanitizers
from tests.kernels.emulator import DIALECTS, emulated
from tests.kernels.random_programs import random_program
from tests.kernels.values import assert_same, random_values

TARGETS = [f"{name}{kind}" for kind in ("", "-sanitized") for name in ("cpu", "thread", "warp")]
PACK = 10
# XLA would otherwise keep more bits of a half precision than its type has.
_AS_WRITTEN = {"xla_allow_excess_precision": False}


class Pack:
    """Several programs as one function, with its arguments on a grid of lanes."""

    def __init__(self, seeds, nested):
        self.seeds, self.grid = list(seeds), (2, 2) if nested else (3,)
        self.programs = list(map(random_program, seeds))
        self.types, self.mapped, self.args = [], [], []
        for seed, program in zip(seeds, self.programs):
            rng = np.random.default_rng(seed)
            for aval in program.in_avals:
                mapped = tuple((rng.random(len(self.grid)) < 0.85).tolist())
                shape = *np.compress(mapped, self.grid), *aval.shape
                self.types.append(jax.ShapeDtypeStruct(aval.shape, aval.dtype))
                self.mapped.append(mapped)
                self.args.append(random_values(rng, shape, aval.dtype, rng.choice([0, 0.05, 0.5])))

    def lane(self, *args):
        rest = iter(args)
        return [
            y for p in self.programs for y in jaxpr_as_fun(p)(*(next(rest) for _ in p.in_avals))
        ]

    @functools.cached_property
    def block(self):
        return lower(self.lane, self.types)

    @functools.cached_property
    def expected(self):
        lane = jax.jit(self.lane).lower(*self.types).compile(_AS_WRITTEN)
        lanes = [
            lane(*(x[*np.compress(m, index), ...] for x, m in zip(self.args, self.mapped)))
            for index in np.ndindex(self.grid)
        ]
        return [np.stack(ys).reshape(*self.grid, *ys[0].shape) for ys in zip(*lanes)]

    def check(self, target):
        name, _, is_sanitized = target.partition("-")
        results = self._run_sanitized(name) if is_sanitized else self._run(name)
        owners = [seed for seed, p in zip(self.seeds, self.programs) for _ in p.out_avals]
        for seed, actual, expected in zip(owners, results, self.expected, strict=True):
            assert_same(actual, expected, f"program {seed} on {target}")

    def _run(self, name):
        fun = self.lane
        for axis, size in reversed(list(enumerate(self.grid))):
            in_axes = [0 if mapped[axis] else None for mapped in self.mapped]
            fun = (bx.vmap if fun == self.lane else jax.vmap)(fun, in_axes, axis_size=size)
        args = [jax.device_put(x.copy()) for x in self.args]
        with bx.kernels("always") if name == "cpu" else emulated(name):
            results = jax.block_until_ready(jax.jit(fun)(*args))
        for after, before in zip(args, self.args):
            assert np.asarray(after).tobytes() == before.tobytes(), "An input was changed."
        return results

    def _run_sanitized(self, name):
        kernel = sanitizers.write(self.block, self.mapped, self.grid, DIALECTS.get(name, CPU))
        return sanitizers.run(kernel, self.grid, self.args, self.expected)


def pack_at(first, count=PACK):
    """Returns the programs from a seed on. Needs `jax.enable_x64`."""
    return Pack(range(first, first + count), nested=first // PACK % 5 == 4)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--programs", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the first program's seed")
    parser.add_argument("--target", choices=TARGETS, action="append", help="for every pack")
    parser.add_argument("--show", action="store_true", help="print each program")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)

    counts, end = collections.Counter(), options.first + options.programs
    for first in range(options.first, end, PACK):
        pack = pack_at(first, min(PACK, end - first))
        if options.show:
            print(*pack.programs, sep="\n")
        for target in options.target or [TARGETS[first // PACK % len(TARGETS)]]:
            try:
                pack.check(target)
                counts[target] += len(pack.seeds)
            except Exception:
                counts["in packs that failed"] += len(pack.seeds)
                print(f"--first {first} --target {target}:", traceback.format_exc(0), flush=True)
        jax.clear_caches()
    print(*(f"{count:,} {name}" for name, count in sorted(counts.items())), sep="\n")
    return "in packs that failed" in counts


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["BRANCHAX_CACHE_DIR"]:
        raise SystemExit(main())
