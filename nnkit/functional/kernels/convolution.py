"""Convolutions that XLA's CPU backend runs slowly, rewritten as operations that it runs fast.

First come the gradients of an ordinary convolution, then the depthwise convolution, then those
that are matrix products or split into simpler convolutions.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit.functional.arrays import Arrays, is_static, wide
from nnkit.functional.derivatives import saving_inputs, with_reverse_rule
from nnkit.functional.kernels.elementwise import materialized
from nnkit.functional.kernels.matmul import flat_matmul
from nnkit.functional.kernels.variants import Kernel, KernelVariant, is_explicitly_sharded
from nnkit.functional.kernels.winograd import WINOGRAD
from nnkit.functional.resampling import gather
from nnkit.functional.windows import ConvOptions, Window, correlate, dilated_sizes

Gradients = tuple[Array, Array]  # of the input and of the kernel

CHUNK_VALUES = 1 << 18  # in a chunk of the batch, of the input and the cotangent together
_MAX_UNROLLED_GROUPS = 8
MAX_RUN = 32  # of the pixels in a row whose products are written out as one sum
_MAX_DEPTHWISE_TERMS = 49  # each element of the window is a term of the compiled program


def _adjoint_kernel(kernel: Array, groups: int) -> Array:
    """The kernel flipped in space, with each group's inputs and outputs exchanged."""
    *size, group_in, out = kernel.shape
    grouped = jnp.flip(kernel, range(len(size))).reshape(*size, group_in, groups, out // groups)
    return grouped.swapaxes(-1, -3).reshape(*size, out // groups, groups * group_in)


def _adjoint_options(options: ConvOptions, x: Array, kernel: Array, y: Array) -> ConvOptions:
    """The convolution that leads from the output `y` back to the shape of `x`."""
    axes = zip(
        dilated_sizes(x.shape[1:-1], options.input_dilation),
        dilated_sizes(kernel.shape[:-2], options.kernel_dilation),
        dilated_sizes(y.shape[1:-1], options.strides),
        options.padding,
        strict=True,
    )
    padding = tuple(
        (span - 1 - before, x_span - y_span + before) for x_span, span, y_span, (before, _) in axes
    )
    return options._replace(
        strides=options.input_dilation, padding=padding, input_dilation=options.strides
    )


def _kernel_gradient(options: ConvOptions, x: Array, kernel: Array, cotangent: Array) -> Array:
    """The kernel's gradient, as a convolution of `x` with the cotangent that sums over the batch."""
    group_in = kernel.shape[-2]
    swapped = x.reshape(*x.shape[:-1], options.groups, group_in).swapaxes(0, -1)
    swapped = swapped.reshape(group_in, *x.shape[1:-1], options.groups * x.shape[0])
    adjoint = _adjoint_options(options, x, kernel, cotangent)
    axes = zip(options.padding, options.window(kernel).spans, adjoint.padding, strict=True)
    padding = tuple((before, span - 1 - after) for (before, _), span, (_, after) in axes)
    across = options._replace(
        strides=options.kernel_dilation, padding=padding, kernel_dilation=options.strides
    )
    return jnp.moveaxis(correlate(across, swapped, jnp.moveaxis(cotangent, 0, -2)), 0, -2)


def _chunked_kernel_gradient(
    options: ConvOptions, x: Array, kernel: Array, cotangent: Array
) -> Array:
    """`_kernel_gradient`, summed over chunks of the batch whose transposes stay in the cache."""
    rows = x.shape[0]
    values = x.size + cotangent.size
    if not is_static(rows, values) or values <= 2 * CHUNK_VALUES:
        return _kernel_gradient(options, x, kernel, cotangent)
    # Each chunk adds to the whole gradient, so it must be larger than the kernel to pay.
    size = min(rows, max(1, max(CHUNK_VALUES, 2 * kernel.size) * rows // values))

    def add(total: Array, start: Array | int, size: int = size) -> tuple[Array, None]:
        chunk, d_chunk = (jax.lax.dynamic_slice_in_dim(a, start, size) for a in (x, cotangent))
        return total + wide(_kernel_gradient(options, chunk, kernel, d_chunk)), None

    end = rows - rows % size
    total, _ = jax.lax.scan(add, jnp.zeros_like(wide(kernel)), jnp.arange(0, end, size))
    if end < rows:
        total, _ = add(total, end, rows - end)
    return total.astype(kernel.dtype)


def _channels_last(options: ConvOptions, x: Array, kernel: Array, cotangent: Array) -> Gradients:
    adjoint = _adjoint_options(options, x, kernel, cotangent)
    arguments = adjoint, cotangent, _adjoint_kernel(kernel, options.groups)
    by_phases = is_static(*x.shape[1:]) and _has_phases(*arguments)
    d_x = _subpixel(*arguments, correlate) if by_phases else correlate(*arguments)
    return d_x, _chunked_kernel_gradient(options, x, kernel, cotangent)


def _through_adjoint(options: ConvOptions, x: Array, kernel: Array, cotangent: Array) -> Gradients:
    adjoint = _adjoint_options(options, x, kernel, cotangent)
    flipped = _adjoint_kernel(kernel, options.groups)
    d_flipped = _chunked_kernel_gradient(adjoint, cotangent, flipped, x)
    return correlate(adjoint, cotangent, flipped), _adjoint_kernel(d_flipped, options.groups)


def _output_is_larger(options: ConvOptions, x: Array, kernel: Array, cotangent: Array) -> bool:
    before = math.prod(x.shape[1:-1])
    after = math.prod(cotangent.shape[1:-1])
    return is_static(before, after) and after > before


def _autodiff(options: ConvOptions, x: Array, kernel: Array, cotangent: Array) -> Gradients:
    return jax.vjp(partial(correlate, options), x, kernel)[1](cotangent)


# XLA's CPU backend brings convolutions into its fast layout only outside loops, and JAX's own
# gradient uses other layouts: in `lax.scan` it runs 15 to 30 times slower than channels last.
CHANNELS_LAST = KernelVariant(_channels_last)

# Given a kernel larger than the input, XLA swaps the two and reverses the window, which on CPU
# runs as a plain loop. In the adjoint's kernel gradient, the larger array is the input already.
THROUGH_ADJOINT = KernelVariant(_through_adjoint, _output_is_larger)

# XLA hands JAX's gradient of a grouped, transposed convolution to cuDNN in a shape that it refuses.
GROUPED_TRANSPOSE = KernelVariant(
    _channels_last, lambda options, *_: options.groups > 1 and options.dilates_input
)

_GRADIENTS = Kernel(_autodiff, cpu=[THROUGH_ADJOINT, CHANNELS_LAST], default=[GROUPED_TRANSPOSE])


def _backward(options: ConvOptions, inputs: tuple[Array, Array], cotangent: Array) -> Gradients:
    return _GRADIENTS(options, *inputs, cotangent)


TUNED_GRADIENTS = KernelVariant(
    with_reverse_rule(correlate, saving_inputs(correlate), _backward),
    lambda _, *arrays: not is_explicitly_sharded(arrays),
)


def _shifted_products(window: Window, x: Array, kernel: Array) -> Array:
    """A depthwise convolution, with a `kernel` of shape `(*window, 1, channels)`."""
    rank = len(window.size)
    factors = jnp.expand_dims(wide(kernel), range(rank, 2 * rank))
    pairs = zip(window.slices(x), np.ndindex(window.size), strict=True)
    total = reduce(jnp.add, (wide(pixels) * factors[at] for pixels, at in pairs))
    return materialized(total).astype(x.dtype)


def _in_runs(window: Window, x: Array, cotangent: Array) -> tuple[Array, Array]:
    """The padded input and the cotangent, with their last spatial axis split into runs."""
    *outer, width, channels = cotangent.shape
    padded = window.pad(x)
    if is_static(width) and width <= MAX_RUN:
        return padded[..., None, :, :], cotangent[..., None, :, :]
    run = -(-width // -(-width // MAX_RUN)) if is_static(width) else 1
    count, stride = (width + run - 1) // run, window.strides[-1]
    filled = jnp.pad(cotangent, [*[(0, 0)] * len(outer), (0, count * run - width), (0, 0)])
    within = jnp.arange((run - 1) * stride + window.spans[-1])
    sources = jnp.minimum(
        run * stride * jnp.arange(count)[:, None] + within[None], padded.shape[-2] - 1
    )
    return gather(padded, len(outer), sources), filled.reshape(*outer, count, run, channels)


def _depthwise_kernel_gradient(window: Window, x: Array, cotangent: Array) -> Array:
    """A loop over the rows of the window, which sums each run of pixels term by term.

    XLA makes one pass of such a sum. For a `reduce` it would copy the pixels for each weight.
    """
    padded, cotangent = _in_runs(window, x, cotangent)
    strides = (1, *window.strides[:-1], 1, window.dilation[-1], 1)
    reach = dilated_sizes((*cotangent.shape[:-2], window.size[-1], x.shape[-1]), strides)

    def term(offsets: Arrays, at: int) -> Array:
        first, column = np.int32(0), np.int32(at * window.strides[-1])
        start: list[ArrayLike] = [first, *offsets, first, column, first]
        covered = jax.lax.dynamic_slice(padded, start, reach, allow_negative_indices=False)
        pixels = jax.lax.slice(covered, (0,) * len(reach), reach, strides)
        return wide(pixels) * jax.lax.slice_in_dim(cotangent, at, at + 1, axis=-2)

    def row(offsets: Array) -> Array:
        return reduce(jnp.add, map(partial(term, tuple(offsets)), range(cotangent.shape[-2])))

    rows = np.array(list(np.ndindex(window.size[:-1]))) * window.dilation[:-1]
    return jax.lax.map(row, rows.astype(np.int32)).sum(range(1, x.ndim))


def _depthwise_backward(window: Window, inputs: tuple[Array, Array], cotangent: Array) -> Gradients:
    x, kernel = inputs
    d_kernel = _depthwise_kernel_gradient(window, x, wide(cotangent))
    d_kernel = d_kernel.reshape(kernel.shape).astype(x.dtype)

    # The input's gradient is the depthwise convolution of the dilated cotangent.
    reaches = dilated_sizes(cotangent.shape[1:-1], window.strides)
    axes = zip(x.shape[1:-1], reaches, window.spans, window.strides, window.padding, strict=True)
    widths = [
        (span - 1 - before, length + before - reach, stride - 1)
        for length, reach, span, stride, (before, _) in axes
    ]
    rank = len(widths)
    dilated = jax.lax.pad(cotangent, jnp.zeros((), x.dtype), [(0, 0, 0), *widths, (0, 0, 0)])
    adjoint = Window(window.size, (1,) * rank, window.dilation, ((0, 0),) * rank)
    return _shifted_products(adjoint, dilated, jnp.flip(kernel, range(rank))), d_kernel


_depthwise_with_rule = with_reverse_rule(
    _shifted_products, saving_inputs(_shifted_products), _depthwise_backward
)


def _is_depthwise(options: ConvOptions, x: Array, kernel: Array) -> bool:
    small = math.prod(kernel.shape[:-2]) <= _MAX_DEPTHWISE_TERMS
    return options.groups == x.shape[-1] > 1 and small and not options.dilates_input


def _depthwise(options: ConvOptions, x: Array, kernel: Array) -> Array:
    """A sum of shifted products. XLA's own depthwise convolution is up to 100 times slower."""
    repeated = jnp.repeat(x, kernel.shape[-1] // options.groups, -1)
    return _depthwise_with_rule(options.window(kernel), repeated, kernel)


def _best_on_cpu(options: ConvOptions, x: Array, kernel: Array) -> Array:
    """Run a part of a split convolution by the variant that suits that part."""
    variants = (*CPU_VARIANTS, TUNED_GRADIENTS)
    best = next(variant for variant in variants if variant.applies(options, x, kernel))
    return best.run(options, x, kernel)


def _dense(x: Array, matrix: Array) -> Array:
    return flat_matmul(x, matrix).reshape(*x.shape[:-1], matrix.shape[1])


def _has_patches(options: ConvOptions, x: Array, kernel: Array) -> bool:
    """Whether no two windows share a pixel, and none has gaps."""
    window = options.window(kernel)
    axes = zip(window.size, window.spans, window.strides, strict=True)
    apart = all(size == 1 or size == span == stride for size, span, stride in axes)
    known = is_static(*x.shape[1:]) or math.prod(window.size) == 1
    return apart and known and options.groups == 1 and not options.dilates_input


def _patch_matmul(options: ConvOptions, x: Array, kernel: Array) -> Array:
    """Flatten each patch, and multiply it by the flattened kernel."""
    window = options.window(kernel)
    rank = len(window.size)
    if math.prod(window.size) == 1:
        (pixels,) = window.slices(x)
        return _dense(pixels, kernel.reshape(kernel.shape[-2:]))
    outputs = window.output(x.shape[1:-1])
    cuts = (
        slice(None, None, stride) if size == 1 else slice(count * size)
        for count, size, stride in zip(outputs, window.size, window.strides, strict=True)
    )
    split = [length for pair in zip(outputs, window.size, strict=True) for length in pair]
    tiles = window.pad(x)[:, *cuts].reshape(x.shape[0], *split, x.shape[-1])
    patches = jnp.moveaxis(tiles, range(2, 2 * rank + 1, 2), range(rank + 1, 2 * rank + 1))
    return _dense(jax.lax.collapse(patches, rank + 1), jax.lax.collapse(kernel, 0, rank + 1))


def _has_phases(options: ConvOptions, x: Array, kernel: Array) -> bool:
    """Whether this is a plain transposed convolution, whose window covers its strides."""
    steps = (*options.strides, *options.kernel_dilation, options.groups)
    covers = all(map(operator.ge, kernel.shape[:-2], options.input_dilation))
    return options.dilates_input and max(steps) == 1 and covers


def _has_equal_phases(options: ConvOptions, x: Array, kernel: Array) -> bool:
    """Where they are not, `_subpixel` adds weights of zero, through which a NaN would spread."""
    uneven = any(map(operator.mod, kernel.shape[:-2], options.input_dilation))
    return _has_phases(options, x, kernel) and not uneven


def _subpixel(
    options: ConvOptions, x: Array, kernel: Array, run: Callable[..., Array] = _best_on_cpu
) -> Array:
    """A transposed convolution as an ordinary one that gives each pixel a tile of outputs.

    XLA would multiply by all the zeros between the pixels of the dilated input.
    """
    *size, channels, features = kernel.shape
    rank, steps = len(size), options.input_dilation
    fill, split, padding, crop = [], [], [], []
    for length, step, (before, after) in zip(size, steps, options.padding, strict=True):
        taps = -(-length // step)
        skipped, start = divmod(length - 1 - before, step)
        fill.append((taps * step - length, 0))
        split += [taps, step]
        padding.append((taps - 1 - skipped, after // step))
        crop.append((-start, after % step + 1 - step, 0))
    phases = range(1, 2 * rank, 2)
    tiled = jnp.pad(kernel, [*fill, (0, 0), (0, 0)]).reshape(*split, channels, features)
    tiled = jnp.moveaxis(jnp.flip(tiled, phases), phases, range(rank + 1, 2 * rank + 1))
    plain = options._replace(padding=tuple(padding), input_dilation=(1,) * rank)
    y = run(plain, x, jax.lax.collapse(tiled, rank + 1))
    tiles = y.reshape(*y.shape[:-1], *steps, features)
    tiles = jnp.moveaxis(tiles, range(rank + 1, 2 * rank + 1), range(2, 2 * rank + 1, 2))
    lengths = map(operator.mul, y.shape[1:-1], steps)
    whole = tiles.reshape(x.shape[0], *lengths, features)
    return jax.lax.pad(whole, jnp.zeros((), x.dtype), [(0, 0, 0), *crop, (0, 0, 0)])


def _by_group(options: ConvOptions, x: Array, kernel: Array) -> Array:
    """A grouped convolution as an ordinary one for each group."""
    groups = options.groups
    one = partial(_best_on_cpu, options._replace(groups=1))
    if groups <= _MAX_UNROLLED_GROUPS:
        parts = map(one, jnp.split(x, groups, -1), jnp.split(kernel, groups, -1))
        return jnp.concatenate(list(parts), -1)

    def stacked(array: Array) -> Array:
        grouped = array.reshape(*array.shape[:-1], groups, array.shape[-1] // groups)
        return jnp.moveaxis(grouped, -2, 0)

    y = jax.lax.map(lambda pair: one(*pair), (stacked(x), stacked(kernel)))
    return jax.lax.collapse(jnp.moveaxis(y, 0, -2), x.ndim - 1)


def _3d_as_2d(options: ConvOptions, x: Array, kernel: Array) -> Array:
    """A 3-D convolution in 2-D: the input's depth joins the batch, and the kernel's the channels."""
    widths = [(0, 0, 0)] * x.ndim
    widths[1] = (*options.padding[0], options.input_dilation[0] - 1)
    padded = jax.lax.pad(x, jnp.zeros((), x.dtype), widths)
    window = Window(kernel.shape[:3], options.strides, options.kernel_dilation, ((0, 0),) * 3)
    planes = jnp.concatenate(list(window.along(0).slices(padded)), axis=-1)
    flat_kernel = jax.lax.collapse(jnp.moveaxis(kernel, 0, 2), 2, 4)
    flat = ConvOptions._make([*(per_axis[1:] for per_axis in options[:-1]), 1])  # without the depth
    y = _best_on_cpu(flat, jax.lax.collapse(planes, 0, 2), flat_kernel)
    return y.reshape(*planes.shape[:2], *y.shape[1:])


PATCH_MATMUL = KernelVariant(_patch_matmul, _has_patches)
SUBPIXEL = KernelVariant(_subpixel, _has_equal_phases)
DEPTHWISE = KernelVariant(_depthwise, _is_depthwise)
BY_GROUP = KernelVariant(_by_group, lambda options, *_: options.groups > 1)
AS_2D = KernelVariant(_3d_as_2d, lambda _, x, kernel: x.ndim == 5 and is_static(x.shape[1]))

CPU_VARIANTS = (WINOGRAD, PATCH_MATMUL, SUBPIXEL, DEPTHWISE, BY_GROUP, AS_2D)
