"""Layers that move values about."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from nnkit import checks
from nnkit import functional as F
from nnkit.checks import Ints
from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.shapes import PAD_MODES, check_resizing
from nnkit.functional.windows import Padding, explicit_padding
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.graph.nodes import Fragment
from nnkit.graph.traits import Declared, Traits, Values
from nnkit.layers.activations import squash_of


def _moving(forward: Forward) -> Forward:
    return Declared(forward, Traits(values=Values.MOVED))


@layer
def fn(function: Callable[..., object], *, name: str | None = None) -> Forward:
    """A layer from any JAX function without parameters. A model that holds one cannot be saved whole.

    >>> _, predict = nk.build(nk.input("x") >> nk.fn(lambda x: x / 255))
    >>> predict(nk.ModelState(), [0, 255]).tolist()
    [0.0, 1.0]
    """
    if not callable(function) or isinstance(function, Fragment):
        raise BadTypeError(f"Expected a function of arrays, got {function!r}.")
    traits = Traits(squash=squash_of(function))
    return Declared(lambda ctx, /, *args, **named: function(*args, **named), traits)


@layer(rowwise=True)
def identity(*, name: str | None = None) -> Forward:
    """Pass the input on: a place to give a value a name."""
    return Declared(lambda ctx, x: x, Traits(values=Values.UNTOUCHED))


@layer(rowwise=True)
def stop_gradient(*, name: str | None = None) -> Forward:
    """Pass the input on, and no gradient back."""
    return _moving(lambda ctx, x: jax.lax.stop_gradient(x))


@layer(rowwise=True)
def flatten(*, name: str | None = None) -> Forward:
    """Make each example a vector."""
    return _moving(lambda ctx, x: F.flatten(x))


@layer(rowwise=True)
def reshape(shape: Ints, *, name: str | None = None) -> Forward:
    """Give each example a new shape. It leaves out the batch axis, and one size may be -1."""
    if isinstance(shape, tuple | list) and None in shape:
        raise BadValueError(
            f"shape leaves out the batch axis, and writes a free size as -1; got {shape}."
        )
    if checks.integers("shape", shape, minimum=-1).count(-1) > 1:
        raise BadValueError(f"Only one size may be -1, got {shape}.")
    return _moving(lambda ctx, x: F.reshape(x, shape))


@layer(rowwise=True)
def transpose(axes: Sequence[int] | None = None, *, name: str | None = None) -> Forward:
    """Put all axes, the batch's too, in the order `axes`. By default, swap the last two."""
    if axes is not None:
        checks.axes(axes, len(checks.integers("axes", axes, minimum=None)))
    return _moving(
        lambda ctx, x: jnp.matrix_transpose(x) if axes is None else jnp.transpose(x, axes)
    )


@layer(rowwise=True)
def tile(repeats: Ints, *, name: str | None = None) -> Forward:
    """Repeat the input along its last axes, as `numpy.tile` does."""
    counts = checks.integers("repeats", repeats)
    return _moving(lambda ctx, x: jnp.tile(x, counts))


@layer(rowwise=True)
def broadcast_to(shape: Sequence[int | None], *, name: str | None = None) -> Forward:
    """Broadcast to a full `shape`, in which None keeps the input's size."""
    checks.integers("shape", [size for size in shape if size is not None])

    def forward(ctx: Context, x: Array) -> Array:
        sizes = (1,) * (len(shape) - x.ndim) + x.shape
        return jnp.broadcast_to(x, [size or old for size, old in zip(shape, sizes, strict=False)])

    return _moving(forward)


@layer(rowwise=True)
def pad(
    padding: Padding, *, mode: str = "constant", value: float = 0, name: str | None = None
) -> Forward:
    """Pad the spatial axes, as `functional.pad` does."""
    explicit_padding(padding, len(padding) if isinstance(padding, tuple | list) else 1)
    checks.choice("mode", mode, PAD_MODES)
    checks.number("value", value, ends="[]")
    return _moving(lambda ctx, x: F.pad(x, padding, mode=mode, value=value))


@layer(rowwise=True)
def resize(
    size: Ints,
    *,
    method: str = "linear",
    antialias: bool = False,
    align_corners: bool = False,
    name: str | None = None,
) -> Forward:
    """Resample the spatial axes to `size`, as `functional.resize` does."""
    checks.integers("size", size)
    checks.flags(antialias=antialias, align_corners=align_corners)
    check_resizing(method, antialias, align_corners)
    resized = partial(F.resize, method=method, antialias=antialias, align_corners=align_corners)
    return Declared(lambda ctx, x: resized(x, size), Traits(values=Values.BLENDED))


@layer(rowwise=True)
def pixel_shuffle(factor: Ints, *, name: str | None = None) -> Forward:
    """Move channels into space: each spatial axis grows by `factor`. The order is PyTorch's."""
    checks.integers("factor", factor)
    return _moving(lambda ctx, x: F.pixel_shuffle(x, factor))
