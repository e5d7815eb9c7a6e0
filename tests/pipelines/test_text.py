"""Texts in the forms that users hold them in, and texts past the context."""

import numpy as np
import pandas as pd
import pytest

from tests.pipelines.checkpoints import CONTEXT, TEXTS
from tests.support import (
    close,
    refused,
    same,
)


def test_texts_as_users_hold_them(embed):
    expected = embed(TEXTS)
    series = pd.Series(TEXTS, index=[3, 2, 1, 0])
    forms = [tuple(TEXTS), iter(TEXTS), np.array(TEXTS), np.array(TEXTS, object)[:, None], series]
    forms += [series.astype("category"), series.to_frame(), dict(enumerate(TEXTS)).values()]
    for texts in forms:
        same(embed(texts), expected)
    close(embed(np.str_(TEXTS[0])), expected[0])


def test_pairs_as_users_hold_them(pipes):
    rerank = pipes["reranking"]
    pairs = [("a", "b c"), ("d e", "")]
    frame = pd.DataFrame(pairs, columns=["text", "text_pair"])
    forms = [np.array(pairs), frame, frame[["text_pair", "text"]], frame.to_dict("records")]
    for form in [*forms, zip(*frame.T.values, strict=True), tuple(map(list, pairs))]:
        same(rerank(form), rerank(pairs))
    assert rerank.encode(pairs)["types"].tolist() == [[0, 0, 0, 1, 1, 1], [0, 0, 0, 0, 1, 0]]
    with refused("takes .query, passage. pairs"):
        rerank(["a", "b", "c"])


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["a", None], "Text 1 must be a string, got None"),
        (pd.Series(["a", np.nan]), "Text 1 must be a string, got nan"),
        ([{"text": None}], "Text 0 must be a string"),
        ([b"a"], "Decode it"),
        ([("a", "b")], "must be one string"),
        ({"a", "b"}, "no order"),
        (None, "Expected a text"),
        (["\ud800"], "not valid Unicode"),
        (pd.DataFrame(np.eye(3)), "has the columns"),
    ],
)
def test_what_is_no_text(texts, message, embed):
    with refused(message, Exception):
        embed(texts)


def test_text_past_the_context_is_cut_only_where_that_is_asked_for(pipes, embed, classify):
    long, start = "a b " * CONTEXT, "a b " * 31
    same(embed.encode(long), embed.encode(start))
    with refused("past the context"):
        embed(long, truncation=False)
    assert pipes["reranking"].encode([("a", long)])["ids"].shape == (1, CONTEXT)
    for task in ("text-classification", "fill-mask", "text-generation", "token-classification"):
        pipe = pipes[task]
        for call in [pipe.encode] if task == "token-classification" else [pipe.encode, pipe]:
            with refused("past the context of 6. tokens.*list: 1.*130 tokens.*truncation=True"):
                call(["[MASK]", long])
        assert pipe.encode(long, truncation=True)["ids"].shape == (1, CONTEXT)
    assert classify(long, truncation=True) == classify(start)
    with refused("has a .MASK. past the context"):
        pipes["fill-mask"](f"[MASK] {long} [MASK]", truncation=True)
