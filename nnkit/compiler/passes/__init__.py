"""What `optimize=True` does to a graph. No rewrite changes a result, a name or a leaf."""

import jax


def on_cpu() -> bool:
    """Rewrites that were measured on CPU alone ask this first."""
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"
