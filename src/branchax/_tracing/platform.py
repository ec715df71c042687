"""The platform to plan for, where a choice sets shapes and so cannot wait for compilation."""

import jax


def expected_platform() -> str:
    """That of `jax.default_device`, which is part of the key of JAX's caches, or else JAX's own.

    Tracing does not show on which device the arguments are. A wrong guess costs only speed.
    """
    device = jax.config.jax_default_device or jax.default_backend()
    return device if isinstance(device, str) else device.platform


def lowering_platform() -> str:
    """The same, by the name that lowering rules know it by."""
    return "cuda" if (platform := expected_platform()) == "gpu" else platform
