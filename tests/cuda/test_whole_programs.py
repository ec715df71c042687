"""XLA's GPU compiler, on programs that hold kernels. There is no card, so nothing is run."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import branchax as bx
from benchmarks.gpu_compiler import compile_for_h100, count_loop_body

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


def test_counting_needs_a_loop_of_that_length():
    with pytest.raises(ValueError, match="No loop is known to run 50 times"):
        counts(lambda tables, depths: tables + 1, "never")
