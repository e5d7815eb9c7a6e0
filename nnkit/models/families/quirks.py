"""Layers that only a few families need. Files name them, but they are not exported."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit import checks
from nnkit import functional as F
from nnkit.errors import BadValueError
from nnkit.functional.arrays import wide
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.graph.nodes import Fragment, Layer
from nnkit.graph.traits import Declared, Traits
from nnkit.layers.common import channels, param
from nnkit.models.families.parts import SMALL_NORMAL

_TABLE = param("table", SMALL_NORMAL)


@layer(rowwise=True, positionwise=True)
def quick_gelu(*, name: str | None = None) -> Forward:
    """`x * sigmoid(1.702 x)`."""
    return lambda ctx, x: x * F.sigmoid(1.702 * x)


@layer(rowwise=True)
def counted_positions(max_length: int, padding_id: int, *, name: str | None = None) -> Forward:
    """RoBERTa's positions, called as `layer(x, ids)`: real tokens count from `padding_id + 1`."""
    checks.integer("max_length", max_length)
    checks.integer("padding_id", padding_id, minimum=0)

    def forward(ctx: Context, x: Array, ids: Array) -> Array:
        if x.shape[1] > max_length:
            raise BadValueError(
                f"The input has {x.shape[1]} steps, but only {max_length} positions exist."
            )
        real = (ids != padding_id).astype(jnp.int32)
        places = real.cumsum(axis=1) * real + padding_id
        table = _TABLE(ctx, (max_length + padding_id + 1, channels(x)))
        return x + table.at[places].get(mode="promise_in_bounds")

    return Declared(forward, Traits(positionwise=False, max_length=max_length))


def _cubic_weights(old: int, new: int) -> Array:
    """The `(new, old)` matrix of PyTorch's bicubic interpolation, in which borders repeat."""
    centers = (jnp.arange(new, dtype=np.float32) + 0.5) * old / jnp.asarray(new, np.float32) - 0.5
    sources = jnp.floor(centers)[:, None] + np.arange(-1, 3, dtype=np.float32)[None]
    distance = jnp.abs(sources - centers[:, None])
    near = (1.25 * distance - 2.25) * distance**2 + 1
    far = -0.75 * (((distance - 5) * distance + 8) * distance - 4)
    weights = jnp.where(distance < 1, near, far)
    return (
        jax.nn.one_hot(sources.clip(0, old - 1).astype(np.int32), old) * weights[..., None]
    ).sum(1)


@layer(rowwise=True)
def grid_positions(side: int, *, name: str | None = None) -> Forward:
    """Patches `(batch, height, width, features)` as a sequence that starts with a class token.

    The table's first row is that token. The rest, a square of positions, is resized to the patches.
    """
    checks.integer("side", side)

    def forward(ctx: Context, x: Array) -> Array:
        batch, height, width, features = x.shape
        table = _TABLE(ctx, (1 + side * side, features))
        grid = wide(table[1:]).reshape(side, side, features)
        if (height, width) != (side, side):
            grid = jnp.einsum(
                "hi,ijf->hjf", _cubic_weights(side, height), grid, precision="highest"
            )
            grid = jnp.einsum("wj,hjf->hwf", _cubic_weights(side, width), grid, precision="highest")
        patches = (x + grid[None].astype(x.dtype)).reshape(batch, height * width, features)
        token = jnp.broadcast_to(table[None, :1], (batch, 1, features))
        return jnp.concatenate([token, patches], axis=1)

    return forward


def _best_step(x: Array, scores: Array) -> Array:
    return jnp.take_along_axis(x, scores.argmax(axis=1)[:, None, None], axis=1)[:, 0]


@layer(rowwise=True)
def last_token(
    *, padding_id: int | None = None, end_id: int | None = None, name: str | None = None
) -> Forward:
    """Called as `layer(x, ids, mask=m)`: each row at its last `end_id`, or else last real token."""
    for option, token in {"padding_id": padding_id, "end_id": end_id}.items():
        if token is not None:
            checks.integer(option, token, minimum=None)

    def forward(ctx: Context, x: Array, ids: Array, mask: Array | None = None) -> Array:
        length = ids.shape[1]
        scores = jax.lax.broadcasted_iota(jnp.int32, ids.shape, 1)
        if end_id is not None:
            scores += (ids == end_id).astype(jnp.int32) * length
        if padding_id is not None:
            scores = jnp.where(ids == padding_id, 0, scores)
        return _best_step(x, scores if mask is None else jnp.where(mask, scores, 0))

    return Declared(forward, Traits(masks=("mask",), positionwise=False))


@layer(rowwise=True)
def first_token(token_id: int | None, *, name: str | None = None) -> Forward:
    """Called as `layer(x, ids)`: each row at its first `token_id` or, for None, its largest id."""
    return lambda ctx, x, ids: _best_step(x, ids if token_id is None else ids == token_id)


_CASTING = Traits(only_casts=True)


@layer(rowwise=True, positionwise=True)
def widen_float16(*, name: str | None = None) -> Forward:
    """float16 as float32, for values beyond its range. Other dtypes stay."""
    return Declared(lambda ctx, x: wide(x) if x.dtype == np.float16 else x, _CASTING)


@layer(rowwise=True, positionwise=True)
def to_compute_dtype(*, name: str | None = None) -> Forward:
    """Undo `widen_float16`."""
    return Declared(lambda ctx, x: x.astype(ctx.dtype), _CASTING)


def widened(fragment: Fragment, active: bool, name: str = "wide") -> Fragment:
    """If `active`, the fragment takes and computes float32 in place of float16."""
    return widen_float16(name=name) >> fragment if active else fragment


def narrowed(norm: Layer, active: bool) -> Fragment:
    """If `active`, a norm of what was `widened` gives the model's dtype again."""
    return norm >> to_compute_dtype(name=f"{norm.name}_cast") if active else norm


@layer(rowwise=True, positionwise=True)
def layer_drop(rate: float, *, name: str | None = None) -> Forward:
    """Called as `layer(x, block(x))`. In training it gives `x` with probability `rate`."""
    checks.rate(rate)

    def forward(ctx: Context, x: Array, y: Array) -> Array:
        return jnp.where(jax.random.bernoulli(ctx.key(), rate), x, y) if ctx.training else y

    return forward


@layer(rowwise=True, positionwise=True)
def jitter(spread: float, *, name: str | None = None) -> Forward:
    """In training, multiply each value by a factor that is uniform within `spread` of 1."""
    checks.positive("spread", spread)

    def forward(ctx: Context, x: Array) -> Array:
        if not ctx.training:
            return x
        factors = jax.random.uniform(ctx.key(), x.shape, wide(x).dtype, 1 - spread, 1 + spread)
        return (wide(x) * factors).astype(x.dtype)

    return forward


@layer(rowwise=True)
def span_masks(
    axis: int, share: float, length: int, fewest: int, *, name: str | None = None
) -> Forward:
    """SpecAugment. In training, zero `share * size / length` spans of `axis`, but `fewest` at least.

    That count is rounded at random. Each row has its own spans, which start apart and may overlap.
    """
    checks.positive("share", share)
    checks.integer("length", length)
    checks.integer("fewest", fewest, minimum=0)

    def forward(ctx: Context, x: Array) -> Array:
        if not ctx.training:
            return x
        size = x.shape[axis]
        if length > size:
            raise BadValueError(f"A mask of length {length} does not fit an axis of size {size}.")
        rounded = jnp.floor(share * size / length + jax.random.uniform(ctx.key()))
        count = rounded.astype(np.int32).clip(min=fewest).clip(max=size // length)
        places = jax.lax.broadcasted_iota(np.int32, (x.shape[0], size - length + 1), 1)
        starts = jax.random.permutation(ctx.key(), places, axis=1, independent=True) < count
        padding = ((0, 0), (length - 1, length - 1))
        masked = jax.lax.reduce_window(
            starts, False, jax.lax.bitwise_or, (1, length), (1, 1), padding
        )
        others = [other for other in range(1, x.ndim) if other != axis]
        return jnp.where(jnp.expand_dims(masked, others), 0, x)

    return forward
