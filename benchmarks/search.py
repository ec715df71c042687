"""The search beside mctx's, on the same random networks, with default settings."""

import functools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import mctx
import numpy as np

from benchmarks.harness import Table, compile_times, figure, main, milliseconds, race, ratio
from benchmarks.models import init_mlp, mlp
from branchax import mcts
from tests.mcts.toys import on_path

OUTCOMES = 32
DISCOUNT = 0.99


def step(layers, choice, embedding, num_choices):
    """[embedding, one_hot(choice)] -> tanh embedding, logits, reward, value."""
    width = embedding.shape[1]
    out = mlp(layers, jnp.concatenate([embedding, jax.nn.one_hot(choice, num_choices)], axis=1))
    return jnp.tanh(out[:, :width]), out[:, width:-2], out[:, -2], out[:, -1]


@dataclass(frozen=True)
class Workload:
    policy: str
    lanes: int
    actions: int
    simulations: int
    width: int = 64
    hidden_layers: int = 1

    def __str__(self):
        network = "" if self.width == 64 else f", {self.hidden_layers} x {self.width}"
        return f"{self.policy}, {self.lanes} x {self.actions}, {self.simulations:,}{network}"

    def inputs(self):
        keys = jax.random.split(jax.random.key(0), 6)

        def network(key, choices, logits):
            hidden = [self.width] * self.hidden_layers
            return init_mlp(key, [self.width + choices, *hidden, self.width + logits + 2])

        params = {
            "step": network(keys[0], self.actions, self.actions),
            "decision": network(keys[1], self.actions, OUTCOMES),
            "chance": network(keys[2], OUTCOMES, self.actions),
        }
        root = {
            "prior_logits": jax.random.normal(keys[3], (self.lanes, self.actions)),
            "value": jnp.zeros(self.lanes),
            "embedding": jax.random.normal(keys[4], (self.lanes, self.width)),
        }
        return params, keys[5], root

    def search(self, library, params, key, root, **options):
        def recurrent_fn(params, key, action, embedding):
            embedding, logits, reward, value = step(params["step"], action, embedding, self.actions)
            discount = jnp.full_like(value, DISCOUNT)
            fields = {"reward": reward, "discount": discount, "value": value}
            return library.RecurrentFnOutput(prior_logits=logits, **fields), embedding

        def decision_fn(params, key, action, state):
            afterstate, logits, _, value = step(params["decision"], action, state, self.actions)
            fields = {"chance_logits": logits, "afterstate_value": value}
            return library.DecisionRecurrentFnOutput(**fields), afterstate

        def chance_fn(params, key, outcome, afterstate):
            state, logits, reward, value = step(params["chance"], outcome, afterstate, OUTCOMES)
            fields = {"reward": reward, "discount": jnp.full_like(value, DISCOUNT), "value": value}
            return library.ChanceRecurrentFnOutput(action_logits=logits, **fields), state

        policy, *model = {
            "stochastic": (library.stochastic_muzero_policy, decision_fn, chance_fn),
            "MuZero": (library.muzero_policy, recurrent_fn),
            "Gumbel": (library.gumbel_muzero_policy, recurrent_fn),
        }[self.policy]
        return policy(
            params, key, library.RootFnOutput(**root), *model, self.simulations, **options
        )

    def act(self, library, *args, **options):
        output = self.search(library, *args, **options)
        return output.action, output.action_weights

    def network_alone(self, params, key, root):
        """The floor: one network on all lanes, once per simulation."""
        layers = params["decision" if self.policy == "stochastic" else "step"]

        def simulate(_, carry):
            embedding, logits, _, _ = step(layers, carry[0], carry[1], self.actions)
            return (logits[:, 0] > 0).astype(jnp.int32), embedding

        start = jnp.zeros(self.lanes, jnp.int32), root["embedding"]
        return jax.lax.fori_loop(0, self.simulations, simulate, start)

    def network_in_batches(self, leaves):
        """Returns the floor for a search with parallel leaves."""
        batches = replace(self, lanes=self.lanes * leaves, simulations=self.simulations // leaves)
        return lambda params, key, root: batches.network_alone(
            params, key, jax.tree.map(lambda x: jnp.repeat(x, leaves, axis=0), root)
        )

    def mean_depth(self):
        """Every simulation visits as many nodes below the root as its leaf is deep."""
        visits = jax.jit(
            lambda *args: self.search(mcts, *args).search_tree.node_visits,
            compiler_options={"xla_backend_optimization_level": 0},  # It runs once, untimed.
        )
        return float(visits(*self.inputs())[:, 1:].sum(axis=1).mean()) / self.simulations

    def race(self, libraries=(mcts, mctx)):
        contenders = {library: functools.partial(self.act, library) for library in libraries}
        return race({**contenders, "network": self.network_alone}, *self.inputs())


def compare(workloads):
    columns = "mctx ms", "ours ms", "speed-up", "ours / network", "mean depth", "same weights"
    columns += "compile s, mctx / ours", "peak MB, mctx / ours"
    table = Table("Searches", "policy, lanes x actions, simulations", *columns)
    for workload in workloads:
        ours, theirs, network = workload.race().values()
        agreeing = np.isclose(ours.output[1], theirs.output[1], atol=1e-3).all(axis=1)
        table.row(
            workload,
            milliseconds(theirs),
            milliseconds(ours),
            ratio(theirs, ours),
            ratio(ours, network),
            f"{workload.mean_depth():.1f}",
            f"{agreeing.sum()} of {workload.lanes}",
            compile_times(theirs, ours),
            " / ".join(figure(result.peak_bytes / 1e6) for result in (theirs, ours)),
        )


HEADLINE = [
    Workload("stochastic", 128, 4, 50),
    Workload("stochastic", 128, 4, 200),
    Workload("stochastic", 128, 4, 50, width=512, hidden_layers=3),
    Workload("MuZero", 64, 82, 100),
    Workload("Gumbel", 128, 4, 200),
    Workload("MuZero", 128, 4, 50),
    Workload("MuZero", 128, 4, 50, width=512, hidden_layers=3),
]
OTHER_SIZES = [
    *(Workload(policy, 1, 4, 50) for policy in ("stochastic", "MuZero", "Gumbel")),
    Workload("stochastic", 1, 4, 50, width=512, hidden_layers=3),
    Workload("MuZero", 1, 362, 800),
    Workload("MuZero", 8, 2, 8),
    Workload("Gumbel", 8, 18, 16),
    Workload("Gumbel", 1024, 82, 2),
    Workload("Gumbel", 1024, 4, 8),
    Workload("stochastic", 2048, 4, 16),
]


def headline():
    compare(HEADLINE)


def other_sizes():
    compare(OTHER_SIZES)


def growth():
    columns = "mctx ms", "ours ms", "mean depth", "ours, ns per lane and level", "peak MB, ours"
    table = Table("Growth with the simulations", "policy, lanes x actions, simulations", *columns)
    # On this model Gumbel's paths grow with the simulations, so it stops sooner.
    for policy, sizes in (("stochastic", (100, 1_000, 10_000)), ("Gumbel", (100, 1_000))):
        for simulations in sizes:
            workload = Workload(policy, 16, 4, simulations)
            # mctx is quadratic, and would take many minutes a sample at the largest size.
            results = workload.race((mcts, mctx) if simulations <= 1_000 else (mcts,))
            depth, ours = workload.mean_depth(), results[mcts]
            table.row(
                workload,
                milliseconds(results[mctx]) if mctx in results else "not run",
                milliseconds(ours),
                f"{depth:.1f}",
                figure(1e9 * ours.seconds / (workload.lanes * simulations * depth)),
                figure(ours.peak_bytes / 1e6),
            )


def paths():
    """What each way of running the search costs, whichever the default would take."""
    columns = "one kernel ms", "a kernel a simulation ms", "plain JAX ms"
    table = Table("Paths", "policy, lanes x actions, simulations", *columns)
    for workload in *HEADLINE[:1], *HEADLINE[3:6], Workload("MuZero", 128, 4, 50, width=128):
        contenders = {
            path: on_path(path)(functools.partial(workload.act, mcts))
            for path in ("whole", "steps", "plain")
        }
        table.row(workload, *map(milliseconds, race(contenders, *workload.inputs()).values()))


def one_tree():
    table = Table(
        "One tree", "policy, lanes x actions, simulations", "mean depth", "us a simulation"
    )
    for simulations in 5_000, 50_000:
        workload = Workload("stochastic", 1, 4, simulations, width=8)
        seconds = workload.race((mcts,))[mcts].seconds
        table.row(workload, f"{workload.mean_depth():.1f}", figure(1e6 * seconds / simulations))


if __name__ == "__main__":
    main(__doc__, [headline, other_sizes, growth, paths, one_tree])
