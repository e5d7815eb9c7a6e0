"""Dropout layers. Each checks that its rate lies in [0, 1), and is the identity in inference."""

from collections.abc import Callable

from jax import Array

from nnkit import checks
from nnkit import functional as F
from nnkit.graph.context import Forward
from nnkit.graph.definitions import layer
from nnkit.graph.traits import Declared, Traits, Values


def _in_training(
    drop: Callable[[Array, Array, float], Array], rate: float, values: Values = Values.BLENDED
) -> Forward:
    rate = checks.rate(rate)
    traits = Traits(values=values, draws_by_row=True)
    return Declared(lambda ctx, x: drop(ctx.key(), x, rate) if ctx.training and rate else x, traits)


@layer(rowwise=True)
def dropout(rate: float = 0.5, *, name: str | None = None) -> Forward:
    """Zero each element with probability `rate`, and divide the rest by `1 - rate`."""
    return _in_training(F.dropout, rate)


@layer(rowwise=True)
def spatial_dropout(rate: float = 0.5, *, name: str | None = None) -> Forward:
    """`dropout` of whole channels."""
    return _in_training(F.spatial_dropout, rate)


@layer(rowwise=True)
def alpha_dropout(rate: float = 0.5, *, name: str | None = None) -> Forward:
    """Dropout for `selu` networks, which keeps zero mean and unit variance."""
    return _in_training(F.alpha_dropout, rate, Values.CHANGED)


@layer(rowwise=True)
def feature_alpha_dropout(rate: float = 0.5, *, name: str | None = None) -> Forward:
    """`alpha_dropout` of whole channels."""
    return _in_training(F.feature_alpha_dropout, rate, Values.CHANGED)


@layer(rowwise=True)
def drop_path(rate: float = 0.1, *, name: str | None = None) -> Forward:
    """`dropout` of whole examples: stochastic depth, when it ends a residual branch."""
    return _in_training(F.drop_path, rate)
