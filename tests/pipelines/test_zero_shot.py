"""Zero-shot classification: the forms of a call, and the classes that it reads."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest

import nnkit as nk
from nnkit import models
from tests.pipelines.checkpoints import CONTEXT, TEXTS, VOCABULARY
from tests.support import close, refused


def test_texts_and_labels_as_users_hold_them(zero_shot):
    expected = zero_shot(TEXTS, candidate_labels=["a", "b c"])
    assert [answer["sequence"] for answer in expected] == TEXTS
    for labels in ("a, b c,", ("a", "b c"), np.array(["a", "b c"]), {"a": 0, "b c": 1}.keys()):
        assert zero_shot(pd.Series(TEXTS), labels) == expected
    copy = pickle.loads(pickle.dumps(zero_shot))
    assert copy(sequences=TEXTS, candidate_labels="a, b c") == expected
    assert zero_shot([], "a") == [] and zero_shot.encode([], "a")["ids"].shape[0] == 0


def test_contradiction_is_found_by_its_name(zero_shot, folders):
    model, state = models.from_pretrained(folders["text-classification"], classes=3)
    state.params["classifier"]["bias"] = np.log(np.float32([3, 1, 12]))
    state.params["classifier"]["kernel"] *= 0
    pipe = type(zero_shot)(
        zero_shot._assets, model, state, ("ENTAILMENT", "contradiction", "neutral")
    )
    assert pipe("a", "b, c", multi_label=True)["scores"] == pytest.approx([0.75, 0.75])
    with refused("a class 'contradiction'. This one has 'entailment', 'x', 'y'"):
        pipe.replace(labels=["entailment", "x", "y"])("a", "b")


@pytest.mark.sweep
def test_a_model_that_ends_in_a_softmax(zero_shot):
    logits = nk.build(zero_shot.model)[1](zero_shot.state, zero_shot.encode("a", "b"))
    squashed = zero_shot.replace(model=zero_shot.model >> nk.softmax())
    close(np.array(squashed("a", "b")["scores"]), jax.nn.softmax(logits)[:, 1])


def test_only_the_text_is_cut(zero_shot):
    texts, label = ["a", "a " * 30], "b " * 40
    with refused("would go unread, at these places in the list: 1. "):
        zero_shot(texts, ["c", label])
    ids = zero_shot.encode(texts, ["c", label], hypothesis_template="{}", truncation=True)["ids"]
    tokens = ["[CLS]", *"a" * (CONTEXT - 43), "[SEP]", *"b" * 40, "[SEP]"]
    assert ids[3].tolist() == list(map(VOCABULARY.index, tokens))
    with refused("leaves no room for a text"):
        zero_shot("a", ["b " * (CONTEXT - 3)], hypothesis_template="{}", truncation=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"candidate_labels": None}, "Give the labels to choose from"),
        ({"candidate_labels": []}, "must hold labels"),
        ({"candidate_labels": ["a", " "]}, "none empty"),
        ({"candidate_labels": ["a", float("nan")]}, "Label 1 must be a string"),
        ({"candidate_labels": "a, b, a"}, "repeats 'a'"),
        ({"hypothesis_template": "It is."}, "needs one {} where"),
        ({"hypothesis_template": "It is {label}."}, "needs one {} where"),
        ({"multi_label": "no"}, "must be True or False"),
    ],
)
def test_bad_options(options, message, zero_shot):
    with refused(message, Exception):
        zero_shot("a", **{"candidate_labels": "a, b"} | options)


def test_a_classifier_without_entailment(zero_shot):
    with refused("needs a model with a class 'entailment'.*'bad', 'good'"):
        zero_shot.replace(labels=["bad", "good"])("a", "b")
