"""Decoding with a cache equals running the whole model again for each token."""

import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from nnkit import models
from nnkit.models import generate
from tests.support import close, no_compilation, random_state, refused, same

SMALL = {"vocab_size": 31, "width": 16, "depth": 2, "heads": 4, "hidden": 16, "max_length": 40}
GPT = models.gpt2(**SMALL)
STATE = random_state(GPT)
EMBEDDED = nk.input("tokens") >> nk.embedding(31, 16)
OWN = (
    EMBEDDED
    >> nk.fn(lambda x: x * 4)
    >> nk.sinusoidal_positions()
    >> nk.repeat(2, nk.shared(nk.remat(nk.residual(nk.attention(2, causal=True)))))
    >> (lambda x: nk.multiply(*nk.split(x, 2)))
    >> nk.dense(31)
    >> nk.softmax()
)
PROMPTS = [[3, 1, 4, 1, 5], [9], [2, 6, 5]]


def uncached(model, state, prompt, count):
    predict, ids = nk.build(model)[1], np.zeros((1, 16), int)
    ids[0, : len(prompt)] = prompt
    for at in range(len(prompt), len(prompt) + count):
        ids[0, at] = np.asarray(predict(state, ids))[0, at - 1].argmax()
    return ids[0, : len(prompt) + count]


@pytest.mark.parametrize(
    "model", [GPT, models.llama(kv_heads=2, **SMALL), OWN], ids=["gpt2", "llama", "own"]
)
def test_cached_equals_uncached_for_unequal_prompts(model):
    state = random_state(model, np.zeros((1, 2), int))
    expected = [uncached(model, state, prompt, 10) for prompt in PROMPTS]
    same(generate(model, state, PROMPTS, 10), expected)
    assert len({token for row in expected for token in row[-10:]}) > 2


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


@pytest.mark.parametrize(
    ("fragment", "message"),
    [
        (nk.attention(2), "not causal"),
        (lambda x: nk.attention(2, causal=True)(x, context=x >> nk.relu()), "has a context"),
        (nk.lstm(4), "lstm_0.*mixes positions"),
        (nk.conv(4, 2, padding="causal"), "conv_0.*mixes positions"),
        (nk.group_norm(2), "mixes positions"),
        (nk.fn(lambda x: jnp.cumsum(x, 1)), "fn_0.*mixes positions"),
        (
            nk.fn(lambda x: x + jnp.arange(x.shape[1], dtype=x.dtype)[None, :, None]),
            "depends on them",
        ),
        (nk.scan(lambda h, x: nk.add(h, x)), "loop or branch"),
        (nk.global_avg_pool(), r"\(batch, time, vocabulary\)"),
    ],
)
def test_a_graph_that_cannot_be_decoded_is_refused(fragment, message):
    model = EMBEDDED >> fragment >> nk.dense(31)
    with refused(message):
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
