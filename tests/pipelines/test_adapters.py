"""Pipelines of adapters and of quantized checkpoints."""

import pickle

import numpy as np
import pytest

import nnkit as nk
from nnkit import models
from tests.models.hub.test_adapters import tuned
from tests.pipelines.chats import chat_folder
from tests.support import close, refused, swept


@pytest.mark.parametrize("quantize", swept([False, "int8", "int4"], ["int4"]))
def test_an_adapter_goes_on_its_base_with_its_own_tokenizer(quantize, tmp_path):
    base = chat_folder(tmp_path, width=32)
    chat = models.pipeline(base, quantize=quantize)
    model, state = tuned(chat.model, chat.state)
    models.save_pretrained(tmp_path / "adapter", model, state, like=base, merge=False)
    chat.tokenizer.chat_template = "{{ messages[0].content }}"
    chat.tokenizer.save_pretrained(tmp_path / "adapter")
    ids = np.array([chat.tokenizer.encode("xyz")])
    logprobs = nk.functional.log_softmax(nk.build(model)[1](state, ids))[0, [0, 1], ids[0, 1:]]
    for name, options in [(tmp_path / "adapter", {}), (base, {"adapter": tmp_path / "adapter"})]:
        loaded = pickle.loads(pickle.dumps(models.pipeline(name, quantize=quantize, **options)))
        close(loaded.score([{"role": "user", "content": "xyz"}]), logprobs.sum(), 1e-4)
    assert abs(chat.score("xyz") - logprobs.sum()) > 0.01
    assert (np.uint32 in [a.dtype for a in loaded.state.buffers.get("tokens", {}).values()]) == (
        quantize == "int4"
    )


def test_an_adapters_head_decides_the_task_and_the_labels(folders, tmp_path):
    base = folders["sentence-embedding"]
    model, state = tuned(*models.from_pretrained(base, classes=3))
    state = state.unfreeze("classifier/*")
    models.save_pretrained(tmp_path, model, state, like=base, merge=False, labels=list("xyz"))
    classify = models.pipeline(tmp_path)
    scores = nk.functional.softmax(nk.build(model)[1](state, classify.encode("a b")))[0]
    answers = sorted(classify(["a b"], top_k=None)[0], key=lambda answer: answer["label"])
    assert [answer["label"] for answer in answers] == list("xyz")
    close(np.array([answer["score"] for answer in answers]), scores)
    with refused('quantize is False, True, "int8" or "int4"'):
        models.pipeline(base, quantize="nf4")
