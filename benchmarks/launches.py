"""What a simulation of the search compiles to on an H100.

Run it in the environment of `make test-cuda`.
"""

import functools

import jax.numpy as jnp
import mctx

from benchmarks.gpu_compiler import compile_for_h100, count_kernels, count_launches, count_loop_body
from benchmarks.harness import Table, main
from benchmarks.search import OUTCOMES, Workload, step
from branchax import mcts
from tests.mcts.toys import on_path

WORKLOADS = [
    *(Workload(policy, 128, 4, 50) for policy in ("stochastic", "MuZero", "Gumbel")),
    Workload("MuZero", 64, 82, 100),
]
LARGE = Workload("stochastic", 4096, 4, 50, width=512, hidden_layers=3)


def compiled_search(workload, library):
    """Leaves out the root's noise, whose sampler is most of the time to compile."""
    options = {} if workload.policy == "Gumbel" else {"dirichlet_fraction": 0.0}

    def search(*args):
        return workload.search(library, *args, **options).action_weights

    return compile_for_h100(search, *workload.inputs()).as_text()


def model_launches(workload):
    """Counts those of one call of each network, with all its results kept."""
    params, _, root = workload.inputs()
    choices = {"decision": workload.actions, "chance": OUTCOMES}
    choices = choices if workload.policy == "stochastic" else {"step": workload.actions}

    def call(params, ids, embedding):
        return [step(params[name], ids, embedding, count) for name, count in choices.items()]

    ids = jnp.zeros(workload.lanes, jnp.int32)
    return count_launches(compile_for_h100(call, params, ids, root["embedding"]).as_text())


def search():
    columns = "mctx", "ours by default", "ours, a kernel a simulation", "the model alone"
    table = Table(
        "Launches / inner loops / table copies", "policy, lanes x actions, simulations", *columns
    )
    for workload in *WORKLOADS, LARGE:

        def counts(text, workload=workload):
            if f'"n":"{workload.simulations}"' not in text:
                return f"{count_kernels(text)} kernel for all"
            body = count_loop_body(text, workload.simulations)
            return f"{body.launches} / {body.control_flow} / {body.table_copies}"

        compile_ours = functools.partial(compiled_search, workload, mcts)
        texts = compiled_search(workload, mctx), compile_ours(), on_path("steps")(compile_ours)()
        table.row(workload, *map(counts, texts), model_launches(workload))


if __name__ == "__main__":
    main(__doc__, [search])
