"""Compiles for an H100 on a machine that has none, and counts what XLA's GPU compiler makes.

Nothing is run. Compiling needs the environment that `make test-cuda` sets up.
"""

import functools
import os
import re
from typing import NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

# JAX's plugin would ask for cuDNN, cuBLAS and a card, which compiling does not need. It reads this
# when JAX first looks for devices.
os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")

# XLA's `GpuTargetConfigProto`, as text.
_H100 = """
platform_name: "CUDA"
device_description_str: "H100"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  device_memory_size: 84825604096
  memory_bandwidth: 3350000000000
  l2_cache_size: 52428800
  shared_memory_per_core: 233472
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  threads_per_warp: 32
  threads_per_core_limit: 2048
  threads_per_block_limit: 1024
  thread_dim_limit_x: 1024
  thread_dim_limit_y: 1024
  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}
"""
_CONTROL_FLOW = {"conditional", "while"}
_LAUNCHES = {"async-start", "copy", "copy-start", "custom-call", "fusion", "scatter", "sort"}


def compile_for_h100(fun, *args):
    """Returns `jax.jit(fun)` compiled for pytrees of arrays, or of their shapes and dtypes."""
    placed = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_on_the_card()), args
    )
    # Some plans are made while tracing, for the default back end. The fresh function keeps them
    # apart from any that JAX has cached for a CPU.
    with mock.patch("jax.default_backend", return_value="gpu"):
        lowered = jax.jit(lambda *args: fun(*args)).lower(*placed)
    return lowered.compile({"xla_gpu_autotune_level": 0})  # Tuning would run things.


@functools.cache
def _on_the_card():
    topology = topologies.get_topology_desc(platform="cuda", target_config=_H100, topology="1x1x1")
    return jax.sharding.make_single_device_sharding(topology.devices[0])


class LoopBody(NamedTuple):
    """What a loop's body holds. That of an inner loop or branch is counted once."""

    launches: int  # Of any kind, with the lane kernels and the copies.
    lane_kernels: int
    control_flow: int  # Inner loops and branches. Each may wait for the host.
    copies: list[str]  # The type of each array that is copied, such as "f32[128,51,4]".
    table_copies: int  # How many of those are tables.


def count_loop_body(text, trip_count):
    """Counts the work in the largest loop of compiled HLO text that runs `trip_count` times.

    A table is an array with `trip_count + 1` rows, as a search's are, or a flat multiple of that.
    """
    computations = _computations(text)
    bodies = [
        list(_walk(re.search(r"body=%([\w.\-]+)", loop.rest)[1], computations))
        for instructions in computations.values()
        for loop in instructions
        if loop.kind == "while" and f'"known_trip_count":{{"n":"{trip_count}"}}' in loop.rest
    ]
    if not bodies:
        raise ValueError(f"No loop is known to run {trip_count} times.")
    body = max(bodies, key=len)
    copies = [shape for each in body for shape in _copied(each, computations)]
    shapes = [map(int, re.findall(r"[\[,](\d+)", shape)) for shape in copies]
    return LoopBody(
        launches=sum(each.kind in _LAUNCHES for each in body),
        lane_kernels=sum('"__gpu$xla.gpu.ptx"' in each.rest for each in body),
        control_flow=sum(each.kind in _CONTROL_FLOW for each in body),
        copies=copies,
        table_copies=sum(any(n % (trip_count + 1) == 0 for n in shape) for shape in shapes),
    )


def count_kernels(text):
    """Counts the lane kernels in compiled HLO text."""
    return text.count('custom_call_target="__gpu$xla.gpu.ptx"')


def list_control_flow(text):
    """Returns the kind of each loop and conditional in compiled HLO text."""
    instructions = (each for body in _computations(text).values() for each in body)
    return [each.kind for each in instructions if each.kind in _CONTROL_FLOW]


def count_launches(text):
    """Counts the launches in compiled HLO text, with each inner loop's counted once."""
    entry = re.search(r"^ENTRY %([\w.\-]+)", text, re.MULTILINE)[1]
    return sum(each.kind in _LAUNCHES for each in _walk(entry, _computations(text)))


def count_run(text):
    """Returns the fewest launches in one run of compiled HLO text, and its waits for the host.

    A loop of known length counts that many times. Any other counts once, as a wait, and so does
    a conditional, with its shortest branch.
    """
    computations = _computations(text)

    def count(name):
        launches = waits = 0
        for each in computations[name]:
            launches += each.kind in _LAUNCHES
            if each.kind in {"call", *_CONTROL_FLOW}:
                inner = list(map(count, _called(each, computations)))
                inner = min(inner) if each.kind == "conditional" else tuple(map(sum, zip(*inner)))
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', each.rest)
                trips = int(known[1]) if known else 1
                launches += trips * inner[0]
                waits += trips * inner[1] + (each.kind != "call" and not known)
        return launches, waits

    return count(re.search(r"^ENTRY %([\w.\-]+)", text, re.MULTILINE)[1])


class _Instruction(NamedTuple):
    type: str
    kind: str
    rest: str


def _computations(text):
    instruction = re.compile(r"^ +(?:ROOT )?%\S+ = (\(.*?\)|\S+) ([\w\-]+)\((.*)", re.M)
    return {
        name: [_Instruction(*parts) for parts in instruction.findall(lines)]
        for name, lines in re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S)
    }


def _called(instruction, computations):
    return [name for name in re.findall(r"%([\w.\-]+)", instruction.rest) if name in computations]


def _walk(name, computations):
    """Yields a computation's instructions, and those of its loops, branches and calls."""
    for instruction in computations[name]:
        yield instruction
        if instruction.kind in {"call", *_CONTROL_FLOW}:
            for inner in _called(instruction, computations):
                yield from _walk(inner, computations)


def _copied(instruction, computations):
    """Returns the types that an instruction copies. XLA may wrap several copies in one fusion."""
    inner = _called(instruction, computations) if instruction.kind == "fusion" else []
    parts = [instruction, *(each for name in inner for each in computations[name])]
    copies = [each for each in parts if each.kind in ("copy", "copy-start")]
    return [re.search(r"\w+\[.*?\]", each.type)[0] for each in copies]
