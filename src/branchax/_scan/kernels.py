"""Shares a sweep out among the lanes of kernels.

Each channel gets a lane, which passes over its memory once. On a GPU, a long scan of few channels
would leave most threads idle. So each span of its rows gets a lane: one kernel finds the spans'
totals, those are scanned, and another kernel scans each span from the prefix before it.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from branchax._kernels.program import Unsupported
from branchax._kernels.translate import WholeArrays
from branchax._lanes.kernel_choice import BuiltKernel, build_on_whole_arrays
from branchax._scan.lane import Lane, Rows
from branchax._scan.loop import Leaves
from branchax._scan.plan import has_narrow_floats, is_transcendental, rounds
from branchax._scan.products import with_products_written_out
from branchax._scan.sweep import Sweep, TracedSweep, Types
from branchax._scan.widening import TO_DOUBLE, TO_SINGLE, can_widen, is_arithmetic, widened_sweep
from branchax._tracing.jaxprs import CALLS, all_eqns, without_dead_code

_LARGEST = 256  # The most numbers in an array of a step. A warp's fast memory holds no more.
_FEW = 4  # So few numbers fill no vector, and many rows of them fit in registers.
_TREE_BLOCK = 1024
# The rest are for a GPU, and are estimates.
_WIDE = 32  # A row with an array this large gets a warp.
_ENOUGH_CHANNELS = 4096  # With 16 rows each in flight, to keep the memory busy.
_SHORT = 128  # One lane is through such a scan in about the time of a launch.
_SPAN = 16
_FEW_SPANS = 32  # Each lane combines so few totals for itself, which saves a launch.

_INDEX = ShapedArray((), np.int32)


class Kernels(NamedTuple):
    run: Callable[..., Leaves]  # Of the constants and then the arrays.
    launches: list[BuiltKernel]


def build_kernels(
    sweep: Sweep, consts: Types, arrays: Types, axis: int, reverse: bool, platform: str
) -> Kernels:
    """Returns the kernels for arrays that are scanned along `axis`, or raises `Unsupported`."""
    traced, channels = _split_channels(sweep, consts, arrays, axis, platform)
    return Channels(traced, consts, arrays, channels, axis, reverse, platform).build()


def _split_channels(
    sweep: Sweep, consts: Types, arrays: Types, axis: int, platform: str
) -> tuple[TracedSweep, tuple[int, ...]]:
    """Takes leading axes off the rows, while the operator treats them as a batch and it pays."""
    row = [x.update(shape=x.shape[:axis] + x.shape[axis + 1 :]) for x in arrays]
    traced, channels = sweep.traced(consts, row), list[int]()
    while size := _shared_size(row):
        if platform == "cpu" and len(channels) >= axis and _is_better_vectorised(row):
            break
        smaller = [_INDEX, *consts], [x.update(shape=x.shape[1:]) for x in row]
        try:
            traced = traced.sweep.for_one_channel(size).traced(*smaller)
        except Unsupported:
            break
        consts, row = smaller
        channels.append(size)
    if has_narrow_floats(traced.step) and rounds(traced.step):
        if not is_arithmetic(traced.step):
            raise Unsupported("in half precision, a loop is accurate only for plain arithmetic")
        traced = widened_sweep(traced, TO_SINGLE).traced(consts, row)
    if platform == "cpu":
        traced = traced.sweep.traced(consts, row, with_products_written_out)
    return traced, tuple(channels)


def _shared_size(row: Types) -> int:
    """Returns the size of the leaves' first axis, or 0 if they have none in common."""
    first, *others = {x.shape[:1] for x in row}
    return first[0] if first and not others else 0


def _is_better_vectorised(row: Types) -> bool:
    """Whether a CPU should take neighbouring channels together, and not stride through each."""
    size, numbers = _shared_size(row), max(x.size for x in row)
    return size > 1 and (numbers == size or numbers <= _LARGEST)


@dataclass(frozen=True)
class Channels:
    """Independent scans. The sweep's first constants are a channel's indices, last axis first."""

    traced: TracedSweep
    consts: Types
    arrays: Types  # An axis of a channel or of time may have size 1, and is then broadcast.
    shape: tuple[int, ...]  # The sizes of the first axes other than `axis`.
    axis: int
    reverse: bool
    platform: str

    def build(self) -> Kernels:
        if self._largest_array > _LARGEST:
            raise Unsupported(
                f"a step works on {self._largest_array:,} numbers at once, and a kernel's limit "
                f"is {_LARGEST}"
            )
        is_enough = self.platform == "cpu" or math.prod(self.shape) >= _ENOUGH_CHANNELS
        if is_enough or self._length <= _SHORT or not self.traced.sweep.is_associative:
            return self._in_one_pass()
        return self._in_spans()

    def _in_one_pass(self) -> Kernels:
        sweep, step = self.traced.sweep, self.traced.step
        needs_care = self._length > sweep.longest_loop and rounds(step)
        # Most GPUs are many times slower in double precision.
        widen = needs_care and self.platform == "cpu" and can_widen(step)

        def run(lane: Lane, span: Array, extra: Leaves, outputs: Leaves) -> Leaves:
            if self._waits_on_each_step:
                block = min(_TREE_BLOCK, 1 << (self._length - 1).bit_length())
                return lane.scan_by_trees(outputs, block)
            if needs_care and not widen:
                return lane.scan_with_restarts(outputs, self._block)
            block = (
                2 * self._block if widen else self._block
            )  # Its code is half a restarting one's.
            return lane.scan(outputs, span, self._length, lane.element(span), block)

        with jax.enable_x64() if widen else contextlib.nullcontext():
            sweep = widened_sweep(self.traced, TO_DOUBLE) if widen else sweep
            kernel = self._kernel(run, sweep, 1, [], self._results)
        return Kernels(kernel, [kernel])

    def _in_spans(self) -> Kernels:
        sweep, num_spans = self.traced.sweep, -(-self._length // _SPAN)
        totals = self._stacked(self.traced.step.out_avals, num_spans - 1)

        def of_totals(lane: Lane) -> Rows:
            return Rows(lane.rows.channel, self._axis_of_totals, num_spans - 1)

        def reduce(lane: Lane, span: Array, extra: Leaves, outputs: Leaves) -> Leaves:
            return of_totals(lane).write(outputs, span, lane.total(span * _SPAN, _SPAN))

        def rescan(lane: Lane, span: Array, totals: Leaves, outputs: Leaves) -> Leaves:
            read = functools.partial(of_totals(lane).read, totals)

            def by_tree(span: Array) -> Leaves:
                if num_spans > _FEW_SPANS:
                    return read(span - 1)
                take_in = lambda k, prefix: lane.combine(prefix, read(k))  # noqa: E731
                return lax.fori_loop(np.int32(1), span, take_in, read(jnp.int32(0)))

            prefix = lane.prefix_before(span, _SPAN, by_tree)
            return lane.scan(outputs, span * _SPAN, _SPAN, prefix, self._block)

        first = self._kernel(reduce, sweep, num_spans - 1, [], totals)
        between = self._of_totals(totals).build() if num_spans > _FEW_SPANS else None
        last = self._kernel(rescan, sweep, num_spans, totals, self._results)

        def run(*operands: Array) -> Leaves:
            totals = first(*operands)
            if between:
                totals = between.run(*operands[: len(self.consts)], *totals)
            return last(*operands, *totals)

        return Kernels(run, [first, *(between.launches if between else []), last])

    def _of_totals(self, totals: Types) -> "Channels":
        _, step, _ = self.traced
        traced = TracedSweep(Sweep.of_operator(self.traced.sweep.combine), step, step.out_avals)
        return replace(self, traced=traced, arrays=totals, axis=self._axis_of_totals, reverse=False)

    def _kernel(
        self, run: Callable[..., Leaves], sweep: Sweep, num_spans: int, extra: Types, outputs: Types
    ) -> BuiltKernel:
        """Builds `run(lane, span, extra, outputs)`. Neighbouring lanes are neighbours in memory."""
        position = self._axis_of_totals
        grid = (*self.shape[:position], num_spans, *self.shape[position:])
        groups = jax.tree.structure([list(x) for x in (self.consts, self.arrays, extra, outputs)])

        def run_lane(number: Array, *buffers: Array) -> Leaves:
            consts, arrays, extra, outputs = jax.tree.unflatten(groups, buffers)
            channel = _unravel(number, grid)
            span = channel.pop(position)
            rows = Rows(channel, self.axis, self._length, self.reverse)
            return run(Lane(sweep, [*channel[::-1], *consts], arrays, rows), span, extra, outputs)

        inputs = [*self.consts, *self.arrays, *extra]
        layout = WholeArrays(is_wide=self._largest_array >= _WIDE)
        return build_on_whole_arrays(
            functools.partial(_call_pruned, run_lane),
            inputs,
            outputs,
            layout,
            math.prod(grid),
            self.platform,
        )

    @property
    def _length(self) -> int:
        return max(x.shape[self.axis] for x in self.arrays)

    @property
    def _axis_of_totals(self) -> int:
        return min(self.axis, len(self.shape))

    @property
    def _results(self) -> Types:
        return [
            _with_axis(y, self.shape, self.axis, self._length) for y in self.traced.result_types
        ]

    def _stacked(self, rows: Types, length: int) -> Types:
        return [_with_axis(y, self.shape, self._axis_of_totals, length) for y in rows]

    @functools.cached_property
    def _largest_array(self) -> int:
        """A broadcast is never stored."""
        step = self.traced.step
        eqns = [x for x in all_eqns(step) if x.primitive.name not in {"broadcast_in_dim", *CALLS}]
        made: list[Any] = [y.aval for eqn in eqns for y in eqn.outvars]
        return max(aval.size for aval in (*made, *step.out_avals, *self.traced.result_types))

    @property
    def _block(self) -> int:
        """How many rows an iteration of a lane's loop handles."""
        if self.platform == "cpu":
            return 4
        return 16 if self._largest_array <= _FEW else 4 if self._largest_array < _WIDE else 2

    @property
    def _waits_on_each_step(self) -> bool:
        """Whether a CPU's loop would be many times slower than twice the work in vectors.

        A tree has no loop's result to fall back on where it overflows.
        """
        sweep, step, _ = self.traced
        may_be_a_tree = sweep.is_associative and not sweep.guarded and self._length > _SHORT
        is_scalar = self.platform == "cpu" and self._largest_array <= _FEW
        return may_be_a_tree and is_scalar and is_transcendental(step)


def _call_pruned(fun: Callable[..., Leaves], *args: Array) -> Leaves:
    """Leaves out the parts of a state that no result depends on."""
    jaxpr, consts = without_dead_code(jax.make_jaxpr(fun)(*args))
    return jax.core.eval_jaxpr(jaxpr, [], *consts, *args)


def _with_axis(row: Any, channels: tuple[int, ...], axis: int, length: int) -> ShapedArray:
    shape = (*channels, *row.shape)
    return ShapedArray((*shape[:axis], length, *shape[axis:]), row.dtype)


def _unravel(number: Array, shape: tuple[int, ...]) -> Leaves:
    strides = [np.int32(math.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    return [lax.rem(lax.div(number, step), np.int32(size)) for step, size in zip(strides, shape)]
