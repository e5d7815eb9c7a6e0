"""The geometry of a sliding window, shared by convolution and pooling."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from nnkit import checks
from nnkit.checks import Ints
from nnkit.errors import BadValueError

Padding = str | int | Sequence[int | Sequence[int]]
Pairs = tuple[tuple[int, int], ...]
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


def explicit_padding(padding: Padding, rank: int) -> Pairs:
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


def spans_of(sizes: Sequence[int], gaps: Sequence[int]) -> tuple[int, ...]:
    """For each axis, the length that `size` places cover when they lie `gap` apart."""
    return tuple((size - 1) * gap + 1 for size, gap in zip(sizes, gaps, strict=True))


@dataclass(frozen=True)
class Window:
    """A window's options, with one entry for each spatial axis."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: Pairs

    @property
    def spans(self) -> tuple[int, ...]:
        return spans_of(self.size, self.dilation)

    def output(self, lengths: Sequence[int]) -> tuple[int, ...]:
        axes = zip(lengths, self.padding, self.spans, self.strides, strict=True)
        return tuple((length + sum(pad) - span) // stride + 1 for length, pad, span, stride in axes)

    def along(self, axis: int) -> "Window":
        """This window on one spatial axis, leaving the others as they are."""

        def only(values: tuple[T, ...], neutral: T) -> tuple[T, ...]:
            return tuple(value if i == axis else neutral for i, value in enumerate(values))

        return Window(
            only(self.size, 1),
            only(self.strides, 1),
            only(self.dilation, 1),
            only(self.padding, (0, 0)),
        )

    def pad(self, x: Array, value: float = 0) -> Array:
        widths = [(0, 0, 0), *((*pair, 0) for pair in self.padding), (0, 0, 0)]
        return jax.lax.pad(x, jnp.asarray(value, x.dtype), widths)

    def taps(self, x: Array, fill: float = 0) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Each place in the window, with the values of `x` that fall on it as the window slides."""
        padded = self.pad(x, fill)
        reaches = spans_of(self.output(x.shape[1:-1]), self.strides)
        for place in itertools.product(*map(range, self.size)):
            starts = [offset * gap for offset, gap in zip(place, self.dilation, strict=True)]
            ends = [start + reach for start, reach in zip(starts, reaches, strict=True)]
            limits = (x.shape[0], *ends, x.shape[-1])
            yield place, jax.lax.slice(padded, (0, *starts, 0), limits, (1, *self.strides, 1))


def _same_padding(length: int, span: int, stride: int) -> tuple[int, int]:
    """Written so that JAX can simplify the output's length, where `length` is symbolic."""
    if span == 1:
        return 0, 0
    outputs = length // stride if length % stride == 0 else (length - 1) // stride + 1
    total = (outputs - 1) * stride + span - length
    if span < stride:
        total = jax.core.max_dim(total, 0)
    return total // 2, total - total // 2


def window_over(
    lengths: Sequence[int], size: Ints, strides: Ints, padding: Padding, dilation: Ints
) -> Window:
    """Resolve window options for an input with these spatial lengths."""
    rank = len(lengths)
    check_options(padding)
    bare = Window(
        per_axis("window", size, rank),
        per_axis("strides", strides, rank),
        per_axis("dilation", dilation, rank),
        (),
    )
    if padding == "causal":
        pairs = tuple((span - 1, 0) for span in bare.spans)
    elif padding == "same":
        pairs = tuple(map(_same_padding, lengths, bare.spans, bare.strides))
    else:
        pairs = explicit_padding(0 if padding == "valid" else padding, rank)
    return Window(bare.size, bare.strides, bare.dilation, pairs)


def fitted_window(x: Array, size: Ints, strides: Ints, padding: Padding, dilation: Ints) -> Window:
    """The window over `x`, which must fit at least once."""
    spatial_rank(x, size)
    window = window_over(x.shape[1:-1], size, strides, padding, dilation)
    if any(length < 1 for length in window.output(x.shape[1:-1])):
        raise BadValueError(
            f"A window that spans {window.spans} does not fit the spatial shape {x.shape[1:-1]} "
            f'with padding {padding!r}. Use a smaller window or padding="same"; channels come last.'
        )
    return window
