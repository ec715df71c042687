"""Tools for tracing, reading and rewriting JAX programs."""
