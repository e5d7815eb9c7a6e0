"""Numbers, such as the time steps of diffusion, as vectors of sines and cosines."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.functional.arrays import floating, wide


def sinusoidal_embedding(steps: ArrayLike, features: int, *, base: float = 10_000.0) -> Array:
    """A new last axis, with `sin(step / base ** (2i / features))` at `2i` and the cosine at `2i + 1`.

    >>> F.sinusoidal_embedding(jnp.array([0]), 4).tolist()
    [[0.0, 1.0, 0.0, 1.0]]
    """
    steps = floating(steps)
    channels = np.arange(checks.integer("features", features)).reshape(*[1] * steps.ndim, -1)
    frequencies = checks.positive("base", base) ** (-(channels - channels % 2) / features)
    times = wide(steps)[..., None]
    angles = times * jnp.asarray(frequencies, times.dtype)
    return jnp.where(channels % 2 == 0, jnp.sin(angles), jnp.cos(angles)).astype(steps.dtype)
