"""The loops of decoding: over a model's blocks, and over its tokens."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from nnkit import models
from nnkit.compiler import rolled_repeat
from nnkit.generation import decoding
from nnkit.generation.params import sampling_params
from nnkit.generation.scheduler import Request, Scheduler
from nnkit.models import generate
from tests.generation.test_generation import EMBEDDED, PROMPTS, SMALL, uncached
from tests.support import random_like, random_state, refused, same

LLAMA = models.llama(**SMALL | {"depth": 4}, kv_heads=2, tied=True)
MIXED = nk.residual(nk.conv(16, 2, padding="causal") >> nk.remat(nk.gru(16))) >> nk.layer_norm()
NARROWING = nk.input("ids") >> nk.embedding(31, 8) >> nk.repeat(4, nk.gru(16))


def started(model):
    return model, random_state(model, np.zeros((1, 2), int))


def adapted(model, state):
    model, state = models.lora(model, state, "*", rank=2, alpha=1)
    return model, state.replace(params=random_like(state.params, scale=0.3))


def halved(model, state):
    return model, jax.tree.map(lambda a: a.astype(jnp.bfloat16), state)


@pytest.fixture
def turns(monkeypatch):
    """Gets the number of iterations of each loop that is traced."""
    seen = []
    roll = rolled_repeat._roll

    def recorded(frame, store, plans, *more):
        roll(frame, store, plans, *more)
        seen.append(len(plans))

    monkeypatch.setattr(rolled_repeat, "_roll", recorded)
    with jax.default_device(jax.devices("cpu")[0]):
        yield seen


CASES = {
    "llama": (lambda: started(LLAMA), True),
    "int8-lora": (lambda: adapted(*models.quantize(*started(LLAMA))), True),
    "int4-lora": (lambda: adapted(*models.quantize(*started(LLAMA), bits=4, group_size=8)), True),
    "activations": (lambda: models.quantize(*started(LLAMA), activations=True), True),
    "spectral": (lambda: models.spectral_norm(*started(LLAMA >> nk.dense(31)), "*/mlp"), True),
    "recurrent": (lambda: started(EMBEDDED >> nk.repeat(4, MIXED) >> nk.dense(31)), True),
    "large-kernels": (
        lambda: started(EMBEDDED >> nk.dense(256) >> nk.repeat(4, nk.gru(256)) >> nk.dense(31)),
        False,
    ),
    "one-block-apart": (lambda: models.quantize(*started(LLAMA), "blocks/2/*"), False),
    "uneven": (lambda: started(NARROWING >> nk.dense(31)), False),
}
MARKS = {"llama": [], "int8-lora": [pytest.mark.slow], "recurrent": [pytest.mark.slow]}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, pytest.mark.sweep)) for name in CASES]
)
def test_a_loop_over_blocks_gives_the_tokens_of_the_whole_model(name, turns):
    make, rolls = CASES[name]
    model, state = make()
    same(generate(model, state, PROMPTS, 8), [uncached(model, state, row, 8) for row in PROMPTS])
    assert bool(turns) == rolls


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 4])
def test_caches_in_bfloat16(depth, turns):
    block = nk.residual(nk.attention(2, causal=True))
    ending = nk.residual(nk.attention(2, causal=True, window=3)) >> MIXED >> nk.dense(31)
    model, state = started(EMBEDDED >> nk.repeat(depth, block) >> ending)
    model, state = halved(model, state)
    tokens = generate(model, state, PROMPTS[0], 8)
    logits = np.float32(nk.build(model)[1](state, tokens[None, :-1])[0, 4:])
    chosen = logits[np.arange(8), tokens[5:]]
    request = Request(list(PROMPTS[0]), 8, sampling_params())
    Scheduler(model, state, 2, {}).run([request, replace(request, ids=[1])], 2, lambda *_: False)
    assert request.ids[:7] == tokens[:7].tolist()
    assert (
        bool(turns) == (depth == 4)
        and (chosen >= logits.max(1) - 0.05 * np.abs(logits).max(1)).all()
    )


def counter(size):
    """A model whose next token is one more than its last."""
    model = nk.input("ids") >> nk.embedding(size, size)
    return model, np.roll(np.eye(size, dtype=np.float32), 1, axis=1)


def test_tokens_come_in_few_calls_unless_they_stream(monkeypatch):
    calls = []
    started = decoding.Decoder.start

    def counted(*args):
        search, advance = started(*args)
        return search, lambda *args: calls.append(1) or advance(*args)

    monkeypatch.setattr(decoding.Decoder, "start", counted)
    model, table = counter(200)
    state = nk.ModelState({"embedding_0": {"table": table}})
    same(
        generate(model, state, [[0], [30]], 150, stop_token=140),
        [np.arange(141), np.arange(30, 141)],
    )
    assert len(calls) == 3
    streamed = []
    generate(model, state, [[0], [30]], 150, stop_token=[70, 2**40], stream=streamed.append)
    same(np.stack(streamed, 1), np.minimum([np.arange(1, 71), np.arange(31, 101)], 70))
    assert len(calls) == 3 + 70
    table[99, 7] = np.nan
    with refused("new token 70 hold a NaN", FloatingPointError):
        generate(model, state, [[0], [30]], 150)


@pytest.mark.sweep
def test_the_steps_of_four_bits_do_not_stop_a_loop(turns, monkeypatch):
    monkeypatch.setattr(rolled_repeat, "MOST_COPIED", 0)
    model = EMBEDDED >> nk.dense(64) >> nk.repeat(4, nk.residual(nk.swiglu(64))) >> nk.dense(31)
    generate(*models.quantize(*started(model), bits=4), PROMPTS, 2)
    assert turns
