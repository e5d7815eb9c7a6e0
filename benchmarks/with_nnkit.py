"""The workloads in nnkit, written the plain way."""

import jax
import numpy as np
import optax

import nnkit as nk
from benchmarks.workloads import RESNET_STAGES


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


def blocks(depth, width, heads, rate):
    attend = nk.layer_norm() >> nk.attention(heads, causal=True) >> nk.dropout(rate)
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


def resnet50():
    def unit(width, size, strides=1):
        conv = nk.conv(width, size, strides=strides, padding=size // 2, use_bias=False)
        return conv >> nk.batch_norm()

    x = nk.input("x") >> unit(64, 7, 2) >> nk.relu() >> nk.max_pool(3, strides=2, padding=1)
    for width, count, first in RESNET_STAGES:
        for index in range(count):
            stride = 1 if index else first
            branch = unit(width, 1) >> nk.relu() >> unit(width, 3, stride) >> nk.relu()
            shortcut = x if index else x >> unit(4 * width, 1, stride)
            x = nk.add(shortcut, x >> branch >> unit(4 * width, 1)) >> nk.relu()
    return x >> nk.global_avg_pool() >> nk.dense(1000)


def options(workload):
    return {
        "loss": "cross_entropy",
        "optimizer": optax.adamw(1e-3) if workload.half else optax.adam(1e-3),
        "precision": "bfloat16" if workload.half else None,
    }


def contestant(workload, fit=False):
    """The number of parameters, and a function that takes some steps and waits for them."""
    model = globals()[workload.model](*workload.options)
    init, step = nk.train_step(model, donate=True, **options(workload))
    x, y = jax.device_put(workload.batch())
    state, data = init(0, x), {}

    def take(steps):
        nonlocal state
        for _ in range(steps):
            state, _ = step(state, x, y)
        jax.block_until_ready(state)

    def epoch(steps):
        if steps not in data:
            data[steps] = tuple(np.concatenate([a] * steps) for a in workload.batch())
        settings = {"state": state.model_state, "batch_size": len(x), "progress": False}
        run = nk.fit(model, data[steps], **settings, **options(workload))
        jax.block_until_ready(run.state)

    return sum(
        leaf.size for leaf in jax.tree.leaves(state.model_state.params)
    ), epoch if fit else take
