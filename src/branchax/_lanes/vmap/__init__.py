"""`vmap`: JAX's, with other batching rules for `cond` and `while`."""
