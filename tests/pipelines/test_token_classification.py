"""Tokens are grouped into words and entities, also across windows."""

import shutil
import string

import jax
import numpy as np
import pytest
import transformers

import nnkit as nk
from nnkit import models
from tests.pipelines.checkpoints import CONTEXT, VOCABULARY
from tests.support import (
    labels,
    swept,
)


def tagger(pipe, tag_of):
    """A pipeline that gives each token the label that `tag_of` has for it, or else "O"."""
    names = list(dict.fromkeys(["O", *tag_of.values()]))
    tokens = pipe.tokenizer.convert_ids_to_tokens(range(len(pipe.tokenizer)))
    table = np.eye(len(names), dtype=np.float32)[[names.index(tag_of.get(t, "O")) for t in tokens]]
    ids, mask = nk.input("ids", (None, None)), nk.input("mask", (None, None), "bool")
    logits = nk.fn(lambda x, keep: x * keep[..., None].astype(x.dtype))(
        ids >> nk.embedding(*table.shape, name="tags"), mask
    )
    state = jax.tree.map(lambda _: table, nk.build(logits)[0](0))
    return pipe.replace(model=logits, state=state, labels=names)


@pytest.mark.parametrize(
    ("tags", "entities"),
    [
        ("B-X I-X E-X O S-X S-X B-X E-X S-Y", ["X:a b c", "X:e", "X:f", "X:g h", "Y:i"]),
        ("B-X I-X L-X U-X U-X B-X L-X I-X", ["X:a b c", "X:d", "X:e", "X:f g", "X:h"]),
        ("B_X M_X E_X B_X S_X", ["X:a b c", "X:d", "X:e"]),
        ("E-MAIL E-MAIL WORK-OF-ART B-A-B I-A-B", ["E-MAIL:a b", "WORK-OF-ART:c", "A-B:d e"]),
    ],
)
def test_entities_are_the_tagged_spans(tags, entities, pipes):
    tag_of = dict(zip(string.ascii_lowercase, tags.split(), strict=False))
    find = tagger(pipes["token-classification"], tag_of)
    text = " ".join(tag_of)
    for strategy in ("simple", "first"):
        found = find(text, aggregation_strategy=strategy)
        assert [f"{e['entity_group']}:{text[e['start'] : e['end']]}" for e in found] == entities


def test_any_white_space_parts_the_words_of_sentencepiece(folders, tmp_path):
    shutil.copytree(folders["token-classification"], tmp_path, dirs_exist_ok=True)
    pieces = ["<pad>", "</s>", "<unk>", "▁", "▁a", "b", "c"]
    transformers.T5Tokenizer([(piece, -1.0) for piece in pieces], extra_ids=0).save_pretrained(
        tmp_path
    )
    pipe = models.pipeline(tmp_path)
    text = "ab\nabc\tcb\u00a0a\r\nb ab"
    for tag, strategy in [("B-X", "first"), ("S-X", "simple")]:
        find = tagger(pipe, dict.fromkeys(pieces[3:], tag) | {"<unk>": "B-X"})
        found = find(text, aggregation_strategy=strategy)
        assert [text[entity["start"] : entity["end"]].strip() for entity in found] == text.split()


@pytest.mark.parametrize("count", swept([62, 63, 93, 94, 200], [200]))
def test_a_long_text_is_tagged_in_windows(count, pipes):
    pipe = pipes["token-classification"]
    words = [VOCABULARY[5 + token] for token in labels(26, count)]
    options = {"aggregation_strategy": "none", "ignore_labels": []}
    _, tokens = pipe(["a", " ".join(words)], **options)
    assert [(t["word"], t["start"], t["index"]) for t in tokens] == [
        (word, 2 * place, place + 1) for place, word in enumerate(words)
    ]
    size = CONTEXT - 2
    starts = np.array([*range(0, count - size, size // 2), count - size])
    alone = pipe([" ".join(words[start : start + size]) for start in starts], **options)
    for place, token in enumerate(tokens):
        off_centre = np.abs(place - starts - (size - 1) / 2)
        nearest = np.flatnonzero(off_centre == off_centre.min())
        scores = [alone[window][place - starts[window]]["score"] for window in nearest]
        assert np.isclose(scores, token["score"], atol=1e-5).any()


def test_an_entity_spans_windows(pipes):
    find = tagger(pipes["token-classification"], {"a": "B-X", "b": "I-X"})
    (entity,) = find("c " * 40 + "a " + "b " * 100 + "c")
    assert (entity["start"], entity["end"]) == (80, 281)
