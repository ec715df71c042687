"""XLA's GPU compiler, on programs that hold kernels. There is no card, so nothing is run."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import branchax as bx
from benchmarks.gpu_compiler import compile_for_h100, count_loop_body
from branchax._kernels import cuda, self_check

STEPS = 50
TABLES = jax.ShapeDtypeStruct((128, STEPS + 1, 4), jnp.float32)
DEPTHS = jax.ShapeDtypeStruct((128,), jnp.int32)


def walk(table, depth):
    return lax.fori_loop(0, depth, lambda i, table: table.at[i].add(1.0), table)


def walks(tables, depths):
    return lax.fori_loop(0, STEPS, lambda k, tables: bx.vmap(walk)(tables, depths + k), tables)


def counts(fun, mode):
    with bx.kernels(mode):
        return count_loop_body(compile_for_h100(fun, TABLES, DEPTHS).as_text(), STEPS)


def test_a_kernel_leaves_no_inner_loop_and_updates_its_table_in_place():
    body = counts(walks, "always")
    assert (body.lane_kernels, body.control_flow, body.table_copies) == (1, 0, 0)
    assert body.launches == 3  # With the two additions.


def test_the_plain_path_has_inner_loops():
    body = counts(walks, "never")
    assert body.lane_kernels == 0
    assert body.control_flow > 0


def test_a_table_that_is_still_read_is_copied():
    def products(tables, depths):
        return lax.fori_loop(0, STEPS, lambda k, old: old * bx.vmap(walk)(old, depths), tables)

    assert counts(products, "always").table_copies > 0


def test_one_buffer_that_is_updated_and_read_is_passed_as_two():
    def twice(tables):
        return bx.vmap(lambda a, b: (a.at[0].set(1.0), b[::-1]))(tables, tables)

    with bx.kernels("always"):
        text = compile_for_h100(lambda x: twice(x + 1), TABLES).as_text()
    operands = re.search(r"custom-call\((.*?)\), .*output_to_operand_aliasing", text)[1].split(", ")
    assert len(set(operands)) == len(operands) == 3


@pytest.mark.parametrize(("width", "blocks", "threads"), [(4, 2, 64), (40, 70, 32)])
def test_a_launch_covers_every_lane_and_puts_the_results_last(width, blocks, threads):
    with bx.kernels("always"):
        text = compile_for_h100(bx.vmap(jnp.sort), jnp.zeros((70, width))).as_text()
    settings = dict(re.findall(r"(grid_x|block_x|output_indices) = (\d+|\[.*?\])", text))
    assert settings == {"grid_x": f"{blocks}", "block_x": f"{threads}", "output_indices": "[2, 3]"}


def test_gradients_compile():
    def loss(weights, x):
        lane = lambda x: lax.cond(x[0] > 0, lambda: jnp.tanh(x @ weights), lambda: x)  # noqa: E731
        return jnp.sum(bx.vmap(lane)(x) ** 2)

    with bx.kernels("always"):
        text = compile_for_h100(jax.grad(loss), jnp.eye(40), jnp.zeros((9, 40))).as_text()
    assert text.count('custom_call_target="__gpu$xla.gpu.ptx"') == 2


def test_the_trial_that_a_card_must_pass_compiles():
    compiled = []

    def compile_only(kernel, grid, args, types):
        launch = lambda *args: cuda.launch(kernel, grid, args, types)  # noqa: E731
        compiled.append(compile_for_h100(launch, *args))
        return [jnp.zeros(x.shape, x.dtype) for x in types]

    assert self_check.find_problem(compile_only, jax.devices("cpu")[0]).endswith(
        "differ from JAX's"
    )
    assert len(compiled) == 2


def test_counting_needs_a_loop_of_that_length():
    with pytest.raises(ValueError, match="No loop is known to run 50 times"):
        counts(lambda tables, depths: tables + 1, "never")
