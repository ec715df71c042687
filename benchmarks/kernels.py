"""Counts the kernels and loop turns that a compiled program runs, from XLA's profile of it."""

import gzip
import json
import re
import tempfile
from collections import Counter
from pathlib import Path

import jax

# This pass would make one kernel of a whole loop, which only a CPU can do.
_OPTIONS = {"xla_disable_hlo_passes": "small-while-loop-hoisting"}
_CONTROL_FLOW = {"call", "conditional", "while"}


def count_work(fun, *args):
    """Returns the number of kernels, and how often a loop's condition was read."""
    compiled = jax.jit(lambda *args: fun(*args)).lower(*args).compile(_OPTIONS)
    runs, text = _runs(compiled, args), compiled.as_text()
    kinds = dict(re.findall(r"%([\w.\-]+) = (?:\(.*?\)|\S+) ([\w\-]+)\(", text))
    kernels = sum(count for name, count in runs.items() if kinds[name] not in _CONTROL_FLOW)
    conditions = set(re.findall(r"condition=%([\w.\-]+)", text))
    return kernels, sum(runs[_root_of(name, text)] for name in conditions)


def _runs(compiled, args):
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(compiled(*args))
        (path,) = Path(folder).rglob("*.trace.json.gz")
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    return Counter(event["args"]["hlo_op"] for event in events if "hlo_op" in event.get("args", {}))


def _root_of(computation, text):
    return re.search(rf"^%{re.escape(computation)} .*?ROOT %([\w.\-]+)", text, re.M | re.S)[1]
