"""Decoding with a cache equals running the whole model again for each token."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from nnkit import models
from nnkit.generation import decoding
from nnkit.models import generate
from tests.support import close, differ, no_compilation, random_state, refused, same

SMALL = {"vocab_size": 31, "width": 16, "depth": 2, "heads": 4, "hidden": 16, "max_length": 40}
GPT = models.gpt2(**SMALL)
STATE = random_state(GPT)
EMBEDDED = nk.input("tokens") >> nk.embedding(31, 16)
CUSTOM = (
    EMBEDDED
    >> nk.fn(lambda x: x * 4)
    >> nk.sinusoidal_positions()
    >> nk.repeat(2, nk.shared(nk.remat(nk.residual(nk.attention(2, causal=True)))))
    >> (lambda x: nk.multiply(*nk.split(x, 2)))
    >> nk.dense(31)
    >> nk.softmax()
)


@nk.layer
def penalized(*, name=None):
    def forward(ctx, x):
        ctx.add_loss("size", jnp.square(x).sum())
        return x * jnp.broadcast_to(ctx.param("gain", x.shape[-1:], "ones"), x.shape)

    return forward


def by_host(x):
    return jax.pure_callback(np.tanh, x, x)


@nk.layer(positionwise=True)
def promised(*, name=None):
    return lambda ctx, x: by_host(x)


RECURRENT = (
    EMBEDDED
    >> nk.conv(8, 3, padding="causal", dilation=2, activation="tanh")
    >> nk.residual(nk.depthwise_conv(2, padding="causal"))
    >> nk.residual(nk.lstm(8) >> nk.gru(8))
    >> nk.scan(lambda h, x: nk.add(h >> nk.dense(8), x) >> nk.tanh())
    >> penalized()
    >> promised()
    >> nk.layer_norm()
    >> nk.dense(31)
)
PROMPTS = [[3, 1, 4, 1, 5], [9], [2, 6, 5]]


@cache
def predict_of(model):
    return nk.build(model)[1]


def uncached(model, state, prompt, count):
    predict, ids = predict_of(model), np.zeros((1, 16), int)
    ids[0, : len(prompt)] = prompt
    for at in range(len(prompt), len(prompt) + count):
        ids[0, at] = np.asarray(predict(state, ids))[0, at - 1].argmax()
    return ids[0, : len(prompt) + count]


@pytest.mark.parametrize(
    "model",
    [GPT, models.llama(kv_heads=2, **SMALL), CUSTOM, RECURRENT],
    ids=["gpt2", "llama", "custom", "recurrent"],
)
def test_cached_equals_uncached_for_unequal_prompts(model):
    state = random_state(model, np.zeros((1, 2), int))
    expected = [uncached(model, state, prompt, 10) for prompt in PROMPTS]
    same(generate(model, state, PROMPTS, 10), expected)
    assert len({token for row in expected for token in row[-10:]}) > 2


@pytest.mark.parametrize("model", [GPT, RECURRENT], ids=["gpt2", "recurrent"])
def test_a_long_prompt_is_read_in_chunks(model, monkeypatch):
    monkeypatch.setattr(decoding, "PREFILL_CHUNK", 3)
    state = random_state(model, np.zeros((1, 2), int))
    prompts = [[3, 1, 4, 1, 5, 9, 2, 6], [9], [2, 6, 5, 3]]
    expected = [uncached(model, state, prompt, 6) for prompt in prompts]
    same(generate(model, state, prompts, 6), expected)


def test_forms_stopping_and_streaming():
    whole = uncached(GPT, STATE, PROMPTS[0], 8)
    same(generate(GPT, STATE, PROMPTS[0], 0), PROMPTS[0])
    streamed = []
    same(generate(GPT, STATE, np.array(PROMPTS[:1]), 8, stream=streamed.append), whole[None])
    same(np.concatenate(streamed), whole[5:])
    stop = int(whole[8])
    end = 6 + list(whole[5:]).index(stop)
    with no_compilation():
        same(generate(GPT, STATE, PROMPTS[0], 20, stop_token=stop), whole[:end])
    other = uncached(GPT, STATE, [7] * 5, 8)
    both = generate(GPT, STATE, np.array([PROMPTS[0], [7] * 5]), 8, stop_token=[stop])
    same(both[0], [*whole[:end], *[stop] * (both.shape[1] - end)])
    same(both[1, :6], other[:6])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [4, 3, 2, 1]),
        ({"temperature": 0.5}, [16, 9, 4, 1]),
        ({"top_k": 2}, [4, 3, 0, 0]),
        ({"top_p": 0.75}, [4, 3, 2, 0]),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"temperature": 1e-40}, [1, 0, 0, 0]),
        ({"temperature": 1e60}, [1, 1, 1, 1]),
    ],
)
def test_sampling_follows_its_distribution(options, weights):
    model = nk.input("ids") >> nk.embedding(4, 4)
    state = nk.ModelState({"embedding_0": {"table": np.log(np.float32([[4, 3, 2, 1]] * 4))}})
    drawn = generate(model, state, np.zeros((500, 1), int), 20, key=1, **options)[:, 1:]
    close(
        np.bincount(drawn.ravel(), minlength=4) / drawn.size,
        np.divide(weights, sum(weights)),
        0.015,
    )
    assert (np.bincount(drawn.ravel(), minlength=4) > 0).tolist() == [w > 0 for w in weights]


def test_weights_that_start_at_zero_decide_nothing():
    model = EMBEDDED >> nk.residual(nk.conv(16, 2, padding="causal")) >> nk.dense(31)
    trained = random_state(model, np.zeros((1, 2), int))
    zeros = jax.tree.map(np.zeros_like, trained.params["conv_0"])
    fresh = trained.replace(params=trained.params | {"conv_0": zeros})
    tokens = [generate(model, state, PROMPTS[0], 6) for state in (fresh, trained)]
    same(tokens, [uncached(model, state, PROMPTS[0], 6) for state in (fresh, trained)])
    assert differ(*tokens)


SEQUENCE = nk.input("tokens") >> nk.embedding(5, 4)


@pytest.mark.parametrize(
    ("fragment", "message"),
    [
        (nk.attention(2), "attention_0.*mix positions"),
        (lambda x: nk.attention(2, causal=True)(x, context=x >> nk.relu()), "attention_0"),
        (lambda x: nk.attention(2)(x, context=x >> nk.relu()), "attention_0.*second input"),
        (nk.conv(4, 3, padding="same"), "conv_0.*mix positions"),
        (nk.conv(4, 2, padding="causal", activation=lambda x: x.cumsum(1)), "conv_0"),
        (nk.group_norm(2), "group_norm_0"),
        (nk.fn(by_host), "fn_0.*positionwise=True"),
        (nk.fn(lambda x: x / x.shape[1]), "fn_0.*depend on them"),
        (lambda xs: nk.scan(lambda h, x: nk.add(h, xs >> nk.max(1)))(xs), "scan_0.*reads more"),
    ],
)
def test_a_layer_without_a_cache_is_named(fragment, message):
    model = SEQUENCE >> fragment
    with pytest.warns(UserWarning, match=message):
        same(generate(model, random_state(model, np.zeros((1, 4), int)), [1, 2], 0), [1, 2])


def test_without_a_cache_the_tokens_are_those_of_a_plain_loop():
    model = SEQUENCE >> nk.fn(lambda x: x - 2 * x.mean(1, keepdims=True))
    state = random_state(model, np.zeros((1, 4), int))
    table = state.params["embedding_0"]["table"]
    rows = [[1, 4], [0, 3, 2], [2, 2], [3]]
    with pytest.warns(UserWarning, match="fn_0"):
        generated = generate(model, state, rows, 3)
    for row in rows * 3:
        row.append((table[row[-1]] - 2 * table[row].mean(0)).argmax())
    same(generated, list(map(np.array, rows)))


def test_a_declared_length_does_not_bind_the_cache():
    body = nk.embedding(31, 16) >> nk.learned_positions(16) >> nk.attention(2, causal=True)
    model = nk.input("ids", (None, 16)) >> body >> nk.dense(31)
    state = random_state(model)
    same(generate(model, state, [3, 1], 5), uncached(model, state, [3, 1], 5))


def test_a_model_without_logits_for_each_position_is_refused():
    model = SEQUENCE >> nk.global_avg_pool()
    with refused(r"\(batch, time, vocabulary\)"):
        generate(model, random_state(model, np.zeros((1, 4), int)), [1, 2])


def test_bad_requests():
    assert len(generate(GPT, STATE, [1] * 35, 5)) == 40
    for model in (GPT, models.llama(**SMALL)):
        with refused("make 41.*context holds 40"):
            generate(model, random_state(model), [1] * 35, 6)
    with refused("id 31", IndexError):
        generate(GPT, STATE, [31])
    with refused("needs a key"):
        generate(GPT, STATE, [1], top_k=3)
    for ids in ([], [[1], []], [0.5]):
        with refused("at least one integer id"):
            generate(GPT, STATE, ids)
