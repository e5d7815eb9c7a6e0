"""The workloads in Flax, under one `jax.jit` with donated buffers."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.workloads import RESNET_STAGES, SMALL_STAGES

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


def expand(x, dtype=None, approximate=True):
    hidden = nn.gelu(nn.Dense(4 * x.shape[-1], dtype=dtype)(x), approximate)
    return nn.Dense(x.shape[-1], dtype=dtype)(hidden)


def blocks(x, depth, heads, rate, dtype=None, attention=nn.dot_product_attention, causal=True):
    mask = nn.make_causal_mask(x[..., 0], dtype=bool) if causal else None
    norm = partial(nn.LayerNorm, dtype=dtype)
    for _ in range(depth):
        attend = nn.MultiHeadDotProductAttention(heads, dtype=dtype, attention_fn=attention)
        x += dropout(attend(norm()(x), mask=mask), rate)
        x += dropout(expand(norm()(x), dtype), rate)
    return norm()(x)


def gpt(x, depth, classes):
    return nn.Dense(classes)(blocks(nn.Embed(512, 128)(x), depth, 4, 0.1))


def gpt2(x, attention=nn.dot_product_attention):
    table = nn.Embed(50257, 768, dtype=HALF)
    x = table(x) + nn.Embed(1024, 768, dtype=HALF)(jnp.arange(x.shape[1]))
    return table.attend(blocks(x, 12, 12, 0.0, HALF, attention))


def vit(x):
    x = nn.Conv(192, (4, 4), 4)(x).reshape(len(x), -1, 192) + nn.Embed(64, 192)(jnp.arange(64))
    return nn.Dense(10)(blocks(x, 4, 3, 0.0, causal=False).mean(1))


def bert(ids, vocabulary, length, depth, width):
    dtype = HALF if jax.default_backend() == "gpu" else None
    norm = partial(nn.LayerNorm, dtype=dtype)
    x = norm()(nn.Embed(vocabulary, width)(ids) + nn.Embed(length, width)(jnp.arange(length)))
    for _ in range(depth):
        attend = nn.MultiHeadDotProductAttention(
            width // 64, dtype=dtype, dropout_rate=0.1, broadcast_dropout=False, deterministic=False
        )
        x = norm()(x + dropout(attend(x, mask=(ids > 0)[:, None, None]), 0.1))
        x = norm()(x + dropout(expand(x, dtype, approximate=False), 0.1))
    return nn.Dense(2, dtype=dtype)(x[:, 0])


def lora(ids):
    def adapter(x, name):
        thin = nn.Dense(8, use_bias=False, name=f"adapter_down_{name}")(x)
        return 2 * nn.Dense(512, use_bias=False, name=f"adapter_up_{name}")(thin)

    x = nn.Embed(1000, 512)(ids)
    for block in range(4):
        h = nn.LayerNorm()(x)
        query = nn.Dense(512)(h) + adapter(h, f"query_{block}")
        value = nn.Dense(512)(h) + adapter(h, f"value_{block}")
        heads = (a.reshape(*ids.shape, 8, 64) for a in (query, nn.Dense(512)(h), value))
        x += nn.Dense(512)(jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape))
        x += expand(nn.LayerNorm()(x))
    return nn.Dense(1000)(nn.LayerNorm()(x))


def recommender(ids):
    both = jnp.hstack([nn.Embed(200_000, 64)(column) for column in ids.T])
    return nn.Dense(5)(nn.relu(nn.Dense(256)(both)))


def unet(x):
    def stage(x, width):
        for _ in range(2):
            x = nn.silu(nn.GroupNorm(8)(nn.Conv(width, (3, 3))(x)))
        return x

    skips = []
    for width in (32, 64):
        skips.append(stage(x, width))
        x = pool(skips[-1])
    x = stage(x, 128)
    for width in (64, 32):
        larger = nn.ConvTranspose(width, (4, 4), (2, 2))(x)
        x = stage(jnp.concatenate([larger, skips.pop()], -1), width)
    return nn.Conv(4, (1, 1))(x)


def convnext(x):
    for width, patch in ((96, 4), (192, 2)):
        x = nn.LayerNorm()(nn.Conv(width, (patch, patch), patch)(x))
        for _ in range(3):
            mixed = nn.LayerNorm()(nn.Conv(width, (7, 7), feature_group_count=width)(x))
            x += expand(mixed, approximate=False) * nn.Embed(1, width).embedding
    return nn.Dense(10)(nn.LayerNorm()(x.mean((1, 2))))


def normed_conv(x, width, size, stride=1, dtype=None):
    x = nn.Conv(width, (size, size), stride, size // 2, use_bias=False, dtype=dtype)(x)
    return nn.BatchNorm(use_running_average=False, momentum=0.9, dtype=dtype)(x)


def resnet(x):
    x = nn.relu(normed_conv(x, 32, 3))
    for width, stride in SMALL_STAGES:
        shortcut = x if stride == 1 else normed_conv(x, width, 1, stride)
        x = nn.relu(shortcut + normed_conv(nn.relu(normed_conv(x, width, 3, stride)), width, 3))
    return nn.Dense(10)(x.mean((1, 2)))


def resnet50(x):
    unit = partial(normed_conv, dtype=HALF)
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
    frozen = {}
    if workload.model == "lora":
        frozen = {name: params.pop(name) for name in list(params) if "adapter" not in name}
    state = params, others, optimizer.init(params), jax.random.key(1)

    @partial(jax.jit, donate_argnums=0)
    def step(state, frozen, x, y):
        params, others, moments, key = state
        key, dropout_key = jax.random.split(key)

        def loss(params):
            variables = {"params": params | frozen, **others}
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
            state, _ = step(state, frozen, x, y)
        jax.block_until_ready(state)

    return sum(leaf.size for leaf in jax.tree.leaves(params)), take
