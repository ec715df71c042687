"""Small random models, and one call that runs them through either library."""

import contextlib
from dataclasses import dataclass
from unittest import mock

import jax
import jax.numpy as jnp
import mctx
import numpy as np

import branchax as bx
from branchax import mcts
from branchax.mcts._engine import small_model
from tests.kernels.emulator import emulated
from tests.support import assert_close, normal

POLICIES = ["muzero", "gumbel", "stochastic"]
WIDTH = 5


@contextlib.contextmanager
def on_path(path):
    """Makes a search one kernel ("whole"), a kernel a simulation ("steps"), or "plain" JAX.

    Either kind of kernel can be followed by "warp", for a GPU's source on the emulator.
    """
    kind, _, dialect = path.partition(" ")
    mode = emulated(dialect) if dialect else bx.kernels("never" if kind == "plain" else "always")
    limit = np.inf if kind == "whole" else -1
    with mode, mock.patch.multiple(small_model, MAX_LANE_COST=limit, MAX_WASTED_DRAWS=limit):
        yield


@dataclass(frozen=True)
class Toy:
    """Dense random networks: no two scores tie, so PUCT's tie noise decides nothing."""

    lanes: int = 6
    actions: int = 3
    outcomes: int = 4
    seed: int = 0
    sharpness: float = 1.0  # Of the priors. Sharp ones make deep trees.

    def params(self):
        sizes = {
            "step": (self.actions, self.actions),
            "decide": (self.actions, self.outcomes),
            "draw": (self.outcomes, self.actions),
        }
        return {
            name: normal([self.seed, i], WIDTH + ids, WIDTH + logits + 3)
            for i, (name, (ids, logits)) in enumerate(sizes.items())
        }

    def root(self, library):
        return library.RootFnOutput(
            prior_logits=normal([self.seed, 3], self.lanes, self.actions),
            value=normal([self.seed, 4], self.lanes),
            embedding=normal([self.seed, 5], self.lanes, WIDTH),
        )

    def network(self, weights, ids, x):
        """Returns the embedding, logits, reward, discount and value."""
        out = x @ weights[:WIDTH] + weights[WIDTH:][ids]
        reward, discount, value = out[:, -3:].T
        logits = self.sharpness * out[:, WIDTH:-3] / 2
        return jnp.tanh(out[:, :WIDTH]), logits, reward, jnp.tanh(discount), value

    def recurrent_fn(self, params, key, action, x):
        x, logits, reward, discount, value = self.network(params["step"], action, x)
        fields = {"reward": reward, "discount": discount, "value": value}
        return mcts.RecurrentFnOutput(prior_logits=logits, **fields), x

    def decision_fn(self, params, key, action, x):
        x, logits, _, _, value = self.network(params["decide"], action, x)
        return mcts.DecisionRecurrentFnOutput(chance_logits=logits, afterstate_value=value), x

    def chance_fn(self, params, key, outcome, x):
        x, logits, reward, discount, value = self.network(params["draw"], outcome, x)
        fields = {"reward": reward, "discount": discount, "value": value}
        return mcts.ChanceRecurrentFnOutput(action_logits=logits, **fields), x

    def call(self, library, policy, params, key, root, num_simulations=12, **options):
        fun, *model = {
            "muzero": (library.muzero_policy, self.recurrent_fn),
            "gumbel": (library.gumbel_muzero_policy, self.recurrent_fn),
            "stochastic": (library.stochastic_muzero_policy, self.decision_fn, self.chance_fn),
        }[policy]
        return fun(params, key, root, *model, num_simulations, **options)

    def inputs(self, library=mcts):
        return self.params(), jax.random.key(self.seed), self.root(library)

    def run(self, library, policy, **options):
        search = jax.jit(lambda *args: self.call(library, policy, *args, **options))
        return search(*self.inputs(library))

    def check(self, policy, ours=None, **options):
        """Compares with mctx. `ours` holds the options that differ between the libraries."""
        actual = self.run(mcts, policy, **options | (ours or {}))
        assert_same_output(actual, self.run(mctx, policy, **options))
        return actual


def assert_same_output(actual, expected):
    actual, expected = (
        output.replace(search_tree=without_unused_embeddings(output.search_tree))
        for output in on_host((actual, expected))
    )
    assert_close(actual, expected, tolerance=1e-3)


def loop_bodies(compiled):
    """Returns the text of every computation but the entry."""
    return compiled.as_text().partition("\nENTRY ")[0]


def on_host(tree):
    """Indexing a NumPy array compiles nothing."""

    def leaf_on_host(x):
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x)

    return jax.tree.map(leaf_on_host, tree)


def without_unused_embeddings(tree):
    stored = tree.embeddings
    if not hasattr(stored, "is_decision_node"):
        return tree
    is_state, is_used = stored.is_decision_node, tree.node_visits > 0
    states = jax.tree.map(lambda x: x[is_state], stored.state_embedding)
    afterstates = jax.tree.map(lambda x: x[is_used & ~is_state], stored.afterstate_embedding)
    return tree.replace(embeddings=(states, afterstates, is_state))
