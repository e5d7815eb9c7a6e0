"""Functions for `fit`'s `transform=`, which change a training batch's inputs and targets together.

Each takes a batch `(x, y)` or `(x, y, weights)`, and a key. Every example is mixed with another of
its batch, by a share of its own that is drawn from a Beta(`alpha`, `alpha`) distribution.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import append_axes, describe, floating, is_floating, safe_divide, wide
from nnkit.functional.augmentation import random_boxes
from nnkit.functional.random import uniform, uniform_to_index
from nnkit.functional.windows import spatial_rank
from nnkit.losses.reduction import element_weights
from nnkit.losses.targets import numeric

__all__ = ["cutmix", "mixup"]

Batch = tuple[Any, ...]
Transform = Callable[[Batch, Array], Batch]


def _distributions(y: ArrayLike, classes: int | None) -> Array:
    """The targets as floats that can be mixed. An id out of range gives NaN."""
    targets = numeric(y)
    if classes is None:
        return wide(targets)
    if is_floating(targets.dtype) or (targets.dtype == bool and targets.ndim > 1):
        if targets.ndim < 2 or targets.shape[-1] != classes:
            raise BadValueError(
                f"Expected integer class ids, or distributions over {classes} classes; got "
                f"{describe(targets)}. To mix numbers or yes-or-no labels, pass classes=None."
            )
        return wide(targets)
    if checks.on_host(y):
        checks.ids_in_range("Label", y, classes)
    ids = targets.astype(jnp.int32)
    ids = ids[..., 0] if ids.ndim > 1 and ids.shape[-1] == 1 else ids
    valid = (ids >= 0) & (ids < classes)
    return jnp.where(valid[..., None], jax.nn.one_hot(ids, classes, dtype=jnp.float32), jnp.nan)


class _Pairing:
    """A batch in which each row has a partner, and would keep a share of itself."""

    def __init__(self, batch: Batch, key: Array, classes: int | None, alpha: float) -> None:
        is_batch = isinstance(batch, tuple | list) and len(batch) in (2, 3)
        if not is_batch or isinstance(batch[1], tuple | dict | None):
            raise BadTypeError(
                "Mixing takes a batch (x, y) or (x, y, weights) with one array of targets, got "
                f"{describe(batch)}."
            )
        self.x, y, *self._weights = batch
        self.targets = _distributions(y, classes)
        rows = len(self.targets)
        share_key, partner_key, self.key = jax.random.split(key, 3)
        self.shares = jax.random.beta(share_key, alpha, alpha, (rows,), jnp.float32)
        self._distance = 1 + uniform_to_index(uniform(partner_key, (1,))[0], max(rows - 1, 1))

    def partners(self, array: Array) -> Array:
        if array.shape[:1] != self.shares.shape:
            raise BadValueError(f"y has {len(self.shares)} rows, beside {describe(array)}.")
        return jnp.roll(array, self._distance, axis=0)

    def blended(self, array: Array, shares: Array) -> Array:
        values = wide(array)
        kept = append_axes(shares, values.ndim).astype(values.dtype)
        partners = self.partners(values)
        return (kept * values + (1 - kept) * partners).astype(floating(array).dtype)

    def batch(self, x: object, shares: Array) -> Batch:
        """These inputs, with targets and weights that keep these `shares`."""
        if not self._weights or self._weights[0] is None:
            return x, self.blended(self.targets, shares), *self._weights
        given = wide(self._weights[0])
        layout = self.targets.shape[: max(given.ndim, shares.ndim)]
        weights = element_weights(jnp.ones(layout, given.dtype), None, given)
        total = self.blended(weights, shares)
        # A target counts by its weight, as its loss would have.
        kept = safe_divide(append_axes(shares, total.ndim).astype(total.dtype) * weights, total)
        return x, self.blended(self.targets, kept), total


def _mixup(classes: int | None, alpha: float, batch: Batch, key: Array) -> Batch:
    pairing = _Pairing(batch, key, classes, alpha)
    x = jax.tree.map(lambda array: pairing.blended(array, pairing.shares), pairing.x)
    return pairing.batch(x, pairing.shares)


def _cutmix(classes: int | None, alpha: float, batch: Batch, key: Array) -> Batch:
    pairing = _Pairing(batch, key, classes, alpha)
    arrays = jax.tree.leaves(pairing.x)
    if len({array.shape[:-1] for array in arrays}) != 1:
        raise BadValueError(f"cutmix needs inputs of one spatial shape, got {describe(pairing.x)}.")
    rank = spatial_rank(arrays[0])
    lengths = arrays[0].shape[1:-1]
    places = uniform(pairing.key, (len(pairing.shares), rank))
    sides = jnp.broadcast_to((1 - pairing.shares[:, None]) ** (1 / rank), places.shape)
    boxes = random_boxes(lengths, sides, places, least=0)
    x = jax.tree.map(lambda a: jnp.where(boxes[..., None], pairing.partners(a), a), pairing.x)
    kept = (~boxes).astype(jnp.float32)
    place_shape = pairing.targets.shape[1 : None if classes is None else -1]
    is_segmented = place_shape[:rank] == lengths
    return pairing.batch(x, kept if is_segmented else kept.mean(range(1, rank + 1)))


def _checked(classes: int | None, alpha: float) -> tuple[int | None, float]:
    count = None if classes is None else checks.integer("classes", classes, minimum=2)
    return count, checks.positive("alpha", alpha)


def mixup(classes: int | None, alpha: float = 0.2) -> Transform:
    """Blend each example with another, and their targets alike.

    Targets are ids of so many `classes`, or distributions, and come out as distributions. With
    `classes=None` they are blended as they are, which suits regression and yes-or-no labels.

    >>> x, y = nk.transforms.mixup(3)((jnp.ones((4, 2)), jnp.array([0, 1, 2, 2])), jax.random.key(0))
    >>> y.shape
    (4, 3)
    """
    return partial(_mixup, *_checked(classes, alpha))


def cutmix(classes: int | None, alpha: float = 1.0) -> Transform:
    """Paste into each example of `(batch, *spatial, channels)` a box from another.

    Targets are as for `mixup`, and are blended by the box's exact share of the example. Targets
    for each place, as in segmentation, get the same box pasted in.
    """
    return partial(_cutmix, *_checked(classes, alpha))
