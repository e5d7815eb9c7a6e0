"""The sliding window of convolution and pooling: its options, their checks, and its geometry."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from nnkit import checks
from nnkit.checks import Ints
from nnkit.errors import BadValueError

Padding = str | int | Sequence[int | Sequence[int]]
PaddingPairs = tuple[tuple[int, int], ...]
T = TypeVar("T")


def spatial_rank(x: Array, size: Ints = 1) -> int:
    """The number of spatial axes of `x`, which a tuple `size` fixes."""
    rank = len(size) if isinstance(size, tuple | list) else max(x.ndim - 2, 1)
    if x.ndim != rank + 2:
        axes = {1: "length", 2: "height, width", 3: "depth, height, width"}.get(rank, "...")
        hint = " The channel axis may be missing: add it with x[..., None]."
        raise BadValueError(
            f"Expected an input of rank {rank + 2}, (batch, {axes}, channels), got shape {x.shape}."
            + (hint if x.ndim == rank + 1 else "")
        )
    return rank


def per_axis(name: str, value: Ints, rank: int, minimum: int = 1) -> tuple[int, ...]:
    sizes = checks.integers(name, value, minimum)
    if not isinstance(value, tuple | list):
        return sizes * rank
    if len(sizes) != rank:
        raise BadValueError(
            f"{name} {value!r} must have one entry for each of {rank} spatial axes."
        )
    return sizes


def explicit_padding(padding: Padding, rank: int) -> PaddingPairs:
    """`(before, after)` for each axis, from one int, or an int or a pair for each axis."""
    entries = padding if isinstance(padding, tuple | list) else [padding] * rank
    pairs = [checks.integers("padding", entry, minimum=0) for entry in entries]
    if len(pairs) != rank or any(len(pair) not in (1, 2) for pair in pairs):
        raise BadValueError(
            f"padding {padding!r} must have an int or a (before, after) pair "
            f"for each of {rank} spatial axes."
        )
    return tuple((pair[0], pair[-1]) for pair in pairs)


def check_options(padding: Padding, size: Ints = 1, **steps: Ints | None) -> dict[str, Any]:
    """Check all that can be known of a window before there is an input, and return its options."""
    given = [value for value in (size, *steps.values(), padding) if isinstance(value, tuple | list)]
    rank = checks.integer("The number of spatial axes", len(given[0])) if given else 1
    for name, value in {"The window's size": size, **steps}.items():
        if value is not None:
            per_axis(name, value, rank)
    if isinstance(padding, str):
        checks.choice("padding", padding, ("valid", "same", "causal"))
    else:
        explicit_padding(padding, rank)
    return {"padding": padding, **steps}


def dilated_sizes(sizes: Sequence[int], dilation: Sequence[int]) -> tuple[int, ...]:
    """For each axis, the length that `size` elements cover when they lie `dilation` apart."""
    return tuple((size - 1) * step + 1 for size, step in zip(sizes, dilation, strict=True))


@dataclass(frozen=True)
class Window:
    """A sliding window's options, with one entry for each spatial axis."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: PaddingPairs

    @property
    def spans(self) -> tuple[int, ...]:
        """The lengths that the dilated window covers."""
        return dilated_sizes(self.size, self.dilation)

    def output(self, lengths: Sequence[int]) -> tuple[int, ...]:
        """The output's spatial shape, for an input with these `lengths`."""
        axes = zip(lengths, self.padding, self.spans, self.strides, strict=True)
        return tuple((length + sum(pad) - span) // stride + 1 for length, pad, span, stride in axes)

    def along(self, axis: int) -> "Window":
        """This window on one spatial axis, leaving the others as they are."""

        def only(values: tuple[T, ...], neutral: T) -> tuple[T, ...]:
            return tuple(value if i == axis else neutral for i, value in enumerate(values))

        steps = only(self.strides, 1), only(self.dilation, 1)
        return Window(only(self.size, 1), *steps, only(self.padding, (0, 0)))

    def pad(self, x: Array, value: float = 0) -> Array:
        widths = [(0, 0, 0), *((*pair, 0) for pair in self.padding), (0, 0, 0)]
        return jax.lax.pad(x, jnp.asarray(value, x.dtype), widths)

    def slices(self, x: Array, fill: float = 0) -> Iterator[Array]:
        """For each element of the window, in row-major order, the pixels that it slides over."""
        padded = self.pad(x, fill)
        reaches = dilated_sizes(self.output(x.shape[1:-1]), self.strides)
        for offsets in itertools.product(*map(range, self.size)):
            starts = [offset * step for offset, step in zip(offsets, self.dilation, strict=True)]
            ends = [start + reach for start, reach in zip(starts, reaches, strict=True)]
            limits = (x.shape[0], *ends, x.shape[-1])
            yield jax.lax.slice(padded, (0, *starts, 0), limits, (1, *self.strides, 1))


def _same_padding(length: int, span: int, stride: int) -> tuple[int, int]:
    """The padding of "same", written so that JAX can simplify a symbolic output length."""
    if span == 1:
        return 0, 0
    outputs = length // stride if length % stride == 0 else (length - 1) // stride + 1
    total = (outputs - 1) * stride + span - length
    if span < stride:
        total = jax.core.max_dim(total, 0)
    return total // 2, total - total // 2


def resolve_window(
    lengths: Sequence[int], size: Ints, strides: Ints, padding: Padding, dilation: Ints
) -> Window:
    """The window that a user's options describe, for an input with these spatial lengths."""
    rank = len(lengths)
    check_options(padding)
    size = per_axis("window", size, rank)
    strides = per_axis("strides", strides, rank)
    dilation = per_axis("dilation", dilation, rank)
    spans = dilated_sizes(size, dilation)
    if padding == "causal":
        pairs = tuple((span - 1, 0) for span in spans)
    elif padding == "same":
        pairs = tuple(map(_same_padding, lengths, spans, strides))
    else:
        pairs = explicit_padding(0 if padding == "valid" else padding, rank)
    return Window(size, strides, dilation, pairs)


def checked_window(x: Array, size: Ints, strides: Ints, padding: Padding, dilation: Ints) -> Window:
    """The window over `x`, which must fit at least once."""
    spatial_rank(x, size)
    window = resolve_window(x.shape[1:-1], size, strides, padding, dilation)
    if any(length < 1 for length in window.output(x.shape[1:-1])):
        raise BadValueError(
            f"A window that spans {window.spans} does not fit the spatial shape {x.shape[1:-1]} "
            f'with padding {padding!r}. Use a smaller window or padding="same"; channels come last.'
        )
    return window


class ConvOptions(NamedTuple):
    """The options of a convolution. A transposed one dilates its input."""

    strides: tuple[int, ...]
    padding: PaddingPairs
    input_dilation: tuple[int, ...]
    kernel_dilation: tuple[int, ...]
    groups: int

    @property
    def dilates_input(self) -> bool:
        return max(self.input_dilation) > 1

    def window(self, kernel: Array) -> Window:
        return Window(kernel.shape[:-2], self.strides, self.kernel_dilation, self.padding)


def correlate(options: ConvOptions, x: Array, kernel: Array) -> Array:
    """Slide `kernel`, `(*spatial, in/groups, out)`, over `x`, `(batch, *spatial, in)`."""
    rank = x.ndim - 2
    data_axes = (0, rank + 1, *range(1, rank + 1))
    kernel_axes = (rank + 1, rank, *range(rank))
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        options.strides,
        options.padding,
        options.input_dilation,
        options.kernel_dilation,
        jax.lax.ConvDimensionNumbers(data_axes, kernel_axes, data_axes),
        options.groups,
    )
