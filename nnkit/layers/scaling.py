"""Layers that scale their input, and have nothing to learn."""

from collections.abc import Sequence

import numpy as np
from jax.typing import ArrayLike

from nnkit import checks
from nnkit import functional as F
from nnkit.compiler.host import as_array
from nnkit.errors import BadValueError
from nnkit.functional.arrays import wide
from nnkit.graph.context import Forward
from nnkit.graph.definitions import layer
from nnkit.graph.nodes import Layer
from nnkit.graph.traits import Declared, Traits


@layer
def l2_normalize(axis: checks.Axis = -1, *, name: str | None = None) -> Forward:
    """Give each vector along `axis` the length 1. A vector of zeros stays so."""
    checks.axis_option(axis)
    return lambda ctx, x: F.l2_normalize(x, axis)


@layer(rowwise=True)
def _standardize(mean: np.ndarray, scale: np.ndarray, *, name: str | None = None) -> Forward:
    if not (np.isfinite(mean).all() and np.isfinite(scale).all()):
        raise BadValueError("mean and scale must be finite. Does the data hold a NaN?")
    if not np.all(scale > 0):
        raise BadValueError(
            f"scale must be above 0, got {np.min(scale):g}. A constant column has a deviation of "
            "0: give it a scale of 1, as with np.where(std > 0, std, 1)."
        )
    return Declared(
        lambda ctx, x: F.standardize(wide(x), mean, scale).astype(ctx.dtype), Traits(wide=True)
    )


def standardize(
    mean: ArrayLike | Sequence[float],
    scale: ArrayLike | Sequence[float],
    *,
    name: str | None = None,
) -> Layer:
    """`(x - mean) / scale`, with fixed values that are part of the model and are saved with it.

    Each is a number, or an array for the last axes of an example, such as one value a channel.
    An input that feeds this layer reaches it in float32, whatever the precision.

    >>> _, predict = nk.build(nk.input("x") >> nk.standardize([10, 0], [2, 4]))
    >>> predict(nk.ModelState(), [[14, 2]]).tolist()
    [[2.0, 0.5]]
    """
    means = np.asarray(as_array("mean", mean), np.float64)
    scales = np.asarray(as_array("scale", scale), np.float64)
    return _standardize(means, scales, name=name)


vars(standardize)["definition"] = vars(_standardize)["definition"]  # as any maker of layers has
