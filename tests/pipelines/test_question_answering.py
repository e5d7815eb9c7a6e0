"""Question answering: the forms of a call, and windows. peers/ compares the scores."""

import pickle
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import nnkit as nk
from nnkit.pipelines.question_answering import _word_spans
from tests.pipelines.checkpoints import CONTEXT, VOCABULARY
from tests.support import refused

QUESTIONS, CONTEXTS = ["a b", "c"], ["d e f g", "h i j"]


@pytest.fixture(scope="module")
def find(pipes):
    """A model whose answers start at x and end at y. Where there is neither, it gives none."""

    def logits(token):
        def forward(ids, mask):
            is_token = ids == VOCABULARY.index(token)
            return jnp.where(mask, jnp.where(is_token, 20.0, 0.0), 99.0).at[:, 0].set(10.0)

        return nk.fn(forward)(ids, mask)

    ids, mask = nk.input("ids", (None, None), "int32"), nk.input("mask", (None, None), "bool")
    model = {"start": logits("x"), "end": logits("y")}
    return pipes["question-answering"].replace(model=model, state=nk.build(model)[0](0))


def test_questions_as_users_hold_them(answer):
    expected = answer(question=QUESTIONS, context=CONTEXTS)
    table = pd.DataFrame({"id": [7, 8], "context": CONTEXTS, "question": QUESTIONS}, index=[5, 3])
    pairs = list(zip(QUESTIONS, CONTEXTS, strict=True))
    rows = table.to_dict("records")
    for form in (
        table,
        rows,
        tuple(rows),
        iter(rows),
        table.to_dict("list"),
        pairs,
        np.array(pairs),
    ):
        assert answer(form) == expected
    assert answer(table["question"], np.array(CONTEXTS)) == expected
    one = answer(question=QUESTIONS[0], context=CONTEXTS[0])
    assert one == pytest.approx(expected[0], abs=1e-5)
    assert answer(rows[0]) == answer(table.iloc[0]) == answer(pairs[0]) == answer(*pairs[0]) == one
    assert answer(rows[:1]) == [one] and answer([], "a") == []
    assert answer(QUESTIONS, "d e") == answer(QUESTIONS, ["d e"] * 2)
    assert answer("a", CONTEXTS) == answer(["a"] * 2, CONTEXTS)
    assert pickle.loads(pickle.dumps(answer))(table) == expected


def test_an_answer_is_found_at_every_place_of_a_long_context(find):
    contexts = ["a " * before + "x b y" + " c" * (150 - before) for before in range(151)]
    for before, found in enumerate(find("x y", contexts, progress=False)):
        span = {"start": 2 * before, "end": 2 * before + 5, "answer": "x b y"}
        assert found == span | {"score": pytest.approx(1, abs=1e-3)}


def test_the_options_of_an_answer(find):
    far = "a " * 100 + "x b y" + " c" * 100
    assert find("q", far, handle_impossible_answer=True)["answer"] == "x b y"
    none = find("x y", "a " * 200, handle_impossible_answer=True)
    score = (np.exp(10) / (np.exp(10) + CONTEXT - 5)) ** 2
    assert none == {"score": pytest.approx(score), "start": 0, "end": 0, "answer": ""}
    assert find("x y", "a " * 200)["answer"]
    assert find("q", far, max_answer_len=2)["score"] < 1e-6
    best = find("q", far, top_k=40, max_answer_len=10**9)
    assert len({(found["start"], found["end"]) for found in best}) == 40
    assert [found["answer"] for found in find("q", "x", top_k=5)] == ["x"]


@pytest.mark.sweep
def test_memory_grows_with_the_length_of_a_context(find):
    def peak(tokens):
        tracemalloc.start()
        assert find("q", "a " * tokens + "x y", progress=False)["start"] == 2 * tokens
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(40_000) < 5 * peak(10_000)


def test_a_space_ends_a_word_that_the_tokenizer_does_not():
    spans = np.array([(0, 1), (1, 2), (2, 4), (3, 4), (4, 5)])
    assert _word_spans("ab éc", spans, [0] * 5).tolist() == [[0, 2]] * 2 + [[2, 5]] * 3


def test_encode_cuts_only_the_context(answer):
    question, context = "a " * 40, "b " * 40
    with refused("would go unread.*truncation=True"):
        answer.encode(question, context)
    inputs = answer.encode(question=question, context=context, truncation=True)
    tokens = ["[CLS]", *"a" * 40, "[SEP]", *"b" * (CONTEXT - 43), "[SEP]"]
    assert inputs["ids"].tolist() == [list(map(VOCABULARY.index, tokens))]
    assert inputs["types"].tolist() == [[0] * 42 + [1] * (CONTEXT - 42)]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["a"], {}, "Question 0 needs its context"),
        ([QUESTIONS], {}, "Question 0 needs its context"),
        ([[{"question": "a", "text": "b"}]], {}, "Question 0 needs its context"),
        ([{"question": "a"}], {}, "Expected a question with its context"),
        ([QUESTIONS, ["a"]], {}, "2 questions and 1 contexts"),
        ([QUESTIONS, ["a", None]], {}, "Context 1 must be a string"),
        (["a", ["b", " "]], {}, "Context 1 is ' '"),
        (["", "b"], {}, "Question 0 is ''"),
        (["a " * 40, "b " * 40], {}, "takes 43 of a window's 64 tokens"),
        (["a", "b"], {"max_seq_len": 65}, "past the context of 64"),
        (["a", "b"], {"doc_stride": -1}, "doc_stride must be"),
        (["a", "b"], {"topk": 2}, "Did you mean 'top_k'"),
    ],
)
def test_what_cannot_be_answered(arguments, options, message, answer):
    with refused(message, Exception):
        answer(*arguments, **options)


def test_a_model_without_a_start_and_an_end(answer, classify):
    with refused("gives a dict with 'start', 'end', each of shape .batch, time."):
        answer.replace(model=classify.model, state=classify.state)
    tuned = answer.replace(model=classify.model, state=classify.state, labels=classify.labels)
    assert tuned.task == "text-classification"
