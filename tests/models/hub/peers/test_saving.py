"""A saved folder gives its source's answers for every task, here and in the library that made it."""

import copy
import errno
import itertools
import shutil
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import nnkit as nk
from nnkit import models
from tests.models.hub.checkpoints import contents
from tests.pipelines.peers.test_speech_recognition import whisper_folder
from tests.pipelines.peers.test_text_generation import CHAT
from tests.pipelines.peers.tiny import (
    ENCODER,
    SIZES,
    TEMPLATE,
    assert_answers,
    byte_level,
    edit,
    saved,
    word_pieces,
)
from tests.support import close, labels, normal, refused, swept

TEXTS = ["The cat sat.", "A cat is singing, I think?"]
PAIRS = [("the cat", "a cat sat"), ("why?", "cats")]


def classifier(folder):
    options = {"id2label": {0: "a", 1: "b", 2: "c"}, "problem_type": "multi_label_classification"}
    saved(folder, "BertForSequenceClassification", word_pieces(), **ENCODER, **options)


def tagger(folder):
    tags = dict(enumerate(["O", "B-PER", "I-PER"]))
    saved(folder, "BertForTokenClassification", word_pieces(), id2label=tags, **ENCODER)


def filler(folder):
    saved(folder, "RobertaForMaskedLM", byte_level(), **ENCODER)


def writer(folder):
    tokenizer = byte_level()
    tokenizer.chat_template = {"default": TEMPLATE, "tool_use": "tools"}
    saved(folder, "LlamaForCausalLM", tokenizer, **ENCODER)
    edit(folder / "generation_config.json", max_new_tokens=5, repetition_penalty=2.0)


def viewer(folder):
    processor = transformers.ViTImageProcessorPil(size={"height": 8, "width": 8}, image_std=[2] * 3)
    saved(folder, "ViTForImageClassification", processor, image_size=8, patch_size=4, **SIZES)


def encoder(folder):
    saved(folder, "BertModel", word_pieces(), **ENCODER)


def embedder(folder):
    encoder(folder / "body")
    body = modules.Transformer(str(folder / "body"), max_seq_length=8)
    rest = [modules.Pooling(16, ["cls", "weightedmean"]), modules.Dense(32, 5), modules.Normalize()]
    prompts = {"prompts": {"query": "a "}, "default_prompt_name": "query"}
    SentenceTransformer(modules=[body, *rest], **prompts).save(str(folder))


def reranker(folder):
    saved(folder / "body", "BertForSequenceClassification", word_pieces(), num_labels=1, **ENCODER)
    CrossEncoder(str(folder / "body"), activation_fn=torch.nn.Tanh(), max_length=7).save(
        str(folder)
    )


def plain_decoder(folder):
    saved(folder, "LlamaForCausalLM", byte_level(), **ENCODER)


def chat_decoder(folder):
    saved(folder, "LlamaForCausalLM", byte_level(chat_template=TEMPLATE), **ENCODER)


# Each source, with its task and what it is asked.
SOURCES = {
    "classifier": (classifier, "text-classification", TEXTS),
    "tagger": (tagger, "token-classification", TEXTS),
    "filler": (filler, "fill-mask", "a <mask> sat"),
    "writer": (writer, "text-generation", CHAT),
    "viewer": (viewer, "image-classification", Image.fromarray(np.uint8(labels(256, 9, 9, 3)))),
    "listener": (
        whisper_folder,
        "automatic-speech-recognition",
        {"raw": normal(8000) / 10, "sampling_rate": 16000},
    ),
    "encoder": (encoder, "sentence-embedding", TEXTS),
    "embedder": (embedder, "sentence-embedding", TEXTS),
    "plain decoder": (plain_decoder, "sentence-embedding", TEXTS),
    "chat decoder": (chat_decoder, "sentence-embedding", TEXTS),
    "reranker": (reranker, "reranking", PAIRS),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @cache
    def written(name):
        folder = tmp_path_factory.mktemp("source")
        SOURCES[name][0](folder)
        return folder

    return written


def listed(answers):
    return answers.tolist() if isinstance(answers, np.ndarray) else answers


def peer_answers(name, folder):
    _, task, inputs = SOURCES[name]
    if task == "sentence-embedding":
        return SentenceTransformer(str(folder)).encode(inputs).tolist()
    if task == "reranking":
        return CrossEncoder(str(folder)).predict(inputs).tolist()
    options = {"do_sample": False} if task == "text-generation" else {}
    answers = transformers.pipeline(task, str(folder))(copy.copy(inputs), **options)
    return jax.tree.map(lambda a: a.item() if isinstance(a, np.generic) else a, answers)


@pytest.mark.parametrize("name", swept(SOURCES, ["embedder", "reranker"]))
def test_a_folder_answers_as_its_source(name, source, tmp_path):
    _, task, inputs = SOURCES[name]
    pipeline = models.pipeline(source(name), task=task)
    expected = listed(pipeline(inputs))
    peer_expected = peer_answers(name, source(name))

    def save(folder):
        models.save_pretrained(folder, pipeline.model, pipeline.state, like=source(name))
        return folder

    fresh = save(tmp_path / "fresh")
    again = models.pipeline(fresh)
    assert again.task == task
    assert_answers(listed(again(inputs)), expected)
    assert_answers(peer_answers(name, fresh), peer_expected)

    # Whatever else is left, the files that a loader reads are those that were just checked.
    for other in {"embedder", "reranker"} - {name}:
        over = save(shutil.copytree(source(other), tmp_path / other))
        shutil.rmtree(over / "body")
        (over / "README.md").unlink()
        assert contents(over) == contents(fresh)


@pytest.mark.sweep
@pytest.mark.parametrize("name", SOURCES)
def test_a_save_over_any_other_is_whole_or_leaves_it(name, source, tmp_path):
    pipeline = models.pipeline(source(name), task=SOURCES[name][1])
    loaded = pipeline.model, pipeline.state
    models.save_pretrained(tmp_path / "fresh", *loaded, like=source(name))
    for other in SOURCES:
        ignored = shutil.ignore_patterns("body", "README.md")
        over = shutil.copytree(source(other), tmp_path / other, ignore=ignored)
        models.save_pretrained(over, *loaded, like=source(name))
        assert contents(over) == contents(tmp_path / "fresh")

    old = shutil.copytree(
        source("reranker" if name == "embedder" else "embedder"), tmp_path / "old"
    )
    before = contents(old)
    writes = [(Path, "write_text"), (Path, "write_bytes"), (safetensors.numpy, "save_file")]
    for failing in range(len(contents(tmp_path / "fresh"))):
        count = itertools.count()

        def failed(write, count=count, failing=failing):
            def call(*arguments):
                if next(count) == failing:
                    raise OSError(errno.ENOSPC, "No space left on device")
                return write(*arguments)

            return call

        with pytest.MonkeyPatch.context() as patch, refused("No space", OSError):
            for owner, method in writes:
                patch.setattr(owner, method, failed(getattr(owner, method)))
            models.save_pretrained(old, *loaded, like=source(name))
        assert contents(old) == before


@pytest.mark.slow
def test_the_tuned_weights_of_a_dense_module_are_saved(source, tmp_path):
    embed = models.pipeline(source("embedder"))
    model, state = models.lora(embed.model, embed.state, ["*/attention", "2_dense"], rank=2)
    state = state.replace(params=jax.tree.map(lambda leaf: leaf + 0.1, state.params))
    models.save_pretrained(tmp_path, model, state, like=source("embedder"))
    expected = embed.replace(model=model, state=state)(TEXTS)
    close(SentenceTransformer(str(tmp_path)).encode(TEXTS), expected, 1e-4)


POOLINGS = {
    "first": lambda hidden, mask: hidden[:, 0] >> nk.l2_normalize(),
    "max": lambda hidden, mask: nk.global_max_pool()(hidden, mask=mask),
    "mean": lambda hidden, mask: nk.global_avg_pool()(hidden, mask=mask) >> nk.l2_normalize(),
}


@pytest.mark.parametrize("like", swept(["encoder", "embedder", "reranker"], ["embedder"]))
@pytest.mark.parametrize("pooling", swept(POOLINGS, ["first"]))
def test_a_pooling_of_the_users_is_saved(pooling, like, source, tmp_path):
    body, state = models.from_pretrained(source(like))
    hidden, mask = nk.extract(body, ("blocks/0/mlp_norm", "mask"))
    model = POOLINGS[pooling](hidden, mask)
    models.save_pretrained(tmp_path, model, state, like=source(like))
    embed = models.pipeline(tmp_path)
    expected = nk.build(model)[1](state, embed.encode(TEXTS))
    close(embed(TEXTS), expected, 1e-4)
    close(SentenceTransformer(str(tmp_path)).encode(TEXTS), expected, 1e-4)
    with refused("nor its encoder with a pooling of sentence-transformers"):
        models.save_pretrained(tmp_path, model >> nk.tanh(), state, like=source(like))


def test_a_new_head_leaves_the_settings_of_the_old_one_behind(source, tmp_path):
    for like in ("embedder", "reranker"):
        loaded = models.from_pretrained(source(like), classes=3)
        models.save_pretrained(tmp_path, *loaded, like=source(like))
        assert not list(tmp_path.glob("*sentence*"))
        assert models.pipeline(tmp_path).task == "text-classification"
