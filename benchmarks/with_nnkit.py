"""The workloads in nnkit, written the plain way."""

from functools import lru_cache

import jax
import numpy as np
import optax

import nnkit as nk
from benchmarks.workloads import MOBILE_STAGES, RESNET_STAGES, SMALL_STAGES


def mlp():
    hidden = nk.dense(512) >> nk.relu() >> nk.dropout(0.2)
    return nk.input("x") >> hidden >> hidden >> nk.dense(10)


def convnet():
    x = nk.input("x")
    for width in (32, 64):
        x = x >> nk.conv(width, 3, padding="same") >> nk.relu() >> nk.max_pool(2)
    return x >> nk.flatten() >> nk.dropout(0.5) >> nk.dense(10)


def mobile():
    x = nk.input("x") >> nk.conv(32, 3, padding="same") >> nk.relu()
    for width in (64, 128):
        x = x >> nk.depthwise_conv(3, padding="same") >> nk.relu()
        x = x >> nk.conv(width, 1) >> nk.relu() >> nk.max_pool(2)
    return x >> nk.global_avg_pool() >> nk.dense(10)


def lstm():
    last = nk.lstm(128, return_sequences=False)
    return nk.input("x") >> nk.embedding(2000, 128) >> last >> nk.dense(2)


def blocks(depth, width, heads, rate, causal=True):
    attend = nk.layer_norm() >> nk.attention(heads, causal=causal) >> nk.dropout(rate)
    expand = nk.layer_norm() >> nk.dense(4 * width) >> nk.gelu() >> nk.dense(width)
    block = nk.residual(attend) >> nk.residual(expand >> nk.dropout(rate))
    return nk.repeat(depth, block) >> nk.layer_norm()


def gpt(depth, classes):
    return (
        nk.input("x") >> nk.embedding(512, 128) >> blocks(depth, 128, 4, 0.1) >> nk.dense(classes)
    )


def gpt2():
    x = nk.input("x") >> nk.embedding(50257, 768) >> nk.learned_positions(1024)
    model = x >> blocks(12, 768, 12, 0.0) >> nk.dense(50257, use_bias=False)
    return nk.tie(model, "dense_0/kernel", "embedding_0/table", transpose=True)


def vit():
    patches = nk.input("x") >> nk.conv(192, 4, strides=4) >> nk.reshape((-1, 192))
    x = patches >> nk.learned_positions(64) >> blocks(4, 192, 3, 0.0, causal=False)
    return x >> nk.global_avg_pool() >> nk.dense(10)


def bert(vocabulary, length, depth, width):
    ids = nk.input("x", (None, None), "int32")
    attend = nk.attention(width // 64, dropout=0.1).using(mask=ids >> nk.fn(lambda ids: ids > 0))
    expand = nk.dense(4 * width) >> nk.gelu(approximate=False) >> nk.dense(width)
    drop = nk.dropout(0.1)
    block = nk.residual(attend >> drop) >> nk.layer_norm()
    block = block >> nk.residual(expand >> drop) >> nk.layer_norm()
    x = ids >> nk.embedding(vocabulary, width) >> nk.learned_positions(length) >> nk.layer_norm()
    return (x >> nk.repeat(depth, block))[:, 0] >> nk.dense(2)


def lora():
    return nk.input("x") >> nk.embedding(1000, 512) >> blocks(4, 512, 8, 0.0) >> nk.dense(1000)


def recommender():
    ids = nk.input("x", (None, 2), "int32")
    both = nk.concatenate(*(ids[:, column] >> nk.embedding(200_000, 64) for column in range(2)))
    return both >> nk.dense(256) >> nk.relu() >> nk.dense(5)


def unet():
    def stage(width):
        return nk.repeat(2, nk.conv(width, 3, padding="same") >> nk.group_norm(8) >> nk.silu())

    x = nk.input("x")
    skips = []
    for width in (32, 64):
        skips.append(x >> stage(width))
        x = skips[-1] >> nk.max_pool(2)
    x = x >> stage(128)
    for width in (64, 32):
        larger = x >> nk.conv_transpose(width, 4, strides=2, padding="same")
        x = nk.concatenate(larger, skips.pop()) >> stage(width)
    return x >> nk.conv(4, 1)


def convnext():
    x = nk.input("x")
    for width, patch in ((96, 4), (192, 2)):
        mix = nk.depthwise_conv(7, padding="same") >> nk.layer_norm()
        expand = nk.dense(4 * width) >> nk.gelu(approximate=False) >> nk.dense(width)
        x = x >> nk.conv(width, patch, strides=patch) >> nk.layer_norm()
        x = x >> nk.repeat(3, nk.residual(mix >> expand >> nk.scale()))
    return x >> nk.global_avg_pool() >> nk.layer_norm() >> nk.dense(10)


def unit(width, size, strides=1, groups=1):
    conv = nk.conv(width, size, strides=strides, padding=size // 2, groups=groups, use_bias=False)
    return conv >> nk.batch_norm()


def resnet():
    x = nk.input("x") >> unit(32, 3) >> nk.relu()
    for width, stride in SMALL_STAGES:
        shortcut = x if stride == 1 else x >> unit(width, 1, stride)
        x = (
            nk.add(shortcut, x >> unit(width, 3, stride) >> nk.relu() >> unit(width, 3))
            >> nk.relu()
        )
    return x >> nk.global_avg_pool() >> nk.dense(10)


def resnet50():
    x = nk.input("x") >> unit(64, 7, 2) >> nk.relu() >> nk.max_pool(3, strides=2, padding=1)
    for width, count, first in RESNET_STAGES:
        for index in range(count):
            stride = 1 if index else first
            branch = unit(width, 1) >> nk.relu() >> unit(width, 3, stride) >> nk.relu()
            shortcut = x if index else x >> unit(4 * width, 1, stride)
            x = nk.add(shortcut, x >> branch >> unit(4 * width, 1)) >> nk.relu()
    return x >> nk.global_avg_pool() >> nk.dense(1000)


def mobilenet():
    x, given = nk.input("x") >> unit(32, 3, 2) >> nk.relu6(), 32
    for width, stride in MOBILE_STAGES:
        wide = 4 * given
        branch = unit(wide, 1) >> nk.relu6() >> unit(wide, 3, stride, wide) >> nk.relu6()
        branch = branch >> unit(width, 1)
        x, given = x >> (nk.residual(branch) if width == given else branch), width
    return x >> unit(256, 1) >> nk.relu6() >> nk.global_avg_pool() >> nk.dense(10)


def seq2seq():
    ids = nk.input("x")
    source, target = (ids >> nk.embedding(4000, 256) >> nk.learned_positions(64) for _ in range(2))
    memory = source >> blocks(2, 256, 4, 0.1, causal=False)
    attend = nk.layer_norm() >> nk.attention(4, causal=True) >> nk.dropout(0.1)
    cross = nk.layer_norm() >> nk.attention(4).using(context=memory) >> nk.dropout(0.1)
    expand = nk.layer_norm() >> nk.dense(1024) >> nk.gelu() >> nk.dense(256) >> nk.dropout(0.1)
    block = nk.residual(attend) >> nk.residual(cross) >> nk.residual(expand)
    return target >> nk.repeat(2, block) >> nk.layer_norm() >> nk.dense(4000)


def densenet():
    def normed(width, size):
        conv = nk.conv(width, size, padding="same", use_bias=False)
        return nk.batch_norm() >> nk.relu() >> conv

    x = nk.input("x") >> nk.conv(32, 3, padding="same")
    for width in (64, 96, 128):
        for _ in range(3):
            x = nk.concatenate(x, x >> normed(64, 1) >> normed(16, 3))
        x = x >> normed(width, 1) >> nk.avg_pool(2)
    return x >> nk.global_avg_pool() >> nk.dense(10)


def vgg():
    x = nk.input("x")
    for width in (64, 128, 256):
        x = x >> nk.repeat(2, nk.conv(width, 3, padding="same") >> nk.relu()) >> nk.max_pool(2)
    return x >> nk.flatten() >> nk.dense(256) >> nk.relu() >> nk.dropout(0.5) >> nk.dense(100)


def tagger():
    both_ways = nk.repeat(2, nk.bidirectional(nk.gru(128)))
    return nk.input("x") >> nk.embedding(5000, 96) >> both_ways >> nk.dense(17)


def tcn():
    x = nk.input("x") >> nk.conv(64, 1)
    for dilation in (1, 2, 4, 8, 16, 32):
        conv = nk.conv(64, 5, padding="causal", dilation=dilation)
        x = x >> nk.residual(conv >> nk.relu() >> nk.dropout(0.1))
    return x >> nk.global_avg_pool() >> nk.dense(6)


def mixer():
    swap = nk.fn(lambda x: x.swapaxes(1, 2))
    tokens = nk.layer_norm() >> swap >> nk.dense(128) >> nk.gelu() >> nk.dense(64) >> swap
    channels = nk.layer_norm() >> nk.dense(512) >> nk.gelu() >> nk.dense(128)
    x = nk.input("x") >> nk.conv(128, 8, strides=8) >> nk.reshape((64, 128))
    x = x >> nk.repeat(4, nk.residual(tokens) >> nk.residual(channels))
    return x >> nk.global_avg_pool() >> nk.dense(10)


def tabular():
    branch = nk.batch_norm() >> nk.dense(512) >> nk.relu() >> nk.dropout(0.1) >> nk.dense(256)
    return nk.input("x") >> nk.dense(256) >> nk.repeat(3, nk.residual(branch)) >> nk.dense(7)


def options(workload, precision):
    return {
        "loss": "cross_entropy",
        "optimizer": optax.adamw(1e-3) if workload.half else optax.adam(1e-3),
        "precision": "bfloat16" if workload.half else precision,
    }


def stepping(model, start, workload, settings):
    x, y = jax.device_put(workload.batch())
    init, step = nk.train_step(model, donate=True, **settings)
    state = init(0, x, start=start)

    def take(steps):
        nonlocal state
        for _ in range(steps):
            state, _ = step(state, x, y)
        jax.block_until_ready(state)

    return state.model_state, take


def fitting(model, start, workload, settings):
    """Each turn is a whole call of `fit` on arrays, with all that it does before its first step."""
    x, y = workload.batch()
    start = start or nk.build(model)[0](0, x)

    @lru_cache(1)
    def data(steps):
        return np.concatenate([x] * steps), np.concatenate([y] * steps)

    def take(steps):
        run = nk.fit(model, data(steps), state=start, batch_size=len(x), progress=False, **settings)
        jax.block_until_ready(run.state)

    return start, take


def contestant(workload, fit=False, precision=None):
    """The number of parameters, and a function that takes some steps and waits for them."""
    model, start = globals()[workload.model](*workload.options), None
    if workload.model == "lora":
        adapted = ["*/query_kernel", "*/value_kernel"]
        model, start = nk.models.lora(model, nk.build(model)[0](0, workload.batch()[0]), adapted)
    state, take = (fitting if fit else stepping)(
        model, start, workload, options(workload, precision)
    )
    return sum(leaf.size for leaf in jax.tree.leaves(state.params)), take
