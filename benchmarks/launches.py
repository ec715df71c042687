"""What the search, the scans, the switch, `vmap` and ODE solves compile to on an H100.

Run it in the environment of `make test-cuda`.
"""

import functools

import jax
import jax.numpy as jnp
import mctx

import branchax as bx
from benchmarks.gpu_compiler import (
    compile_for_h100,
    count_kernels,
    count_launches,
    count_loop_body,
    list_control_flow,
)
from benchmarks.harness import Table, main
from benchmarks.scan import product_case, recurrence_case, under_vmap
from benchmarks.search import OUTCOMES, Workload, step
from benchmarks.switch import differentiated, inputs, ours
from benchmarks.vmap import escape_time, newton, random_step
from branchax import mcts, ode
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


def scans():
    """A gradient is that of given cotangents, and includes the scan itself."""
    columns = "associative_scan", "linear_recurrence", "lax.associative_scan"
    table = Table("Launches of a scan, value / gradient", "scan", *columns)
    cases = [product_case(length, 3) for length in (100, 500, 100_000)]
    cases += [under_vmap(product_case(500, size)) for size in (3, 8)]
    cases += [recurrence_case(*shape) for shape in ((4096, 8192), (4096, 256), (1_000_000,))]
    for label, contenders, elems in cases:
        funs = map(contenders.get, ("ours", "recurrence", "stock"))
        table.row(label, *("{} / {}".format(*scan_launches(f, elems)) if f else "" for f in funs))


def scan_launches(fun, elems):
    def gradient(elems, cotangents):
        return jax.vjp(fun, elems)[1](cotangents)

    programs = (fun, elems), (gradient, elems, jax.eval_shape(fun, elems))
    return [count_launches(compile_for_h100(*program).as_text()) for program in programs]


def switch():
    table = Table(
        "Loops / conditionals of a switch", "MLPs", "lanes", "value", "value and gradient"
    )
    for count, width, lanes in (8, 64, 1024), (2, 1024, 16384), (8, 1024, 16384), (16, 1024, 16384):
        args = jax.eval_shape(functools.partial(inputs, count, width, lanes=lanes))
        texts = (compile_for_h100(fun, *args).as_text() for fun in (ours, differentiated(ours)))
        cells = (
            f"{x.count('while')} / {x.count('conditional')}" for x in map(list_control_flow, texts)
        )
        table.row(f"{count} of width {width}", lanes, *cells)


def vmaps():
    """A game's figures are those of one step."""
    import pgx

    table = Table("Launches / loops and branches under vmap", "workload", "jax.vmap", "ours")
    points, keys = jnp.zeros(16384), jnp.zeros((8192, 2), jnp.uint32)
    cases = {
        "Newton in 3 unknowns, 4096 lanes": (newton, jnp.zeros((4096, 3))),
        "Mandelbrot, 16,384 points": (escape_time, points, points),
    }
    for game in "sparrow_mahjong", "2048", "backgammon":
        env = pgx.make(game)
        states = jax.eval_shape(jax.vmap(env.init), keys)
        cases[f"{game}, 8192 lanes"] = random_step(env), states, keys
    for label, (fun, *args) in cases.items():
        texts = (compile_for_h100(vmap(fun), *args).as_text() for vmap in (jax.vmap, bx.vmap))
        table.row(label, *(f"{count_launches(x)} / {len(list_control_flow(x))}" for x in texts))


def _oscillator(t, y, k):
    return jnp.stack([y[1], k[0] * (1 - y[0] ** 2) * y[1] - k[1] * y[0]])


def _total(k, **options):
    return ode.solve(_oscillator, jnp.array([2.0, 0]), [0, 1, 5], k, **options).ys.sum()


_KICK = ode.Event(lambda t, y, _: y[0], lambda t, y, _: y.at[1].multiply(1.1))
ODE_BATCHES = {
    "solves": _total,
    "stiff gradients": jax.grad(functools.partial(_total, method="stiff")),
    "adjoint gradients": jax.grad(functools.partial(_total, sensitivity="adjoint", max_steps=4096)),
    "gradients with events": jax.grad(functools.partial(_total, events=_KICK)),
}


def compiled_solves(name, mode="auto"):
    with bx.kernels(mode):
        rates = jax.ShapeDtypeStruct((1024, 2), jnp.float32)
        return compile_for_h100(jax.vmap(ODE_BATCHES[name]), rates).as_text()


def solves():
    table = Table(
        "Loops and branches / launches of 1,024 solves", "batch", "ours", "with no kernel"
    )
    for name in ODE_BATCHES:
        texts = compiled_solves(name), compiled_solves(name, "never")
        table.row(name, *(f"{len(list_control_flow(x))} / {count_launches(x)}" for x in texts))


if __name__ == "__main__":
    main(__doc__, [search, scans, switch, vmaps, solves])
