"""The workloads in Flax, under one `jax.jit` with donated buffers."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.workloads import RESNET_STAGES

HALF = jnp.bfloat16


def dropout(x, rate):
    return nn.Dropout(rate, deterministic=False)(x)


def pool(x):
    return nn.max_pool(x, (2, 2), (2, 2))


def mlp(x):
    for _ in range(2):
        x = dropout(nn.relu(nn.Dense(512)(x)), 0.2)
    return nn.Dense(10)(x)


def convnet(x):
    for width in (32, 64):
        x = pool(nn.relu(nn.Conv(width, (3, 3))(x)))
    return nn.Dense(10)(dropout(x.reshape(len(x), -1), 0.5))


def mobile(x):
    x = nn.relu(nn.Conv(32, (3, 3))(x))
    for width in (64, 128):
        x = nn.relu(nn.Conv(x.shape[-1], (3, 3), feature_group_count=x.shape[-1])(x))
        x = pool(nn.relu(nn.Conv(width, (1, 1))(x)))
    return nn.Dense(10)(x.mean((1, 2)))


def lstm(x):
    return nn.Dense(2)(nn.RNN(nn.OptimizedLSTMCell(128))(nn.Embed(2000, 128)(x))[:, -1])


def cudnn_attention(query, key, value, **_):
    return jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation="cudnn")


def blocks(x, depth, heads, rate, dtype=None, attention=nn.dot_product_attention):
    width, mask = x.shape[-1], nn.make_causal_mask(x[..., 0], dtype=bool)
    norm, dense = partial(nn.LayerNorm, dtype=dtype), partial(nn.Dense, dtype=dtype)
    for _ in range(depth):
        attend = nn.MultiHeadDotProductAttention(heads, dtype=dtype, attention_fn=attention)
        x += dropout(attend(norm()(x), mask=mask), rate)
        x += dropout(dense(width)(nn.gelu(dense(4 * width)(norm()(x)))), rate)
    return norm()(x)


def gpt(x, depth, classes):
    return nn.Dense(classes)(blocks(nn.Embed(512, 128)(x), depth, 4, 0.1))


def gpt2(x, attention=nn.dot_product_attention):
    table = nn.Embed(50257, 768, dtype=HALF)
    x = table(x) + nn.Embed(1024, 768, dtype=HALF)(jnp.arange(x.shape[1]))
    return table.attend(blocks(x, 12, 12, 0.0, HALF, attention))


def resnet50(x):
    def unit(x, width, size, stride=1):
        x = nn.Conv(width, (size, size), stride, size // 2, use_bias=False, dtype=HALF)(x)
        return nn.BatchNorm(use_running_average=False, momentum=0.9, dtype=HALF)(x)

    x = nn.max_pool(nn.relu(unit(x, 64, 7, 2)), (3, 3), (2, 2), [(1, 1)] * 2)
    for width, count, first in RESNET_STAGES:
        for index in range(count):
            stride = 1 if index else first
            branch = nn.relu(unit(nn.relu(unit(x, width, 1)), width, 3, stride))
            x = nn.relu(
                (x if index else unit(x, 4 * width, 1, stride)) + unit(branch, 4 * width, 1)
            )
    return nn.Dense(1000, dtype=HALF)(x.mean((1, 2)))


def contestant(workload, cudnn=False):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return globals()[workload.model](x, *workload.options, *[cudnn_attention] * cudnn)

    model, optimizer = Model(), optax.adamw(1e-3) if workload.half else optax.adam(1e-3)
    x, y = jax.device_put(workload.batch())
    others = jax.jit(model.init)(jax.random.key(0), x)
    params = others.pop("params")
    state = params, others, optimizer.init(params), jax.random.key(1)

    @partial(jax.jit, donate_argnums=0)
    def step(state, x, y):
        params, others, moments, key = state
        key, dropout_key = jax.random.split(key)

        def loss(params):
            variables = {"params": params, **others}
            logits, new = model.apply(
                variables, x, rngs={"dropout": dropout_key}, mutable=list(others)
            )
            costs = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), y)
            return costs.mean(), new

        (value, others), gradient = jax.value_and_grad(loss, has_aux=True)(params)
        updates, moments = optimizer.update(gradient, moments, params)
        return (optax.apply_updates(params, updates), others, moments, key), value

    def take(steps):
        nonlocal state
        for _ in range(steps):
            state, _ = step(state, x, y)
        jax.block_until_ready(state)

    return sum(leaf.size for leaf in jax.tree.leaves(params)), take
