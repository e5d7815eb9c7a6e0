"""`nk.stream`: chunks give what `predict` gives, for built-in layers and for users' own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from nnkit import models
from nnkit.compiler import chunks
from tests.compiler.streams import streamed
from tests.support import (
    close,
    labels,
    no_compilation,
    normal,
    random_like,
    random_state,
    refused,
    same,
)

X = nk.input("x", (None, None, 4))
DATA = normal(3, 9, 4)
IDS = labels(11, 3, 9)
SMALL = {"vocab_size": 11, "width": 8, "heads": 2, "hidden": 8, "max_length": 16}
LLAMA = models.llama(depth=4, kv_heads=1, **SMALL)
CAUSAL = nk.attention(2, causal=True)


def predicted(model, state, x, **options):
    return nk.build(model, **options)[1](state, x)


@nk.layer
def leaky(units, *, name=None):
    def forward(ctx, x):
        drive = ctx.weight("kernel", (x.shape[-1], units), "glorot_uniform").matmul(x)
        decay = ctx.param("decay", (units,), nk.initializers.full(0.999), dtype="float32")
        h = ctx.cache("h", jnp.zeros((x.shape[0], units)))
        drive = drive.swapaxes(0, 1).astype(h.dtype)
        h, ys = jax.lax.scan(lambda h, u: (decay[None] * h + u,) * 2, h, drive)
        ctx.update("h", h)
        return ys.swapaxes(0, 1)

    return forward


@nk.layer
def own(forward, *, name=None):
    return forward


def running_mean(ctx, x):
    """It reads the mask, so it gets padded chunks whole."""
    if ctx.time_mask is not None:
        x = jnp.where(ctx.time_mask[..., None], x, 0)
    totals = ctx.cache("total", jnp.zeros_like(x[:, 0]))[:, None] + x.cumsum(1)
    ctx.update("total", totals[:, -1])
    return totals / (ctx.positions[..., None] + 1).astype(x.dtype)


def counting(ctx, x):
    """Any padding that it saw would count."""
    before = ctx.cache("seen", {"count": jnp.zeros(len(x), jnp.int32)})["count"]
    ctx.update("seen", {"count": before + x.shape[1]})
    return x + (before[:, None] + jnp.arange(x.shape[1])[None])[..., None].astype(x.dtype)


def differences(ctx, x):
    before = jnp.concatenate([ctx.cache("last", x[:, :1]), x[:, :-1]], axis=1)
    ctx.update("last", x[:, -1:])
    return x - before


def alibi(ctx, x):
    keys = jnp.arange(ctx.max_length or x.shape[1])[None, None, None]
    return -jnp.abs(ctx.positions[:, None, :, None] - keys).astype(x.dtype)


def block(ctx, x):
    x += ctx.call(nk.layer_norm() >> CAUSAL, x, name="attention")
    return jnp.tanh(ctx.call(nk.gru(4), ctx.call(nk.gru(4), x, name="gru"), name="gru"))


def shift_then_call(ctx, x):
    return ctx.call(nk.lstm(3) >> nk.learned_positions(9), differences(ctx, x), name="inner")


def own_convolution(ctx, x):
    x = jnp.concatenate([ctx.cache("past", jnp.zeros((len(x), 2, 4))), x], axis=1)
    ctx.update("past", x[:, -2:])
    return ctx.call(nk.conv(3, 3), x, name="conv")


def cell(state, x):
    h = nk.concatenate(state[0], x) >> nk.dense(3) >> nk.tanh()
    return (h, nk.add(state[1], h)), nk.add(h, state[1])


POSITIVE = X >> nk.fn(lambda x: x[..., 0] > 0)
BIAS = X >> nk.relative_position_bias(2, buckets=4, max_distance=5, causal=True)
STREAMS = {
    "leaky": leaky(5) >> nk.dense(2),
    "running mean": own(running_mean),
    "counting": own(counting),
    "initial value from the input": own(differences),
    "constant from the input": own(lambda ctx, x: x - ctx.cache("first", x[:, :1])),
    "positions": own(lambda ctx, x: x * ctx.positions[..., None].astype(x.dtype)),
    "bias of one's own": CAUSAL.using(bias=X >> own(alibi)),
    "calls": own(block),
    "cache and calls": own(shift_then_call),
    "call on the past": own(own_convolution),
    "shared": nk.repeat(2, nk.shared(nk.remat(nk.gru(4) >> CAUSAL))),
    "loop": nk.repeat(4, leaky(4) >> own(differences) >> nk.residual(CAUSAL) >> nk.tanh()),
    "scan": nk.scan(cell, state_size=(3, 3)).using(mask=POSITIVE),
    "window": nk.attention(2, causal=True, window=2, rope=True).using(mask=POSITIVE, bias=BIAS),
    "convolutions": nk.separable_conv(4, 3, padding="causal", dilation=2, activation=nk.prelu())
    >> nk.conv(3, 1)
    >> nk.depthwise_conv(2, padding="causal", activation=jnp.sin),
    "outputs": lambda x: {"a": x >> nk.rnn(2), "b": (x, nk.lstm(2, return_state=True)(x)[0])},
}


@pytest.mark.parametrize("name", STREAMS)
def test_chunks_of_unequal_lengths_equal_predict(name):
    model = X >> STREAMS[name]
    state = random_state(model, DATA)
    close(streamed(model, state, DATA, max_length=9), predicted(model, state, DATA), 1e-4)


def test_attention_reads_the_filled_blocks_of_its_cache(monkeypatch):
    monkeypatch.setattr(chunks, "BLOCK", 3)
    model = X >> nk.attention(2, causal=True, kv_heads=1).using(bias=BIAS, mask=POSITIVE) >> CAUSAL
    state = random_state(model, DATA)
    got = streamed(model, state, DATA, widths=(2,), max_length=13)
    close(got, predicted(model, state, DATA))
    init_cache, extend = nk.stream(model)

    def gradient(run):
        return jax.grad(lambda params: jnp.sin(run(state.replace(params=params))).sum())(
            state.params
        )

    in_blocks = gradient(lambda state: extend(state, init_cache(state, len(DATA), 13), DATA)[0])
    close(in_blocks, gradient(lambda state: nk.build(model)[1](state, DATA)), 1e-4)


def test_an_encoder_runs_in_init_cache_and_rows_can_be_picked_forked_and_joined():
    model = models.t5(vocab_size=11, width=8, depth=4, heads=2, head_size=4, hidden=8)
    inputs = {"source": labels(11, 3, 5), "source_mask": np.arange(5) < [[5], [2], [4]]}
    state = random_state(model)
    expected = predicted(model, state, {"ids": IDS, **inputs})
    init_cache, extend = nk.stream(model)
    with refused("encoder.*give those that are not in inputs="):
        init_cache(state, 3, 9)
    _, early = extend(state, init_cache(state, 3, 9, inputs), IDS[:, :2])
    _, late = extend(state, early, IDS[:, 2:4])
    assert {len(leaf) for leaf in jax.tree.leaves(late)} == {3}
    cache = jax.tree.map(lambda a, b: jnp.concatenate([a[2:], b[2:], b[:1]]), early, late)
    y, _ = extend(state, cache, np.stack([IDS[2, 2:4], IDS[2, 4:6], IDS[0, 4:6]]))
    close(y, np.stack([expected[2, 2:4], expected[2, 4:6], expected[0, 4:6]]), 1e-4)


@pytest.mark.parametrize("name", ["loop", "window", "scan"])
def test_gradients_pass_through_the_cache(name):
    model = X >> STREAMS[name]
    state, lengths = random_state(model, DATA), np.array([3, 3, 3])
    init_cache, extend = nk.stream(model)
    predict = nk.build(model)[1]

    def in_chunks(state, x):
        def step(cache, chunk):
            padded = jnp.pad(chunk, [(0, 0), (0, 1), (0, 0)], constant_values=np.nan)
            y, cache = extend(state, cache, padded, lengths)
            return cache, jnp.sin(y).sum()

        chunks = jnp.stack(jnp.split(x, 3, axis=1))
        return jax.lax.scan(step, init_cache(state, 3, 9), chunks)[1].sum()

    expected = jax.grad(lambda *args: jnp.sin(predict(*args)).sum(), (0, 1))(state, DATA)
    close(jax.jit(jax.grad(in_chunks, (0, 1)))(state, DATA), expected, 2e-4)


def test_a_precision_keeps_caches_narrow_and_a_parameter_in_its_dtype():
    model = X >> leaky(4) >> nk.dense(4) >> CAUSAL
    state = nk.build(model)[0](0, DATA)
    exact = predicted(model, state, DATA)
    rounding = np.abs(predicted(model, state, DATA, precision="bfloat16") - exact).max()
    got = streamed(model, state, DATA, precision="bfloat16", max_length=9)
    assert got.dtype == np.float32 and 0 < np.abs(got - exact).max() < 3 * rounding
    cache = nk.stream(LLAMA, "bfloat16")[0](random_state(LLAMA), 1, 4)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(cache.layers)} == {"bfloat16"}


def test_formats_of_weights_stream():
    model, state = models.spectral_norm(LLAMA, random_state(LLAMA), "*/mlp")
    model, state = models.lora(*models.quantize(model, state, "*/attention"), "*", rank=2, alpha=1)
    state = state.replace(params=random_like(state.params, scale=0.3))
    close(streamed(model, state, IDS, (4,), max_length=9), predicted(model, state, IDS), 1e-4)


def test_a_window_needs_no_max_length_and_its_cache_does_not_grow():
    model = X >> nk.attention(2, causal=True, window=3)
    state = random_state(model, DATA)
    close(streamed(model, state, DATA, widths=(7, 1)), predicted(model, state, DATA))
    cache = nk.stream(model)[0](state, 1, 1000)
    assert sum(leaf.size for leaf in jax.tree.leaves(cache.layers)) == 2 * 3 * 4


def test_a_nan_reaches_only_the_positions_that_see_it():
    model, x = X >> nk.attention(2, causal=True, window=2), DATA.copy()
    x[0, 4] = np.nan
    got = streamed(model, random_state(model, DATA), x, widths=(4,))
    assert np.argwhere(np.isnan(got).any(2)).tolist() == [[0, 4], [0, 5]]


def test_an_input_without_a_declared_shape_and_chunks_of_no_position():
    model = nk.input("x") >> leaky(2)
    state = random_state(model, DATA)
    close(streamed(model, state, DATA, widths=(0, 4)), predicted(model, state, DATA))


def test_an_equal_model_and_a_later_chunk_compile_nothing():
    state = random_state(LLAMA)
    init_cache, extend = nk.stream(LLAMA)
    _, cache = extend(state, init_cache(state, 3, 9), IDS[:, :1])
    with no_compilation():
        nk.stream(models.llama(depth=4, kv_heads=1, **SMALL))[1](state, cache, IDS[:, 1:2])


def leaks(ctx, x):
    return ctx.call(nk.gru(4), x, name="gru") - x.mean(1, keepdims=True)


REFUSED = {
    "attention_0": nk.attention(2),
    "bidirectional_0": nk.bidirectional(nk.gru(2)),
    "global_avg_pool_0": nk.gru(2) >> nk.global_avg_pool(),
    "gru_0.*no value for each position": nk.gru(2, return_sequences=False),
    "lstm_0.*is an output": nk.lstm(2, return_state=True),
    "index_": lambda x: nk.gru(4)(x, initial_state=nk.gru(4, return_state=True)(x)[1]),
    "conv_0.*mix": nk.conv(2, 2, padding="causal", strides=2),
    "cond_0": nk.cond(nk.constant(True), nk.gru(4), nk.tanh()),
    "scan_0.*reads more": lambda xs: nk.scan(lambda h, x: nk.add(h, xs[:, 0]))(xs),
    "own_0.*mix": own(leaks),
    "own_0.*mix ": own(lambda ctx, x: ctx.call(nk.gru(4), x[:, ::-1], name="gru")),
    "own_0.*mix p": own(lambda ctx, x: ctx.call(nk.attention(2), x, name="attention")),
    "own_0.*grows": own(lambda ctx, x: ctx.cache("all", x)),
    "own_0.*batch of 2 first": own(lambda ctx, x: x + ctx.cache("c", jnp.zeros((1, 1, 4)))),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_model_that_cannot_stream_names_the_layer(message):
    model = X >> REFUSED[message]
    with refused(f"cannot stream.*{message}"):
        nk.stream(model)[0](random_state(model, DATA), 2, 9)


def test_a_chunk_past_max_length_raises_or_gives_nan():
    state = random_state(LLAMA)
    init_cache, extend = nk.stream(LLAMA)
    cache = init_cache(state, 3, 6)
    with refused("7 positions, but max_length is 6"):
        extend(state, cache, IDS, [2, 7, 6])
    y, _ = jax.jit(extend)(state, cache, IDS, np.array([2, 7, 10]))
    same(np.isnan(y).any(2), np.array([[0] * 9, [0] * 6 + [1, 0, 0], [1] * 9], bool))
    close(y[1, :6], predicted(LLAMA, state, IDS)[1, :6], 1e-4)
    with refused("The cache needs .* GB", MemoryError):
        nk.stream(X >> CAUSAL)[0](random_state(X >> CAUSAL), 10_000, 10**9)
    with refused("attention.*give init_cache a max_length"):
        init_cache(state, 3)
    model = X >> nk.learned_positions(8)
    state, (init_cache, extend) = random_state(model, DATA[:, :8]), nk.stream(model)
    with refused("9 positions, but the model's own max_length is 8"):
        extend(state, init_cache(state, 3), DATA)


def test_left_padding_is_refused_at_the_start_of_a_stream_alone():
    ids = nk.input("ids", (None, None))
    attend = CAUSAL.using(mask=ids >> nk.fn(lambda ids: ids != 0))
    model = ids >> nk.embedding(11, 4) >> nk.learned_positions(8) >> attend
    state, (init_cache, extend) = random_state(model), nk.stream(model)
    with refused("padding at the start"):
        extend(state, init_cache(state, 1, 8), [[0, 3]])
    y, _ = extend(state, extend(state, init_cache(state, 1, 8), [[1, 2]])[1], [[0, 3]])
    close(y, predicted(model, state, [[1, 2, 0, 3]])[:, 2:])


def test_bad_arguments():
    model = nk.input("ids") >> nk.embedding(11, 4) >> nk.gru(4)
    state = random_state(model, IDS)
    init_cache, extend = nk.stream(model)
    cache = init_cache(state, 3)
    other = nk.stream(nk.input("ids") >> nk.embedding(11, 4) >> nk.rnn(4, name="gru_0"))[1]
    for function in (other, nk.stream(model, "bfloat16")[1]):
        with refused("cache is of another model"):
            function(state, cache, IDS)
    for arguments, message in [
        ((cache, IDS[:2]), "batch of 2, but the cache has 3 rows"),
        ((cache, IDS[:, 0]), r"\(batch, time, ...\)"),
        ((cache, IDS, [1, 2]), "3 integers"),
        ((cache, IDS, [1.0, 2, 3]), "3 integers"),
        ((cache, IDS, [1, 2, 10]), "0 to 9"),
        ((cache, IDS + 11), "id "),
        ((cache, {"x": IDS}), "next chunk of 'ids'"),
    ]:
        with refused(message):
            extend(state, *arguments)
    with refused("must come from init_cache", TypeError):
        extend(state, (IDS, cache), IDS)
    with refused("does not know.*gru_0"):
        nk.stream(nk.input("ids") >> nk.embedding(11, 4))[0](state, 3)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda ctx, x: ctx.update("h", x), "ctx.buffer or ctx.cache before"),
        (lambda ctx, x: [ctx.cache("h", x[:, 0]), ctx.update("h", x)], r"'h' is float32\[3, 4\]"),
        (lambda ctx, x: [ctx.cache("h", x), ctx.update("h", x, at=x)], "at= must be"),
        (lambda ctx, x: [ctx.cache("h", x), ctx.cache("h", x)], "twice"),
        (lambda ctx, x: ctx.weight("w", (4,), "ones"), "For a vector, use ctx.param"),
    ],
)
def test_a_layer_that_misuses_its_ctx_is_told_outside_a_stream_too(forward, message):
    with refused(f"own_0.*{message}"):
        nk.build(X >> own(forward))[0](0, DATA)


@pytest.mark.filterwarnings("error")
def test_generate_streams_a_layer_of_ones_own():
    model = nk.input("ids") >> nk.embedding(11, 4) >> leaky(4) >> own(differences) >> nk.dense(11)
    state = random_state(model, IDS)
    rows = models.generate(model, state, [[1, 2, 3], [4]], 5)
    for row, start in zip(rows, (3, 1), strict=True):
        same(predicted(model, state, row[None])[0, start - 1 : -1].argmax(1), row[start:])
