"""Requests that share a batch get what they get alone, and what the whole model predicts."""

import gc
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from nnkit import models
from nnkit.compiler import chunks
from nnkit.generation import scheduler, slots
from nnkit.generation.params import sampling_params
from nnkit.generation.scheduler import Request, Scheduler
from tests.generation.test_generation import EMBEDDED, RECURRENT, SMALL
from tests.generation.test_generation_inputs import branch, seq2seq, translator
from tests.support import close, random_state, refused, swept

GREEDY = sampling_params()
LONGEST = 48


@nk.layer
def shift_register(*, name=None):
    """The sum of all earlier inputs, from a cache that is aligned to its end."""

    def forward(ctx, x):
        def step(past, now):
            return jnp.concatenate([past[:, 1:], now[:, None]], 1), past.sum(1)

        empty = jnp.zeros_like(x, shape=(len(x), ctx.max_length or x.shape[1], x.shape[2]))
        past, sums = jax.lax.scan(step, ctx.cache("past", empty), x.swapaxes(0, 1))
        ctx.update("past", past)
        return x + jnp.tanh(sums.swapaxes(0, 1))

    return forward


WINDOWED = branch(nk.attention(2, causal=True, window=5)) >> branch(nk.attention(2, causal=True))
MODELS = {
    "llama": lambda: models.llama(**SMALL | {"depth": 4, "max_length": LONGEST}, kv_heads=2),
    "windows": lambda: EMBEDDED >> WINDOWED >> nk.dense(31),
    "recurrent": lambda: RECURRENT,
    "translator": lambda: translator(),
    "gpt2": lambda: models.gpt2(**SMALL | {"max_length": LONGEST}),
    "windows-in-a-loop": lambda: EMBEDDED >> nk.repeat(4, WINDOWED) >> nk.dense(31),
    "translator-in-a-loop": lambda: translator(4, window=3),
    "recurrent-translator": seq2seq,
    "own-layer": lambda: EMBEDDED >> shift_register() >> nk.dense(31),
}


def padded_source(source):
    """The inputs of an encoder in both of its sizes that fit."""
    return [
        {
            "source": np.array([source + [0] * (size - len(source))], np.int32),
            "source_mask": np.arange(size)[None] < len(source),
        }
        for size in (3, 6)
        if size >= len(source)
    ]


def answer(served, ids, count, params=GREEDY, inputs=({},), until=None, **options):
    """The request and its tokens. It is cancelled after `until` of them."""
    request, tokens = Request(list(ids), count, params, inputs=inputs, logprobs=0, **options), []
    served.run([request], 1, lambda _, token: tokens.append(token) or len(tokens) == until)
    return request, tokens


def random_settings(rng):
    options = {"temperature": rng.uniform(1, 4), "key": rng.randrange(99)}
    cuts = {"top_k": rng.randint(1, 40), "top_p": rng.uniform(0.5, 1), "min_p": rng.uniform(0, 0.1)}
    options |= {name: value for name, value in cuts.items() if rng.random() < 0.4}
    return sampling_params(stop_token=rng.randrange(31), **options if rng.random() < 0.8 else {})


@pytest.mark.slow
@pytest.mark.parametrize("name", swept(MODELS, ["llama", "windows", "recurrent", "translator"]))
def test_each_caller_gets_what_it_gets_alone(name, monkeypatch):
    for module in (scheduler, slots):
        monkeypatch.setattr(module, "PREFILL_CHUNK", 4)
        monkeypatch.setattr(module, "SHORT_CHUNK", 4)
    monkeypatch.setattr(slots, "LEAST_CAPACITY", 32)
    monkeypatch.setattr(scheduler, "ROOM", 1)
    monkeypatch.setattr(chunks, "BLOCK", 10)
    model, has_encoder = MODELS[name](), "translator" in name
    example = padded_source([1, 2])[0] if has_encoder else {}
    ids_name = "ids" if name in ("llama", "gpt2") or has_encoder else "tokens"
    with jax.enable_x64():
        state = random_state(model, example | {ids_name: np.zeros((1, 2), int)}, dtype=np.float64)
        state = jax.device_put(state)
    served = Scheduler(model, state, 3, example)

    def converse(seed):
        """Turns that go on from the last one, from a part of it, or from a start that all share."""
        rng, ids, turns = random.Random(seed), [], []
        for _ in range(6):
            if not ids or rng.random() < 0.3:
                inputs = padded_source(rng.choices(range(31), k=rng.randint(1, 6)))
                ids = [7, 8, 9, 10, 11, 12][: rng.randint(0, 6)]
            elif len(ids) > 32 or rng.random() < 0.3:
                ids = ids[: rng.randrange(min(len(ids), 32))]
            ids = ids + rng.choices(range(31), k=rng.randint(1, 6))
            call = ids, rng.randint(1, 9), random_settings(rng), inputs if has_encoder else [{}]
            time.sleep(rng.uniform(0, 0.004))
            request, tokens = answer(served, *call, until=rng.choice([None, None, None, 1, 3]))
            turns.append((call, request.cached, tokens))
            ids = ids + [token.id for token in tokens]
        return turns

    with ThreadPoolExecutor(5) as pool:
        turns = [turn for turns in pool.map(converse, range(8)) for turn in turns]
    turns += converse(8) + converse(9)
    assert any(cached for _, cached, _ in turns) and served._slots.capacity > 32

    predict = nk.build(model)[1]
    for call, _, tokens in turns:
        ids, new = call[0], [token.id for token in tokens]
        for slot in served._slots.all:
            slot.clear()
        request, alone = answer(served, *call, until=len(tokens))
        with served._driver:
            assert (request.cached, [token.id for token in alone]) == (0, new)
        row = np.array([ids + new + [0] * (LONGEST - len(ids + new))])
        with jax.enable_x64():
            logits = predict(state, call[3][-1] | {ids_name: row})[0]
            expected = np.asarray(jax.nn.log_softmax(logits))[
                len(ids) - 1 + np.arange(len(new)), new
            ]
        close(np.array([token.logprobs[0][1] for token in tokens]), expected, 1e-9)


@pytest.fixture(scope="module")
def gpt():
    model = models.gpt2(**SMALL | {"depth": 1, "max_length": 1024})
    return model, random_state(model)


@pytest.fixture
def steps(monkeypatch):
    """Gets the number of real tokens in each row of each call of the model."""
    seen, run = [], slots.Slots._run
    monkeypatch.setattr(
        slots.Slots, "_run", lambda *args: seen.append(list(map(len, args[2]))) or run(*args)
    )
    return seen


def test_a_long_prompt_joins_a_chunk_at_a_time_and_is_read_once(gpt, steps):
    served, prompt = Scheduler(*gpt, 3, {}), [5] * 801
    requests = [Request(list(ids), 6, GREEDY) for ids in (prompt, [1], prompt)]
    served.run(requests, 3, lambda *_: False)
    assert steps[:7] == [[256], [1], [256], [1], [256], [1], [32]]
    assert sum(map(sum, steps)) <= 800 + 32 + 3 * 6 and [1, 1, 1] in steps
    assert requests[2].cached >= 768 and requests[2].ids == requests[0].ids


def test_a_shared_start_pushes_out_no_conversation(gpt):
    served, system = Scheduler(*gpt, 3, {}), [1, 2, 3] * 70
    first, second = (answer(served, system + [token] * 30, 4)[0] for token in (4, 5))
    assert (first.cached, second.cached) == (0, 210)
    for turn in (first, second):
        assert answer(served, [*turn.ids, 6, 7], 1)[0].cached == len(turn.ids) - 1
    assert sum(slot.cache is not None for slot in served._slots.all) == 2


def test_memory_stays_at_a_cache_for_each_slot(gpt):
    def arrays():
        with served._driver:
            gc.collect()
            return sum(array.nbytes for array in jax.live_arrays())

    served, rng = Scheduler(*gpt, 3, {}), random.Random(0)
    before, cache = arrays(), 2 * 512 * SMALL["width"] * 4
    answer(served, [1, 2], 2)
    assert cache <= arrays() - before < 1.1 * cache
    requests = (Request(rng.choices(range(31), k=9), rng.randint(1, 5), GREEDY) for _ in range(200))
    served.run(requests, 3, lambda *_: False)
    assert 3 * cache <= arrays() - before < 3.1 * cache


def test_a_nan_ends_its_request_and_leaves_nothing_in_the_slot():
    model = EMBEDDED >> branch(nk.attention(2, causal=True)) >> nk.dense(30)
    state = random_state(model, np.zeros((1, 2), int))
    expected = models.generate(model, state, [1, 2], 40).tolist()
    state.params["embedding_0"]["table"][30] = np.nan
    served = Scheduler(model, state, 2, {})

    def poison(request, token):
        if len(seen) < 3:
            with refused("new token 1 hold a NaN", FloatingPointError):
                answer(served, [1, 2, 3, 30, 4], 5)
            seen.append(token)
        return False

    seen, request = [], Request([1, 2], 40, GREEDY)
    served.run([request], 1, poison)
    assert request.ids == expected
    # Here the NaN is in the cache, and the request is cancelled before anything has shown it.
    for slot in served._slots.all:
        served._slots.take([slot], [0], {})
        served._slots.prefill(slot, [1, 30, 30, 30], 1)
    assert answer(served, [1, 2], 40)[0].ids == expected
    with refused("id 31", IndexError):
        answer(served, [31], 1)


def test_a_slow_caller_holds_up_nobody(gpt):
    served, finished = Scheduler(*gpt, 2, {}), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(
            served.run, [Request([1], 5, GREEDY)], 1, lambda *_: not finished.wait(60)
        )
        assert len(answer(served, [2], 20)[1]) == 20 and not slow.done()
        finished.set()
    slow.result()


def test_a_model_that_cannot_stream_runs_whole():
    model = (
        nk.input("ids") >> nk.embedding(5, 5) >> nk.fn(lambda x: x - 2 * x.mean(1, keepdims=True))
    )
    state = random_state(model, np.zeros((1, 4), int))
    with pytest.warns(UserWarning, match="fn_0"):
        served = Scheduler(model, state, 2, {})
    rows, table = [[1, 4], [0, 3, 2], [3]], state.params["embedding_0"]["table"]
    requests = [Request(list(row), 3, GREEDY) for row in rows]
    served.run(requests, 2, lambda *_: False)
    for row in rows * 3:
        row.append((table[row[-1]] - 2 * table[row].mean(0)).argmax())
    assert [request.ids for request in requests] == rows
