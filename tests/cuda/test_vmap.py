"""What `bx.vmap` and `bx.nested` choose by default, compiled for an H100."""

import jax
import jax.numpy as jnp
from jax import lax

import branchax as bx
from benchmarks.gpu_compiler import compile_for_h100, count_kernels, list_control_flow
from benchmarks.vmap import newton, random_step


def kernels_and_loops(fun, *args):
    text = compile_for_h100(fun, *args).as_text()
    return count_kernels(text), len(list_control_flow(text))


def test_a_batch_of_newton_iterations_is_one_kernel():
    assert kernels_and_loops(bx.vmap(newton), jnp.zeros((64, 3))) == (1, 0)


def test_so_are_their_gradients_by_nested():
    gradient = jax.vmap(jax.grad(lambda target: bx.nested(newton)(target).sum()))
    assert kernels_and_loops(gradient, jnp.zeros((64, 3))) == (1, 0)


def test_a_step_of_a_game_is_one_kernel():
    import pgx  # It starts JAX, which must come after `gpu_compiler` has set its variable.

    env, keys = pgx.make("2048"), jnp.zeros((1024, 2), jnp.uint32)
    states = jax.eval_shape(jax.vmap(env.init), keys)
    assert kernels_and_loops(bx.vmap(random_step(env)), states, keys) == (1, 0)


def test_a_large_product_stays_with_xla_beside_a_loops_kernel():
    def lane(weights, x):
        return lax.while_loop(lambda y: y < 9, jnp.exp2, jnp.tanh(x @ weights).sum())

    args = jnp.zeros((2048, 2048)), jnp.zeros((4096, 2048))
    text = compile_for_h100(bx.vmap(lane, (None, 0)), *args).as_text()
    assert (count_kernels(text), len(list_control_flow(text))) == (1, 0)
    assert " dot(" in text or "gemm" in text
