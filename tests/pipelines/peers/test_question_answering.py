"""Question answering gives the spans that transformers' models and windows do.

transformers has no pipeline for it, but its pipeline for documents picks spans in the same way.
"""

import numpy as np
import pytest
import torch
import transformers
from transformers.pipelines.document_question_answering import select_starts_ends

from nnkit import models
from tests.pipelines.peers.tiny import (
    CONTEXT,
    ENCODER,
    assert_answers,
    byte_level,
    saved,
    word_pieces,
)

SINGING = "The cat sat, singing. Dogs think it is a quiet evening, do they? Not at all."
HISTORY = (
    "The bridge over the Tamar was designed by Isambard Kingdom Brunel, and opened in 1859. "
    + "Trains cross it slowly, and the passengers look at the boats below. " * 40
    + "Its last coat of paint, in a shade called goose grey, cost £10 million."
)


def reference(folder, question, context, length, stride, top_k, words=True, impossible=False):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(folder)
    side = int(tokenizer.padding_side == "right")
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    asked, whole = (backend.encode(text, add_special_tokens=False) for text in (question, context))
    whole.truncate(length - len(asked) - tokenizer.num_special_tokens_to_add(pair=True), stride)
    scores, null = {}, 1.0
    for part in [whole, *whole.overflowing]:
        window = backend.post_process(*((asked, part) if side else (part, asked)))
        inputs = {"input_ids": window.ids, "token_type_ids": window.type_ids}
        names = inputs.keys() & tokenizer.model_input_names
        with torch.no_grad():
            start, end = model(**{name: torch.tensor([inputs[name]]) for name in names})[:2]
        masked = [[int(place > 0 and of != side) for place, of in enumerate(window.sequence_ids)]]
        *found, null = select_starts_ends(start, end, np.array(masked), None, null, 500, True)
        for first, last, score in zip(*found, strict=True):
            ends = [window.offsets[first], window.offsets[last]]
            if words and score:
                ends = [whole_word(backend, context, window.word_ids[at]) for at in (first, last)]
            text = context[ends[0][0] : ends[1][1]]
            low = ends[0][0] + len(text) - len(text.lstrip())
            span = (low, low + len(text.strip()))
            if text.strip():
                scores[span] = max(scores.get(span, 0), score)
    scores |= {(0, 0): null} if impossible else {}
    return [
        {"score": scores[low, high], "start": low, "end": high, "answer": context[low:high]}
        for low, high in sorted(scores, key=scores.get, reverse=True)[:top_k]
    ]


def whole_word(backend, context, word):
    return backend.encode(context, add_special_tokens=False).word_to_chars(word)


@pytest.mark.parametrize(
    ("architecture", "tokenizer"),
    [
        ("BertForQuestionAnswering", word_pieces),
        pytest.param("BertForQuestionAnswering", byte_level, marks=pytest.mark.sweep),
        pytest.param(
            "LlamaForQuestionAnswering",
            lambda: byte_level(padding_side="left"),
            marks=pytest.mark.sweep,
        ),
    ],
)
def test_spans_of_short_and_long_contexts(architecture, tokenizer, tmp_path):
    folder = saved(tmp_path, architecture, tokenizer(), **ENCODER)
    ours = models.pipeline(folder)
    words = tokenizer is word_pieces  # the others make a token of each space, which is in no word
    for context in (SINGING[:21], SINGING):
        theirs = reference(folder, "who?", context, CONTEXT, CONTEXT // 2, 4, words)
        assert_answers(ours("who?", context, top_k=4, align_to_words=words), theirs)
    options = {"align_to_words": False, "handle_impossible_answer": True}
    theirs = reference(folder, "cat?", SINGING, 18, 3, 30, words=False, impossible=True)
    assert_answers(ours("cat?", SINGING, top_k=30, max_seq_len=18, doc_stride=3, **options), theirs)


@pytest.mark.download
@pytest.mark.sweep
def test_real_answers():
    name = "distilbert/distilbert-base-cased-distilled-squad"
    expected = {
        "Who designed the bridge?": "Isambard Kingdom Brunel",
        "What did the paint cost?": "£10 million",
    }
    ours = models.pipeline(name)(list(expected), HISTORY, top_k=3)
    assert [best["answer"] for best, *_ in ours] == list(expected.values())
    assert_answers(ours, [reference(name, question, HISTORY, 384, 128, 3) for question in expected])
