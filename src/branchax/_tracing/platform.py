"""The platform to plan for, where a choice sets shapes and so cannot wait for compilation."""

import jax


def expected_platform() -> str:
    """Returns the platform of `jax.default_device`, or else JAX's default.

    Tracing does not show on which device the arguments are. A wrong guess costs only speed.
    """
    device = jax.config.jax_default_device or jax.default_backend()
    return device if isinstance(device, str) else device.platform


def lowering_platform() -> str:
    """Returns `expected_platform`, by the name that lowering rules know it by."""
    return "cuda" if (platform := expected_platform()) == "gpu" else platform
