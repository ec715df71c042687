"""A user's function of a whole batch, traced at several numbers of lanes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree

from branchax._base import checks
from branchax._lanes.plan import CPU, Machine, plan_branch
from branchax._tracing.compat import AnyJaxpr


class BatchFunction:
    """A function of `[n, ...]` operands, with its traces at the sizes that it will run at."""

    def __init__(
        self, name: str, fun: Callable[..., Any], operands: PyTree, num_lanes: int
    ) -> None:
        checks.check_function(name, fun)
        self.name, self.num_lanes, self._operands = name, num_lanes, operands
        # A new object, or JAX would hand out earlier traces at the sizes that it has seen, and
        # some lanes would get what the function closed over then.
        self.fun = functools.partial(fun)
        self.traces: dict[int, AnyJaxpr] = {}
        self.outputs = self._trace(num_lanes)

    @property
    def jaxpr(self) -> AnyJaxpr:
        return self.traces[self.num_lanes]

    def __call__(self, *operands: PyTree) -> PyTree:
        """Runs on the full batch, without tracing again."""
        outputs = jax.extend.core.jaxpr_as_fun(self.jaxpr)(*jax.tree.leaves(operands))
        return jax.tree.unflatten(jax.tree.structure(self.outputs), outputs)

    def chunk_sizes(
        self, num_branches: int, strategy: str, machine: Machine = CPU
    ) -> tuple[int, ...]:
        """Returns the sizes to trace at. A CPU's serve every platform: it compacts most readily."""
        arrays = jax.tree.leaves((self._operands, self.outputs))
        lane_bytes = [x.size * x.dtype.itemsize for x in arrays]
        return plan_branch(
            self.jaxpr, lane_bytes, self.num_lanes, num_branches, strategy, machine
        ).sizes

    def trace_at(self, size: int) -> None:
        """Traces at another number of lanes, and checks that nothing else about it changes."""
        if size in self.traces:
            return
        try:
            outputs = self._trace(size)
        except Exception as error:
            error.add_note(
                f"{self.name} was called on {size} of its {self.num_lanes} lanes. It must accept "
                f"any number; pass per-lane arrays as operands, not through a closure."
            )
            raise
        name = f"{self.name}(...)"
        expected = jax.tree.map(lambda y: y.update(shape=(size, *y.shape[1:])), self.outputs)
        checks.check_alike(f"on {size} lanes, {name}", outputs, f"the expected {name}", expected)

    def keep_full_trace_only(self) -> None:
        self.traces = {self.num_lanes: self.jaxpr}

    def _trace(self, size: int) -> Any:
        avals = jax.tree.map(
            lambda x: jax.typeof(x).update(shape=(size, *x.shape[1:])), self._operands
        )
        self.traces[size], outputs = jax.make_jaxpr(self.fun, return_shape=True)(*avals)
        return outputs
