"""Built-in layers with their PyTorch twins, over ordinary options and sizes.

A twin takes images channels-first, held in memory channels-last, which is PyTorch's fast layout.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as T
from torch import nn

import nnkit as nk
from benchmarks.with_torch import Apply, attend

ROWS, TOKENS = (512, 1024), (16, 128, 384)
LINE, VOLUME = (32, 512, 64), (4, 16, 32, 32, 16)
SMALL, LARGE, DEEP, PHOTO = (64, 16, 16, 64), (4, 112, 112, 32), (32, 7, 7, 256), (8, 128, 128, 3)


class Case(NamedTuple):
    layer: object
    twin: Callable[[], nn.Module]
    shape: tuple
    channels_first: bool = False  # for the twin
    dtype: str = "float32"
    vocabulary: int = 0  # 0 where the input is floats


def function(twin, **options):
    return lambda: Apply(partial(twin, **options))


def convolutions():
    def conv(shape, size, width=None, transposed=False, **options):
        given, rank = shape[-1], len(shape) - 2
        width = width or max(given, 32)
        options = {"padding": size // 2 * options.get("dilation", 1), **options}
        build = nk.conv_transpose if transposed else nk.conv
        module = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
        theirs = {name.replace("strides", "stride"): value for name, value in options.items()}
        label = f"{build.__name__} {width}, size {size}, {options}"
        twin = partial(module, given, width, size, **theirs)
        return label, Case(build(width, size, **options), twin, shape, True)

    for shape in (SMALL, LARGE):
        channels = shape[-1]
        yield from (conv(shape, size) for size in (1, 3, 5))
        yield conv(shape, 3, padding=0)
        yield conv(shape, 3, padding=2)
        yield conv(shape, 3, dilation=2)
        yield from (conv(shape, size, 2 * channels, strides=2) for size in (1, 3))
        yield conv(shape, 2, 2 * channels, strides=2, padding=0)
        yield from (conv(shape, 3, groups=groups) for groups in (2, 8))
        yield from (conv(shape, size, groups=channels) for size in (3, 5, 7))
        yield conv(shape, 3, groups=channels, strides=2)
        yield conv(shape, 3, 2 * channels, groups=channels)
        yield conv(shape, 3, transposed=True)
        for size, padding in ((2, 0), (3, 1), (4, 1)):
            yield conv(shape, size, channels // 2, transposed=True, strides=2, padding=padding)
    yield from (conv(DEEP, size) for size in (1, 3))
    yield conv(DEEP, 3, groups=32)
    yield conv(DEEP, 7, groups=256)
    yield conv(PHOTO, 3)
    yield conv(PHOTO, 7, 64, strides=2)
    yield conv(PHOTO, 16, 384, strides=16, padding=0)
    yield conv(LARGE, 3, 3)
    yield from (conv(LINE, size) for size in (3, 9))
    yield conv(LINE, 3, dilation=8)
    yield conv(LINE, 5, strides=2)
    yield from (conv(LINE, size, groups=64) for size in (3, 31))
    yield conv(LINE, 4, transposed=True, strides=2, padding=1)
    yield conv(VOLUME, 3, 16)
    yield conv(VOLUME, 3, strides=2)
    yield conv(VOLUME, 3, 16, groups=16)
    yield conv(VOLUME, 2, 8, transposed=True, strides=2, padding=0)
    separable = partial(nn.Conv2d, 64, 64)
    twin = lambda: nn.Sequential(separable(3, padding=1, groups=64, bias=False), separable(1))  # noqa: E731
    yield "separable_conv", Case(nk.separable_conv(64, 3, padding=1), twin, SMALL, True)
    for label, case in (conv(SMALL, 3), conv(SMALL, 1), conv(LARGE, 3, groups=32)):
        yield label, case._replace(dtype="bfloat16")


def pools():
    for shape in (SMALL, LARGE, LINE, VOLUME):
        rank = len(shape) - 2
        for kind, extra in (("max", {}), ("avg", {"count_include_pad": False})):
            for size, stride, padding in ((2, 2, 0), (3, 2, 1), (3, 1, 1)):
                layer = getattr(nk, f"{kind}_pool")(size, strides=stride, padding=padding)
                options = {"kernel_size": size, "stride": stride, "padding": padding, **extra}
                twin = function(getattr(T, f"{kind}_pool{rank}d"), **options)
                yield f"{kind}_pool {size}, strides {stride}", Case(layer, twin, shape, True)
    for shape in (SMALL, LARGE):
        on_images = partial(Case, shape=shape, channels_first=True)
        yield "lp_pool 2", on_images(nk.lp_pool(2), partial(nn.LPPool2d, 2, 2))
        yield "global_avg_pool", on_images(nk.global_avg_pool(), partial(nn.AdaptiveAvgPool2d, 1))
        yield "global_max_pool", on_images(nk.global_max_pool(), partial(nn.AdaptiveMaxPool2d, 1))
        for size in (4, 6):
            average = partial(nn.AdaptiveAvgPool2d, size)
            largest = partial(nn.AdaptiveMaxPool2d, size)
            yield f"adaptive_avg_pool {size}", on_images(nk.adaptive_avg_pool(size), average)
            yield f"adaptive_max_pool {size}", on_images(nk.adaptive_max_pool(size), largest)
        for method, mode in (
            ("nearest", "nearest-exact"),
            ("linear", "bilinear"),
            ("cubic", "bicubic"),
        ):
            for size in (2 * shape[1], shape[1] * 2 // 3):
                twin = function(T.interpolate, size=size, mode=mode)
                yield f"resize {size}, {method}", on_images(nk.resize(size, method=method), twin)
        for mode in ("constant", "reflect"):
            twin = function(T.pad, pad=(2,) * 4, mode=mode)
            yield f"pad {mode}", on_images(nk.pad(2, mode=mode), twin)


def norms():
    for shape in (SMALL, LARGE, DEEP):
        channels = shape[-1]
        on_images = partial(Case, shape=shape, channels_first=True)
        yield "batch_norm", on_images(nk.batch_norm(), partial(nn.BatchNorm2d, channels))
        yield "group_norm", on_images(nk.group_norm(8), partial(nn.GroupNorm, 8, channels))
        twin = partial(nn.InstanceNorm2d, channels, affine=True)
        yield "instance_norm", on_images(nk.instance_norm(), twin)
    yield "batch_norm", Case(nk.batch_norm(), partial(nn.BatchNorm1d, 1024), ROWS)
    for shape in (TOKENS, SMALL, LARGE):
        yield "layer_norm", Case(nk.layer_norm(), partial(nn.LayerNorm, shape[-1]), shape)
    twin = partial(nn.LayerNorm, 384)
    yield "layer_norm", Case(nk.layer_norm(), twin, TOKENS, dtype="bfloat16")
    yield "rms_norm", Case(nk.rms_norm(), partial(nn.RMSNorm, 384), TOKENS)


def elementwise():
    renamed = {"hard_sigmoid": "hardsigmoid", "hard_silu": "hardswish", "hard_tanh": "hardtanh"}
    renamed["log_sigmoid"] = "logsigmoid"
    names = "celu elu leaky_relu mish relu relu6 selu sigmoid silu softplus softsign tanh".split()
    for name in [*names, *renamed]:
        yield name, Case(getattr(nk, name)(), function(getattr(T, renamed.get(name, name))), LARGE)
    yield "exp", Case(nk.exp(), function(torch.exp), LARGE)
    yield "gelu", Case(nk.gelu(), partial(nn.GELU, "tanh"), LARGE)
    yield "gelu exact", Case(nk.gelu(approximate=False), nn.GELU, LARGE)
    yield "prelu", Case(nk.prelu(), partial(nn.PReLU, 32), LARGE, True)
    for name in ("dropout", "alpha_dropout"):
        yield (
            name,
            Case(getattr(nk, name)(0.1), function(getattr(T, name), p=0.1, training=True), LARGE),
        )
    yield "spatial_dropout", Case(nk.spatial_dropout(0.1), partial(nn.Dropout2d, 0.1), LARGE, True)
    twin = partial(nn.FeatureAlphaDropout, 0.1)
    yield "feature_alpha_dropout", Case(nk.feature_alpha_dropout(0.1), twin, LARGE, True)
    for shape in (TOKENS, LARGE, (256, 10_000)):
        for name in ("softmax", "log_softmax"):
            yield name, Case(getattr(nk, name)(), function(getattr(T, name), dim=-1), shape)
    for name, twin in {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}.items():
        yield name, Case(getattr(nk, name)(1), function(twin, dim=1), LARGE)
    yield "std", Case(nk.std(), function(torch.std, dim=-1, correction=0), LARGE)


def products():
    for dtype in ("float32", "bfloat16"):
        for shape, width in ((ROWS, 1024), (TOKENS, 1536), ((8, 2048), 2048)):
            twin = partial(nn.Linear, shape[-1], width)
            yield f"dense {width}", Case(nk.dense(width), twin, shape, dtype=dtype)

    def swiglu():
        linear = partial(nn.Linear, bias=False)
        parts = linear(384, 1024), linear(384, 1024), linear(1024, 384)
        return Apply(lambda x, gate, up, down: down(T.silu(gate(x)) * up(x)), *parts)

    def bilinear():
        return Apply(lambda x, form: form(x, x), nn.Bilinear(64, 64, 64))

    yield "swiglu", Case(nk.swiglu(1024), swiglu, TOKENS)
    yield "bilinear", Case(lambda x: nk.bilinear(64)(x, x), bilinear, (512, 64))
    for rows, width in ((1000, 256), (100_000, 64)):
        twin = partial(nn.Embedding, rows, width)
        yield f"embedding {rows}", Case(nk.embedding(rows, width), twin, (64, 128), vocabulary=rows)


def sequences():
    def attention(width, heads, causal):
        mix = Apply(partial(attend, heads=heads, is_causal=causal))
        return nn.Sequential(nn.Linear(width, 3 * width), mix, nn.Linear(width, width))

    def recurrent(module, given, width):
        return Apply(lambda x, cell: cell(x)[0], module(given, width, batch_first=True))

    for shape, heads in ((TOKENS, 6), ((2, 1024, 128), 4), ((64, 32, 128), 8)):
        for causal in (False, True):
            twin = partial(attention, shape[-1], heads, causal)
            layer = nk.attention(heads, causal=causal)
            yield f"attention {heads}, causal={causal}", Case(layer, twin, shape)
    for shape, width in (((32, 100, 128), 128), ((8, 50, 256), 512)):
        for name in ("rnn", "lstm", "gru"):
            twin = partial(recurrent, getattr(nn, name.upper()), shape[-1], width)
            yield f"{name} {width}", Case(getattr(nk, name)(width), twin, shape)


def grid():
    """Each case, by a label that names its layer, options and input."""
    families = (convolutions, pools, norms, elementwise, products, sequences)
    labelled = (pair for family in families for pair in family())
    plain = str.maketrans({"{": "", "}": "", "'": "", ":": ""})
    return {
        f"{label.translate(plain)}; {case.dtype}{list(case.shape)}": case
        for label, case in labelled
    }
