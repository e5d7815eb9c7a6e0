"""Each kind of layer and operation comes in with PyTorch's values and gradients, at a new batch size."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as T
from torch.nn.utils import parametrizations

from tests.interop.peers.imports import Written, check_import, shaken
from tests.support import labels, normal, swept

torch.manual_seed(0)
VECTORS, STEPS, SIGNAL, IMAGES, VOLUMES = (
    (3, 6),
    (3, 5, 8),
    (3, 4, 9),
    (3, 4, 7, 6),
    (3, 2, 4, 5, 4),
)
IDS = labels(11, 3, 5).astype(np.int64)
PADDING = np.arange(5) >= np.array([[5], [3], [1]])
CAUSAL = nn.Transformer.generate_square_subsequent_mask(5)


def each(*functions):
    return Written(lambda m, *inputs: tuple(f(*inputs) for f in functions))


def beside(*modules):
    return Written(lambda m, x: tuple(part(x) for part in m.parts), parts=nn.ModuleList(modules))


def after_conv(*functions):
    """So that each function meets a tensor whose channels are last."""
    return Written(lambda m, x: tuple(f(m.conv(x)) for f in functions), conv=nn.Conv2d(4, 4, 1))


def recurrent(layer, states=None):
    def run(m, x):
        outputs, state = m.layer(x, states(x)) if states else m.layer(x)
        state = state if isinstance(state, tuple) else [state]
        return outputs, *(part.transpose(0, 1) for part in state)

    return Written(run, layer=layer)


def attending(function, **options):
    return Written(function, a=nn.MultiheadAttention(8, 2, batch_first=True, **options))


def in_place(x):
    y = x * 2
    flat, row = y.flatten(1), y[:, 1]
    y[:, 0] = 1
    y[x > 1] = 0.5
    y[x[..., 0] < -1] = 0
    y[..., ::2] -= x[..., 1::2]
    y.transpose(1, 2)[:, 1:3].neg_()
    y[..., :4] += y[..., 4:]
    fixed = torch.tensor([1.0, 2, 3, 4, 5, 6, 7, 8])
    fixed[2:4] = x.mean()
    y.mul_(fixed).unsqueeze_(1)
    return flat, row, y


def filled_in_a_loop(m, x):
    outputs = torch.zeros(x.shape[0], 5, 3)
    state = x.new_zeros(x.shape[0], 3), x.new_zeros(x.shape[0], 3)
    for step in range(5):
        state = m.lstm(x[:, step], state)
        outputs[:, step] = m.rnn(m.gru(state[0]))
    return outputs


def without_gradient(m, x):
    with torch.no_grad():
        gate = x.sigmoid()
    return m.linear(x) * gate + x.detach() ** 2


def tied_head():
    model = nn.Sequential(nn.Embedding(11, 8, padding_idx=1), nn.Tanh(), nn.Linear(8, 11))
    model[2].weight = model[0].weight
    return model


def written_attention(m, x):
    batch, steps, width = x.shape
    q, k, v = m.qkv(x).reshape(batch, steps, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
    scores = (q @ k.transpose(-2, -1) / 2).masked_fill(CAUSAL < 0, -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2).reshape(batch, steps, width)


def heads(x):
    return x.unflatten(-1, (2, 4)).transpose(1, 2)


ACTIVATIONS = """
    ReLU ReLU6 SELU CELU ELU GELU SiLU Mish Hardswish Hardsigmoid Hardtanh LeakyReLU LogSigmoid Sigmoid
    Tanh Softplus Softsign Tanhshrink Hardshrink Softshrink GLU PReLU Identity
""".split()

CASES = {
    "classifier": (
        nn.Sequential(
            *(nn.Conv2d(4, 5, 3, padding=1), nn.BatchNorm2d(5), nn.ReLU(True), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(45, 3), nn.LogSoftmax(1)),
        ),
        IMAGES,
    ),
    "activations": (
        beside(
            *(getattr(nn, name)() for name in ACTIVATIONS),
            *(nn.GELU("tanh"), nn.Softplus(2), nn.Hardtanh(-0.5, 2), nn.Threshold(0.1, 3)),
            *(nn.PReLU(4), nn.Softmax(1), nn.Softmin(2), nn.ELU(0.5), nn.LeakyReLU(0.2)),
        ),
        IMAGES,
    ),
    "convolutions": (
        beside(
            nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), groups=2),
            nn.Conv2d(4, 4, 3, padding="same", dilation=2, groups=4, bias=False),
            nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"),
            nn.Conv2d(4, 2, 3, padding=(1, 2), padding_mode="circular"),
            nn.ConvTranspose2d(4, 4, 3, 2, 1, 1),
            nn.ConvTranspose2d(4, 6, 2, (1, 2), groups=2, dilation=2),
        ),
        IMAGES,
    ),
    "one spatial axis": (
        beside(
            *(nn.Conv1d(4, 3, 3, 2, 1), nn.ConvTranspose1d(4, 2, 3, 2), nn.MaxPool1d(2)),
            *(nn.AvgPool1d(3, 2, 1), nn.AdaptiveAvgPool1d(1), nn.AdaptiveMaxPool1d(4)),
            *(nn.BatchNorm1d(4), nn.InstanceNorm1d(4), nn.ConstantPad1d((2, -1), 0.5)),
            *(nn.Upsample(scale_factor=2, mode="linear"), nn.Dropout1d(), nn.LPPool1d(2, 3)),
        ),
        SIGNAL,
    ),
    "three spatial axes": (
        beside(
            *(nn.Conv3d(2, 3, 2), nn.ConvTranspose3d(2, 2, 2, 2), nn.MaxPool3d(2)),
            *(nn.AvgPool3d(2), nn.AdaptiveAvgPool3d((2, 1, 3)), nn.BatchNorm3d(2)),
            nn.Upsample(scale_factor=2, mode="trilinear"),
        ),
        VOLUMES,
    ),
    "pools": (
        beside(
            *(nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.MaxPool2d(2, 1, dilation=2)),
            *(nn.AvgPool2d(3, 2, 1), nn.AvgPool2d(3, 2, 1, count_include_pad=False)),
            *(nn.AvgPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(2, 3, 1, ceil_mode=True)),
            *(nn.AvgPool2d(4, 3, 2, ceil_mode=True), nn.AvgPool2d(2, ceil_mode=True)),
            *(nn.AdaptiveAvgPool2d(1), nn.AdaptiveAvgPool2d((3, None)), nn.AdaptiveMaxPool2d(4)),
        ),
        IMAGES,
    ),
    "resizing": (
        beside(
            *(nn.Upsample(scale_factor=2), nn.Upsample((5, 9)), nn.Upsample(scale_factor=1.5)),
            *(nn.Upsample(10, mode="bilinear"), nn.UpsamplingBilinear2d(scale_factor=2)),
            *(nn.Upsample(scale_factor=1.5, mode="bilinear"), nn.Upsample(9, mode="nearest-exact")),
            *(nn.Upsample(8, mode="bicubic"), nn.Upsample(8, mode="bicubic", align_corners=True)),
            each(lambda x: T.interpolate(x, 3, mode="bilinear", antialias=True)),
            *(nn.PixelShuffle(2), nn.Sequential(nn.ZeroPad2d((0, 0, 1, 0)), nn.PixelUnshuffle(2))),
            *(nn.ReplicationPad2d(2), nn.Unfold(2), nn.ChannelShuffle(2)),
        ),
        IMAGES,
    ),
    "norms": (
        beside(
            *(nn.LayerNorm(6), nn.LayerNorm((4, 7, 6)), nn.LayerNorm(6, bias=False), nn.RMSNorm(6)),
            *(nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True), nn.LocalResponseNorm(2)),
            *(nn.BatchNorm2d(4, affine=False), nn.BatchNorm2d(4, track_running_stats=False)),
        ),
        IMAGES,
    ),
    "arithmetic": (
        each(
            lambda x, y: 1 - x / (2 + y.abs()) + torch.add(x, y, alpha=3) * -x,
            lambda x, y: x.square().add(1).rsqrt() + (y**2 + 1).log() ** 1.5 + 2**x + x.erf(),
            lambda x, y: torch.where((x > y) & ~(x > 1), x, 0.5) + torch.maximum(x, y).cos(),
            lambda x, y: x.relu().clamp(0, 1) + y.relu().abs() + x.clamp_min(y) + x.lerp(y, 0.3),
            lambda x, y: (
                x[:, :, None] * y[:, None] + (x % 2 + x.div(0.7, rounding_mode="floor"))[..., None]
            ),
            lambda x, y: T.cosine_similarity(x, y)[:, None] * T.normalize(x) / x.exp(),
            lambda x, y: (x > 0).float() * y + (3 * x).long().div(2, rounding_mode="trunc"),
            lambda x, y: (x @ y.T).softmax(1) @ y / x.shape[0],
        ),
        VECTORS,
        VECTORS,
    ),
    "reductions": (
        after_conv(
            lambda x: x.mean((2, 3)) + x.sum(-1).amax(2) + x.amin((-1, -2)),
            lambda x: x.std(1, keepdim=True) + x.var((1, 2), False, True) + x.norm(dim=1)[:, None],
            lambda x: x.relu().max(1).values + x.min(1, keepdim=True)[0][:, 0] + x.logsumexp(1),
            lambda x: x.argmax(1) + (x > 0).sum(1) + (x > 0).any(1),
            lambda x: x.cumsum(2) - x.mean(0) + x.sort(1).values + x.max(),
            lambda x: x.topk(2, 1)[0],
        ),
        IMAGES,
    ),
    "shapes": (
        after_conv(
            lambda x: x.flatten(2).transpose(1, 2),
            lambda x: x.view(x.size(0), 2, 2, 7, 6).transpose(1, 2).reshape(-1, 4, 42),
            lambda x: x.permute(2, 0, 3, 1).reshape(-1, 8).tanh().view(7, -1, 24).movedim(1, 0),
            lambda x: torch.cat([x, x[:, :1].expand(-1, 2, -1, -1), torch.ones_like(x)], 1),
            lambda x: torch.stack(x.split([1, 3], 1)[1].unbind(1), -1).unsqueeze(1).squeeze(1),
            lambda x: x.flip(1, 3).roll((1, -2), (1, 2)).repeat(1, 2, 1, 2)[:, 1::2, -1],
            lambda x: x[:, [2, 0, 0]].tril() + x.index_select(1, torch.tensor([1, 1, 3])),
            lambda x: T.pad(x, (1, 0, 0, 2, 1, 1)).narrow(1, 1, 4),
            lambda x: torch.sub(*torch.cat([x, x**2]).tanh().chunk(2)),
            lambda x: torch.einsum("bchw,bdhw->bcd", x, x),
        ),
        IMAGES,
    ),
    "picking by ids": (
        each(
            lambda x, ids: x.gather(2, ids[..., None] % 8),
            lambda x, ids: x[torch.arange(x.shape[0]), ids.argmax(1)],
            lambda x, ids: T.one_hot(ids % 8, 8) * x,
            lambda x, ids: T.pad(x[..., 0], (1, 2)) * ids.ne(0).sum(1, keepdim=True),
        ),
        STEPS,
        IDS,
    ),
    "in place": (each(in_place), STEPS),
    "no gradient": (Written(without_gradient, linear=nn.Linear(6, 6)), VECTORS),
    "parameters": (
        Written(
            lambda m, x: (
                (torch.cat([m.token.expand(x.shape[0], -1, -1), x], 1) + m.places)
                @ m.matrix
                * m.temperature.exp()
            ),
            token=normal(1, 1, 8),
            places=normal(6, 8),
            matrix=normal(8, 3),
            temperature=normal(),
        ),
        STEPS,
    ),
    "computed weights": (
        nn.Sequential(
            parametrizations.weight_norm(nn.Conv2d(4, 4, 3)),
            parametrizations.weight_norm(nn.ConvTranspose2d(4, 6, 2, groups=2)),
            parametrizations.weight_norm(nn.Linear(5, 2)),
        ),
        IMAGES,
    ),
    "bilinear": (nn.Bilinear(6, 6, 2), VECTORS, VECTORS),
    "bags": (
        beside(*(nn.EmbeddingBag(11, 3, mode=m, padding_idx=1) for m in ("sum", "mean", "max"))),
        IDS,
    ),
    "tied head": (tied_head(), IDS),
    "shared": (
        Written(
            lambda m, x: (
                T.conv_transpose2d(m.norm(m.conv(m.norm(m.conv(x)))), m.conv.weight)
                + m.conv.bias.sum(),
                T.linear(m.linear(x), m.linear.weight.T) * m.linear.weight.mean(0),
            ),
            conv=nn.Conv2d(4, 4, 2),
            norm=nn.BatchNorm2d(4),
            linear=nn.Linear(6, 3),
        ),
        IMAGES,
    ),
    "over time": (
        Written(
            lambda m, x: m.body(x.flatten(0, 1)[:, None]).view(x.shape[0], 4, -1),
            body=nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2)),
        ),
        IMAGES,
    ),
    "lstm": (recurrent(nn.LSTM(8, 3, 2, batch_first=True, bidirectional=True, dropout=0.2)), STEPS),
    "gru": (recurrent(nn.GRU(8, 3, batch_first=True), lambda x: x[None, :, 0, :3]), STEPS),
    "rnn": (recurrent(nn.RNN(8, 3, 2, "relu", bias=False, batch_first=True)), STEPS),
    "time first inside": (
        Written(
            lambda m, x: m.block(m.rnn(x.transpose(0, 1))[0]).transpose(0, 1),
            rnn=nn.RNN(8, 4),
            block=nn.TransformerEncoderLayer(4, 2, 8, norm_first=True, activation="gelu"),
        ),
        STEPS,
    ),
    "cells": (
        Written(
            filled_in_a_loop, lstm=nn.LSTMCell(8, 3), gru=nn.GRUCell(3, 3), rnn=nn.RNNCell(3, 3)
        ),
        STEPS,
    ),
    "attention weights": (
        attending(lambda m, x, y: m.a(x, x, x, key_padding_mask=y, attn_mask=CAUSAL < 0)),
        STEPS,
        PADDING,
    ),
    "attention to other widths": (
        attending(lambda m, x, y: m.a(x, y, y)[0], kdim=9, vdim=9, bias=False),
        STEPS,
        SIGNAL,
    ),
    "values apart from keys": (
        attending(
            lambda m, x, y: m.a(x + y, x + y, x, attn_mask=(x @ y.mT).repeat_interleave(2, 0))[0]
        ),
        STEPS,
        STEPS,
    ),
    "attention with extra keys": (
        attending(lambda m, x: m.a(x, x, x)[0], add_bias_kv=True, add_zero_attn=True),
        STEPS,
    ),
    "written attention": (Written(written_attention, qkv=nn.Linear(8, 24)), STEPS),
    "dot product attention": (
        each(
            lambda x, y: T.scaled_dot_product_attention(*[heads(x)] * 3, ~y[:, None, None]),
            lambda x, y: T.scaled_dot_product_attention(x, x, x * 2, x @ x.mT, scale=0.2),
            lambda x, y: T.scaled_dot_product_attention(x[:, :3], x, x[..., :2], is_causal=True),
            lambda x, y: T.scaled_dot_product_attention(
                heads(x), *[heads(x)[:, :1]] * 2, is_causal=True, enable_gqa=True
            ),
        ),
        STEPS,
        PADDING,
    ),
    "transformer": (
        Written(
            lambda m, x, y, z: m.net(
                x, y, tgt_mask=CAUSAL, src_key_padding_mask=z, memory_key_padding_mask=z
            ),
            net=nn.Transformer(8, 2, 1, 1, 16, batch_first=True),
        ),
        STEPS,
        STEPS,
        PADDING,
    ),
}
KEPT = ["classifier", "convolutions", "shapes", "in place", "shared", "tied head", "lstm"]
OTHERS = [name for name in CASES if name != "transformer"]


@pytest.mark.parametrize(
    "name", [*swept(OTHERS, KEPT), pytest.param("transformer", marks=pytest.mark.slow)]
)
def test_values_and_gradients(name):
    module, *given = CASES[name]
    arguments = module.forward.__code__.co_varnames[1:]
    inputs = [normal(*x, seed=i) if isinstance(x, tuple) else x for i, x in enumerate(given)]
    check_import(shaken(module), dict(zip(arguments, inputs, strict=False)))
