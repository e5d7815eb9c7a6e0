"""Layers agree with PyTorch, over drawn shapes and options."""

from functools import partial

import jax
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as T
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import nnkit as nk
from nnkit import functional as F
from nnkit.functional.random import uniform as random_uniform
from tests.layers.peers.agreement import agree, channels_first, doubles, drawn, packed, sizes
from tests.support import KEY, close, labels, random_state, same

few = settings(max_examples=4)
ranks = pytest.mark.parametrize("rank", [1, 2, 3])


def per_axis(data, rank, low, high):
    return data.draw(st.tuples(*[st.integers(low, high)] * rank))


def layer_agrees(layer, theirs, *xs, **named):
    """`theirs(leaves, *xs)` gets the layer's parameters by name."""
    x = {f"x{i}": a for i, a in enumerate(xs)}
    model = layer(*map(nk.input, x), **{name: nk.constant(a) for name, a in named.items()})
    state, predict = random_state(model, x, dtype=np.float64), nk.build(model)[1]
    agree(
        lambda params, x: predict(state.replace(params=params), x),
        lambda params, x: theirs(next(iter(params.values()), {}), *x.values()),
        state.params,
        x,
    )


ACTIVATIONS = [
    (nk.celu(0.5), partial(T.celu, alpha=0.5)),  # its gradient rounds alpha to float32
    (nk.elu(0.5), partial(T.elu, alpha=0.5)),
    (nk.exp(), torch.exp),
    (nk.gelu(), partial(T.gelu, approximate="tanh")),
    (nk.gelu(False), T.gelu),
    (nk.hard_sigmoid(), lambda x: T.relu6(x + 3) / 6),  # hardsigmoid's slope is a float32 sixth
    (nk.hard_silu(), T.hardswish),
    (nk.hard_tanh(), T.hardtanh),
    (nk.leaky_relu(0.2), partial(T.leaky_relu, negative_slope=0.2)),
    (nk.log_sigmoid(), T.logsigmoid),
    (nk.log_softmax(0), partial(T.log_softmax, dim=0)),
    (nk.mish(), T.mish),
    (nk.relu(), T.relu),
    (nk.relu6(), T.relu6),
    (nk.selu(), T.selu),
    (nk.sigmoid(), T.sigmoid),
    (nk.silu(), T.silu),
    (nk.softmax(), partial(T.softmax, dim=-1)),
    (nk.softplus(), T.softplus),
    (nk.softsign(), T.softsign),
    (nk.tanh(), T.tanh),
]


@pytest.mark.parametrize(("layer", "theirs"), ACTIVATIONS, ids=[repr(a) for a, _ in ACTIVATIONS])
def test_activations_and_their_kinks(layer, theirs):
    x = np.append(4 * doubles((64,))[0], [-6, -3, -1, 0, 1, 3, 6])
    layer_agrees(layer, lambda _, x: theirs(x), x)


@few
@given(st.lists(sizes, min_size=1, max_size=3), sizes, sizes, st.booleans())
def test_linear_layers(batch, width, units, use_bias):
    x, y = doubles((*batch, width), (*batch, 3))
    layer_agrees(
        nk.dense(units, use_bias=use_bias),
        lambda p, x: T.linear(x, p["kernel"].T, p.get("bias")),
        x,
    )
    layer_agrees(
        nk.bilinear(units, use_bias=use_bias),
        lambda p, x, y: T.bilinear(x, y, p["kernel"].permute(2, 0, 1), p.get("bias")),
        x,
        y,
    )
    layer_agrees(nk.prelu(), lambda p, x: channels_first(T.prelu)(x, p["slope"]), x)
    layer_agrees(
        nk.swiglu(units),
        lambda p, x: (T.silu(x @ p["gate_kernel"]) * (x @ p["up_kernel"])) @ p["down_kernel"],
        x,
    )
    ids = labels(units, *batch)
    agree(
        partial(F.embedding, ids), partial(T.embedding, torch.tensor(ids)), *doubles((units, width))
    )


@ranks
@pytest.mark.parametrize("kind", ["plain", "transposed", "depthwise", "separable"])
@drawn(2, 12, data=st.data(), groups=st.integers(1, 3), width=sizes, features=sizes)
def test_convolutions(rank, kind, data, groups, width, features):
    size, strides, dilation = (per_axis(data, rank, 1, high) for high in (3, 3, 2))
    padding = per_axis(data, rank, 0, 2)
    (x,) = doubles((2, *per_axis(data, rank, 5, 7), groups * width))
    window = {"strides": strides, "padding": padding, "dilation": dilation}
    conv, transposed = (getattr(T, f"{name}{rank}d") for name in ("conv", "conv_transpose"))

    def plain(p, x, groups=groups, kernel="kernel"):
        weight = packed(p[kernel].movedim((-1, -2), (0, 1)))
        return channels_first(conv)(x, weight, p.get("bias"), strides, padding, dilation, groups)

    def adjoint(p, x):
        weight = packed(torch.cat(p["kernel"].chunk(groups, -1), -2).movedim((-2, -1), (0, 1)))
        return channels_first(transposed)(
            x, weight, p["bias"], strides, padding, extra, groups, dilation
        )

    def separable(p, x):
        spread = plain({"kernel": p["depthwise_kernel"]}, x, x.shape[-1])
        return spread @ p["pointwise_kernel"].flatten(0, -2) + p["bias"]

    extra = tuple(data.draw(st.integers(0, stride - 1)) for stride in strides)
    grouped = {"groups": groups, **window}
    multiplied = {"multiplier": groups, **window}
    pairs = {
        "plain": (nk.conv(groups * features, size, **grouped), plain),
        "transposed": (
            nk.conv_transpose(groups * features, size, output_padding=extra, **grouped),
            adjoint,
        ),
        "depthwise": (nk.depthwise_conv(size, **multiplied), partial(plain, groups=x.shape[-1])),
        "separable": (nk.separable_conv(features, size, **multiplied), separable),
    }
    layer_agrees(*pairs[kind], x)


@ranks
@drawn(2, 6, data=st.data(), ties=st.booleans())
def test_pooling(rank, data, ties):
    size, strides, dilation, bins = (per_axis(data, rank, 1, high) for high in (3, 3, 2, 6))
    strides = data.draw(st.sampled_from([size, strides]))
    padding = tuple(data.draw(st.integers(0, length // 2)) for length in size)
    (x,) = doubles((2, *per_axis(data, rank, 5, 7), 2))
    x, window = np.round(x) if ties else x, {"strides": strides, "padding": padding}

    def check(layer, name, *options, x=x, **named):
        function = partial(getattr(T, f"{name}{rank}d"), **named)
        layer_agrees(layer, lambda _, x: channels_first(function)(x, *options), x)

    check(
        nk.max_pool(size, dilation=dilation, **window), "max_pool", size, strides, padding, dilation
    )
    check(nk.max_pool(size), "max_pool", size)
    check(nk.avg_pool(size, **window), "avg_pool", size, strides, padding, count_include_pad=False)
    plain = [option[0] if rank == 1 else option for option in (size, strides)]
    check(nk.lp_pool(size, p=3, strides=strides), "lp_pool", 3, *plain, x=np.abs(x) + 0.1)
    check(nk.adaptive_avg_pool(bins), "adaptive_avg_pool", bins)
    check(nk.adaptive_max_pool(bins), "adaptive_max_pool", bins)
    space = tuple(range(1, rank + 1))
    layer_agrees(nk.global_avg_pool(), lambda _, x: x.mean(space), x)
    layer_agrees(nk.global_max_pool(), lambda _, x: x.amax(space), x)
    layer_agrees(nk.global_lp_pool(p=3), lambda _, x: torch.linalg.vector_norm(x, 3, space), x)


@ranks
@drawn(2, 25, data=st.data())
def test_pooling_with_an_overhanging_window(rank, data):
    size, strides, dilation = (per_axis(data, rank, 1, high) for high in (4, 4, 2))
    padding = tuple(data.draw(st.integers(0, length // 2)) for length in size)
    (x,) = doubles((2, *per_axis(data, rank, 7, 10), 2))
    window = {"strides": strides, "padding": padding, "ceil_mode": True}
    largest, mean = (channels_first(getattr(T, f"{kind}_pool{rank}d")) for kind in ("max", "avg"))
    layer_agrees(
        nk.max_pool(size, dilation=dilation, **window),
        lambda _, x: largest(x, size, strides, padding, dilation, True),
        x,
    )
    layer_agrees(
        nk.avg_pool(size, **window), lambda _, x: mean(x, size, strides, padding, True, False), x
    )


def test_a_window_that_overhangs_the_whole_input():
    (x,) = doubles((1, 2, 3))
    window = {"window": 3, "strides": 2, "ceil_mode": True}
    theirs = channels_first(partial(T.max_pool1d, ceil_mode=True))
    agree(partial(F.max_pool, **window), lambda x: theirs(x, 3, 2), x)
    agree(partial(F.lp_pool, **window), lambda x: x.norm(dim=1, keepdim=True), x)


@few
@given(st.lists(st.integers(2, 4), min_size=1, max_size=3), sizes, sizes, st.floats(1e-6, 1e-2))
def test_normalization(space, groups, width, epsilon):
    width += groups * width == 1  # a norm of a single value is refused
    (x,) = doubles((2, *space, groups * width))
    options = {"epsilon": epsilon}
    layer_agrees(
        nk.layer_norm(axis=(-2, -1), **options),
        lambda p, x: T.layer_norm(x, x.shape[-2:], p["scale"], p["bias"], epsilon),
        x,
    )
    layer_agrees(
        nk.rms_norm(**options), lambda p, x: T.rms_norm(x, x.shape[-1:], p["scale"], epsilon), x
    )
    for layer, theirs, before, after in [
        (nk.group_norm(groups, **options), T.group_norm, [groups], []),
        (nk.instance_norm(**options), T.instance_norm, [None, None], [True, 0.1]),
    ]:
        layer_agrees(
            layer,
            lambda p, x, f=theirs, b=before, a=after: channels_first(f)(
                x, *b, p["scale"], p["bias"], *a, epsilon
            ),
            x,
        )


@pytest.mark.parametrize("mode", ["train", "inference"])
@few
@given(shape=st.lists(st.integers(2, 4), min_size=2, max_size=4), decay=st.floats(0, 1))
def test_batch_norm_and_its_statistics(mode, shape, decay):
    model, (x,) = nk.input("x") >> nk.batch_norm(decay=decay, name="norm"), doubles(shape)
    state, predict = random_state(model, x, dtype=np.float64), nk.build(model, mode=mode)[1]
    running = {name: torch.tensor(a) for name, a in state.buffers["norm"].items()}

    def theirs(p, x):
        arrays = running["mean"], running["var"], p["scale"], p["bias"]
        return channels_first(T.batch_norm)(x, *arrays, mode == "train", 1 - decay)

    def ours(p, x):
        return jax.tree.leaves(predict(state.replace(params={"norm": p}), x))[0]

    agree(ours, theirs, state.params["norm"], x)
    if mode == "train":
        with jax.enable_x64(True):
            close(predict(state, x)[1].buffers["norm"], running, 1e-9)


@pytest.mark.parametrize("kind", ["rnn", "gru", "lstm"])
@drawn(2, 6, lengths=st.lists(sizes, min_size=1, max_size=3), width=sizes, units=sizes)
def test_masked_bidirectional_recurrent_layers(kind, lengths, width, units):
    x, start = doubles((len(lengths), 4, width), (2, 2, len(lengths), units))
    module = getattr(torch.nn, kind.upper())(width, units, batch_first=True, bidirectional=True)
    states, paired = nk.input("start"), kind == "lstm"
    both = nk.bidirectional(getattr(nk, kind)(units, return_state=True), name="b")
    model = both(
        nk.input("x"),
        mask=nk.constant(np.arange(4) < np.array(lengths)[:, None]),
        initial_state=[(states[0, d], states[1, d]) if paired else states[0, d] for d in (0, 1)],
    )
    data = {"x": x, "start": start}
    state, predict = random_state(model, data, dtype=np.float64), nk.build(model)[1]

    def theirs(params, data):
        weights = {}
        for direction, end in (("forward", "l0"), ("backward", "l0_reverse")):
            p = params[f"b/{direction}/{kind}_0"]
            weights |= {
                f"weight_ih_{end}": p["input_kernel"].T,
                f"weight_hh_{end}": p["recurrent_kernel"].T,
                f"bias_ih_{end}": p["bias"],
                f"bias_hh_{end}": p.get("recurrent_bias", 0 * p["bias"]),
            }
        packed = torch.nn.utils.rnn.pack_padded_sequence(data["x"], lengths, True, False)
        first = tuple(data["start"]) if paired else data["start"][0]
        y, final = torch.func.functional_call(module, weights, (packed, first))
        y = torch.nn.utils.rnn.pad_packed_sequence(y, True, total_length=4)[0]
        return y, [[part[d] for part in jax.tree.leaves(final)] for d in (0, 1)]

    agree(lambda p, data: predict(state.replace(params=p), data), theirs, state.params, data)


@given(sizes, sizes, sizes, sizes, st.sampled_from(["plain", "causal", "keys", "full"]))
def test_dot_product_attention(groups, members, length, size, kind):
    heads, keys = groups * members, length + (kind != "causal")
    mask = labels(2, 2, heads, length, keys).astype(bool) | (np.arange(keys) == 0)
    ours, full = {"keys": (mask[:, 0, 0], mask[:, :1, :1]), "full": (mask, mask)}.get(
        kind, [None] * 2
    )

    def theirs(*arrays):
        given = None if full is None else torch.tensor(full)
        return T.scaled_dot_product_attention(
            *(a.transpose(1, 2) for a in arrays), given, is_causal=kind == "causal", enable_gqa=True
        ).transpose(1, 2)

    arrays = doubles((2, length, heads, size), *[(2, keys, groups, size)] * 2)
    agree(partial(F.attention, mask=ours, causal=kind == "causal"), theirs, *arrays)


@few
@given(sizes, sizes, sizes, st.booleans())
def test_the_attention_layer(heads, size, length, cross):
    width, keys = heads * size, 5 if cross else length
    x, context = doubles((2, length, width), (2, keys, width))
    mask = np.arange(keys) < np.array([[1], [keys]])
    module = torch.nn.MultiheadAttention(width, heads, batch_first=True)

    def theirs(p, x, context=None):
        parts, source = ("query", "key", "value"), x if context is None else context
        weights = {
            "in_proj_weight": torch.cat([p[f"{part}_kernel"].T for part in parts]),
            "in_proj_bias": torch.cat([p[f"{part}_bias"] for part in parts]),
            "out_proj.weight": p["output_kernel"].T,
            "out_proj.bias": p["output_bias"],
        }
        arguments = (x, source, source, torch.tensor(~mask))
        return torch.func.functional_call(module, weights, arguments)[0]

    layer_agrees(nk.attention(heads), theirs, *[x, context][: 1 + cross], mask=mask)


@pytest.mark.parametrize(
    ("ours", "mode", "antialias"),
    [
        ("nearest", "nearest-exact", False),
        ("linear", "bilinear", False),
        ("linear", "bilinear", True),
        ("cubic", "bicubic", True),
    ],
)
@drawn(3, 15, lengths=st.tuples(*[st.integers(2, 9)] * 4))
def test_resize(ours, mode, antialias, lengths):
    theirs = channels_first(
        partial(T.interpolate, size=lengths[2:], mode=mode, antialias=antialias)
    )
    layer = nk.resize(lengths[2:], method=ours, antialias=antialias)
    layer_agrees(layer, lambda _, x: theirs(x), *doubles((2, *lengths[:2], 2)))


@pytest.mark.parametrize(("ours", "mode"), [("linear", "bilinear"), ("cubic", "bicubic")])
@drawn(3, 25, lengths=st.tuples(*[st.integers(1, 9)] * 4))
def test_resize_with_aligned_corners(ours, mode, lengths):
    theirs = channels_first(partial(T.interpolate, size=lengths[2:], mode=mode, align_corners=True))
    layer = nk.resize(lengths[2:], method=ours, align_corners=True)
    layer_agrees(layer, lambda _, x: theirs(x), *doubles((2, *lengths[:2], 2)))


def test_pixel_shuffle_l2_normalize_and_an_embedding_with_padding():
    x, table = doubles((2, 3, 2, 18), (4, 3))
    layer_agrees(nk.pixel_shuffle(3), lambda _, x: channels_first(T.pixel_shuffle)(x, 3), x)
    layer_agrees(nk.l2_normalize((1, -1)), lambda _, x: T.normalize(x, dim=(1, -1)), x)
    ids = np.array([[2, 0, 2, 3]])
    theirs = partial(T.embedding, torch.tensor(ids), padding_idx=2)
    agree(partial(F.embedding, ids, padding_id=2), theirs, table)
    layer_agrees(
        lambda: nk.constant(ids) >> nk.embedding(4, 3, padding_id=2), lambda p: theirs(p["table"])
    )


def test_a_random_warp_is_a_grid_sample():
    x = doubles((5, 9, 9, 2))[0].astype(np.float32)
    angle, down, right, zoom = torch.tensor(np.array(2 * random_uniform(KEY, (5, 4)) - 1)).T
    cos, sin = (wave(angle * np.pi / 3) / (1 + 0.4 * zoom) for wave in (torch.cos, torch.sin))
    turn = torch.stack([cos, -sin, sin, cos], 1).reshape(5, 2, 2)
    shift = -turn @ torch.stack([right, down], 1)[..., None] * 2 * 0.3
    grid = T.affine_grid(torch.cat([turn, shift], 2), (5, 2, 9, 9), align_corners=False)
    expected = channels_first(partial(T.grid_sample, align_corners=False))(torch.tensor(x), grid)
    close(
        jax.jit(partial(F.random_affine, degrees=60, shift=0.3, zoom=0.4))(KEY, x), expected.numpy()
    )


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@few
@given(widths=st.tuples(*[st.integers(0, 2)] * 4))
def test_pad(mode, widths):
    assume(any(widths))
    name = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    layer = nk.pad([widths[2:], widths[:2]], mode=mode)
    layer_agrees(layer, lambda _, x: channels_first(T.pad)(x, widths, name), *doubles((1, 3, 4, 2)))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (F.dropout, T.dropout),
        (F.spatial_dropout, T.dropout1d),
        (F.alpha_dropout, T.alpha_dropout),
        (F.feature_alpha_dropout, T.feature_alpha_dropout),
    ],
)
def test_dropouts_give_the_same_two_values(ours, theirs, x64):
    x = np.full((8, 8, 8), 1.5)
    close(np.unique(ours(KEY, x, 0.3)), np.unique(theirs(torch.tensor(x), 0.3, True)), 1e-9)


def test_tensors_and_data_loaders_train_like_arrays():
    x, y = labels(4, 10, 3).astype(np.float32), labels(2, 10)
    model = nk.input("x", (None, 3)) >> nk.dense(2)
    options = {"loss": "cross_entropy", "optimizer": optax.sgd(0.1), "epochs": 2, "progress": False}
    fit = partial(nk.fit, model, shuffle=False, batch_size=4, **options)
    tensors, expected = (torch.tensor(x), torch.tensor(y).long()), fit((x, y)).state
    same(fit((tensors[0].bfloat16().requires_grad_(), tensors[1])).state, expected)
    close(
        fit(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*tensors), 4)).state,
        expected,
    )
