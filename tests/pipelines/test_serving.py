"""A text pipeline as a server uses it: from threads, warmed up, and with callers who fail."""

import pickle
import random
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from nnkit import models
from nnkit.pipelines import new_text
from nnkit.pipelines.new_text import NewText
from tests.pipelines.chats import CONTEXT, FEW, LETTERS, TOKENS, chat_folder, turns
from tests.support import close, no_compilation, random_state, refused

NEW = {"return_full_text": False}
CALLS = [
    ("a", {}),
    (turns("b" * 300), {"temperature": 0.7, "key": 1}),
    ("c" * 40, {"top_k": 3, "key": jax.random.key(2), "logprobs": 7}),
    (turns("a", "b", "c"), {"top_p": 0.8, "top_k": 0, "temperature": 2, "key": 3}),
    ("bca", {"min_p": 0.01, "key": 4, "repetition_penalty": 2}),
    ("cab", {"no_repeat_ngram_size": 2, "min_new_tokens": 9, "eos_token_id": LETTERS[:3], **FEW}),
    ("cc", {"bad_words_ids": [[5, 6], [7]], "forced_eos_token_id": 1, "stop_strings": "abab"}),
]


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    pipe = models.pipeline(chat_folder(tmp_path_factory.mktemp("chat")), slots=3)
    pipe("a", max_new_tokens=2)  # whose cache is too short for what follows
    pipe.warm_up(max_length=400)
    return pipe


def text_of(chat, prompt, **options):
    return chat(prompt, **{"max_new_tokens": 20} | NEW | options)[0]["generated_text"]


def test_after_warm_up_nothing_compiles_and_threads_get_what_they_get_alone(chat):
    with no_compilation(), ThreadPoolExecutor(len(CALLS)) as pool:
        alone = [text_of(chat, prompt, **options) for prompt, options in CALLS]
        assert (
            list(pool.map(lambda call: text_of(chat, call[0], **call[1]), CALLS * 2)) == alone * 2
        )
        text_of(chat, "x" * 400, max_new_tokens=256, eos_token_id=[], temperature=1.0)
        listed = chat([prompt for prompt, _ in CALLS], max_new_tokens=20, top_k=9, key=5, **NEW)
    assert len(set(alone)) == len(CALLS)
    assert [it["generated_text"] for (it,) in listed] == [
        text_of(chat, prompt, top_k=9, key=5) for prompt, _ in CALLS
    ]


def test_a_later_turn_reads_only_the_new_message(chat):
    singles = {"suppress_tokens": [at for at, token in enumerate(TOKENS) if token not in "xyz"]}
    options = {"max_new_tokens": 5, "details": True, **singles}
    firsts = [chat(turns(letter * 50), **options)[0] for letter in "pq"]
    for first in firsts:
        (second,) = chat(first["generated_text"] + turns("more"), **options)
        assert (first["finish_reason"], first["usage"]["completion_tokens"]) == ("length", 5)
        assert second["usage"]["cached_tokens"] == first["usage"]["prompt_tokens"] + 4
        assert (
            second["usage"]["prompt_tokens"]
            == chat.encode([second["generated_text"][:-1]])["ids"].size
        )


def test_a_failure_ends_that_call_alone(chat):
    def broken(*_):
        raise KeyError("mine")

    def others_fail(piece):
        if pieces.append(piece) or len(pieces) > 1:
            return
        for option in ("stream", "process"):
            with pytest.raises(KeyError, match="mine"):
                chat("b", max_new_tokens=500, **FEW, **{option: broken})
        with refused("new token 1 hold a NaN", FloatingPointError):
            chat("b", process=lambda logits, *_: logits * jnp.nan)
        with refused("must return logits"):
            chat("b", process=lambda logits, *_: logits[0])
        with refused("past the context"):
            chat("x" * (CONTEXT + 1))
        with refused("top_p must be"):
            chat("b", top_p=7)

    pieces, options = [], {"max_new_tokens": 400, "temperature": 2.0, "key": 0, **FEW}
    text = text_of(chat, "a", stream=others_fail, **options)
    assert text == "".join(pieces) == text_of(chat, "a", **options)


def test_ctrl_c_ends_the_call_of_the_main_thread_alone(chat):
    options = {"max_new_tokens": 500, "temperature": 2.0, "key": 0, **FEW}
    expected, has_begun = text_of(chat, "a", **options), threading.Event()

    def interrupt(_):
        if not pieces and has_begun.wait(60):
            pieces.append(signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))

    with ThreadPoolExecutor(1) as pool:
        pieces, other = [], pool.submit(text_of, chat, "a", stream=interrupt, **options)
        with pytest.raises(KeyboardInterrupt):
            chat("b", stream=lambda _: has_begun.set() or threading.Event().wait(60), **options)
    assert other.result() == expected == text_of(chat, "a", **options)


def test_process_sees_the_row_so_far_and_compiles_once(chat):
    def count(step, logits, ids, lengths):
        last = jnp.take_along_axis(ids, lengths[:, None] - 1, 1)[:, 0]
        return jax.nn.one_hot(last + step, logits.shape[1])

    assert text_of(chat, "d", max_new_tokens=3, process=jax.tree_util.Partial(count, 1)) == "efg"
    with no_compilation():
        assert (
            text_of(chat, "x" * 99 + "d", max_new_tokens=3, process=jax.tree_util.Partial(count, 2))
            == "fhj"
        )


def test_stop_strings_are_left_out_and_never_streamed(chat, monkeypatch):
    monkeypatch.setattr(new_text, "_TAIL", 2)
    rng = random.Random(0)
    for _ in range(300):
        ids = chat.tokenizer.encode("".join(rng.choices("abc é猫", k=40)))
        whole, pieces = chat.tokenizer.decode(ids), []
        stops = ["".join(rng.choices("abc é猫", k=rng.randint(1, 4))) for _ in range(2)]
        text = NewText(chat.tokenizer, True, stops, pieces.append)
        any(map(text.add, ids))
        prefixes = (chat.tokenizer.decode(ids[: count + 1]) for count in range(len(ids)))
        so_far = next(
            (prefix for prefix in prefixes if any(stop in prefix for stop in stops)), whole
        )
        end = min((so_far.index(stop) for stop in stops if stop in so_far), default=None)
        assert text.finish() == "".join(pieces) == whole[:end]


def test_a_special_token_as_a_stop_string(chat):
    start = {"process": lambda logits, *_: logits.at[:, 0].set(1e9), "details": True}
    (answer,) = chat("a", stop_strings=["<s>"], **start)
    assert (answer["finish_reason"], answer["usage"]["completion_tokens"]) == ("stop", 1)


def test_a_model_of_ones_own_is_served_and_scored(chat):
    embedded = nk.input("ids", (None, None)) >> nk.embedding(len(TOKENS), 8)
    model = embedded >> nk.gru(8) >> nk.dense(len(TOKENS)) >> nk.softmax()
    own = chat.replace(model=model, state=random_state(model))
    ids = models.generate(model, own.state, chat.tokenizer.encode("xyz"), 6)
    (answer,) = own("xyz", max_new_tokens=6, logprobs=0, **NEW)
    assert answer["generated_text"] == chat.tokenizer.decode(ids[3:], skip_special_tokens=True)
    logprobs = np.log(nk.build(model)[1](own.state, ids[None, :-1])[0])[np.arange(8), ids[1:]]
    close(np.array([entry["logprob"] for entry in answer["logprobs"]]), logprobs[2:])
    close(own.score("xyz"), logprobs[:2].sum())
    assert len(pickle.loads(pickle.dumps(chat))._scheduler._slots.all) == 3


def test_what_serving_refuses(chat, folders):
    for options, message in [
        ({"stop_strings": [""]}, "none empty"),
        ({"logprobs": -1}, "logprobs must be"),
        ({"logprobs": 1, "num_beams": 2}, "For logprobs, give num_beams=1"),
        ({"stop_strings": "a", "num_beams": 2}, "For stop_strings, give num_beams=1"),
        ({"tools": [{"name": "f"}]}, "Only a chat goes through the template"),
        ({"chat_template_kwargs": {"tokenize": True}}, "Leave out 'tokenize'"),
    ]:
        with refused(message):
            chat("a", **options)
    with refused("no place for tools"):
        template = {"chat_template": "{{ messages[0].content }}"}
        chat(turns("a"), tools=[{"name": "f"}], chat_template_kwargs=template)
    with refused("fewer than two tokens"):
        chat.score(["xy", "x"])
    with refused("slots must be"):
        models.pipeline(folders["text-generation"], slots=0)
    with refused("slots= is for text generation"):
        models.pipeline(folders["fill-mask"], slots=2)


@pytest.mark.slow
def test_the_example_server_with_the_openai_client(chat):
    import openai
    import uvicorn

    from examples.chat_server import make_app

    server = uvicorn.Server(uvicorn.Config(make_app(chat), log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(5) as pool:
        running = pool.submit(server.run, [listener])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        http = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=http)

        def create(text, **options):
            options = {"max_tokens": 12, "temperature": 1.5, "seed": 1} | options
            return client.chat.completions.create(model="tiny", messages=turns(text), **options)

        def streamed(text):
            choices = [chunk.choices[0] for chunk in create(text, stream=True)]
            return "".join(choice.delta.content or "" for choice in choices), choices[
                -1
            ].finish_reason

        try:
            options = {"max_new_tokens": 12, "temperature": 1.5, "key": 1, "details": True, **NEW}
            answers = [chat(turns(text), **options)[0] for text in "abcd"]
            expected = [(it["generated_text"], it["finish_reason"]) for it in answers]
            assert list(pool.map(streamed, "abcd")) == expected
            with create("a", stream=True, max_tokens=500) as abandoned:
                next(abandoned)
            whole = create("a")
            assert whole.choices[0].message.content == expected[0][0]
            assert whole.usage.prompt_tokens == answers[0]["usage"]["prompt_tokens"]
            with pytest.raises(openai.BadRequestError, match="top_p must be"):
                create("a", top_p=7, stream=True)
            with pytest.raises(openai.BadRequestError, match="frequency_penalty"):
                create("a", frequency_penalty=1)
        finally:
            client.close()
            server.should_exit = True
    running.result()
