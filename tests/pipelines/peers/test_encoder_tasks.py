"""The tasks of encoders give the answers of transformers and of sentence-transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import sklearn.datasets
import torch
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from nnkit import models
from tests.pipelines.peers.tiny import (
    CONTEXT,
    ENCODER,
    SIZES,
    TEXTS,
    assert_answers,
    byte_level,
    edit,
    saved,
    word_pieces,
)
from tests.support import close, labels, refused

LONG = "the cat sat " * 30
PAIRS = [("the cat", "a cat sat"), ("", "cats"), ("why?", "")]
TAGS = dict(enumerate(["O", "B-PER", "I-PER", "I-LOC", "DATE"]))
PROSE = [
    "Angela Merkel met Wolfgang Schäuble at Siemens in New York City.",
    "A fine film, and a moving one.",
    "",
    "Dull. " * 9,
]


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    "options",
    [
        {"num_labels": 3},
        sweep({"num_labels": 3, "problem_type": "multi_label_classification"}),
        sweep({"num_labels": 1}),
        sweep({"num_labels": 1, "problem_type": "regression"}),
    ],
)
def test_text_classification(options, tmp_path):
    folder = saved(tmp_path, "BertForSequenceClassification", word_pieces(), **ENCODER, **options)
    ours, theirs = models.pipeline(folder), transformers.pipeline("text-classification", folder)
    pairs = [{"text": first, "text_pair": second} for first, second in PAIRS]
    for texts in (TEXTS, TEXTS[0], TEXTS[:1], pairs):
        for call in ({}, {"top_k": None}, {"top_k": 2, "function_to_apply": "none"}):
            assert_answers(ours(texts, **call), theirs(texts, **call))
    assert_answers(ours(["cat", LONG], truncation=True), theirs(["cat", LONG], truncation=True))


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize("tokenizer", [word_pieces, sweep(byte_level)])
def test_token_classification(tokenizer, tmp_path):
    folder = saved(tmp_path, "BertForTokenClassification", tokenizer(), id2label=TAGS, **ENCODER)
    ours, theirs = models.pipeline(folder), transformers.pipeline("ner", folder)
    assert any(ours(TEXTS))
    assert_answers(ours(TEXTS[2]), theirs(TEXTS[2], aggregation_strategy="simple"))
    for strategy in ("none", "simple", "first", "average", "max"):
        for ignored in (["O"], []):
            call = {"aggregation_strategy": strategy, "ignore_labels": ignored}
            assert_answers(ours(TEXTS, **call), theirs(TEXTS, **call))


def test_fill_mask(tmp_path):
    folder = saved(tmp_path, "BertForMaskedLM", word_pieces(), **ENCODER)
    ours, theirs = models.pipeline(folder), transformers.pipeline("fill-mask", folder)
    texts = ["The [MASK] sat.", "[MASK]", "[MASK] cats [MASK]?"]
    for call in ({}, {"top_k": 2}, {"targets": ["cat", "the", "Sat"]}):
        assert_answers(ours(texts, **call), theirs(texts, **call))
    assert_answers(ours(texts[0]), theirs(texts[0]))


def test_image_classification(tmp_path):
    processor = transformers.ViTImageProcessorPil(size={"height": 12, "width": 12})
    options = SIZES | {"image_size": 12, "patch_size": 4, "num_labels": 7}
    folder = saved(tmp_path, "ViTForImageClassification", processor, **options)
    ours, theirs = models.pipeline(folder), transformers.pipeline("image-classification", folder)
    pixels = labels(256, 20, 30, 3).astype(np.uint8)
    picture = Image.fromarray(pixels)
    upright = Image.Exif()
    upright[0x0112] = 6
    picture.save(tmp_path / "turned.jpg", exif=upright)
    images = [picture, picture.convert("L"), picture.convert("P"), str(tmp_path / "turned.jpg")]
    assert_answers(ours(images, batch_size=3), theirs(images))
    assert_answers(ours(pixels, top_k=9), theirs(picture, top_k=9))


@pytest.mark.parametrize(
    "classes",
    [
        ("contradiction", "neutral", "entailment"),
        sweep(("ENTAILMENT", "NEUTRAL", "CONTRADICTION")),
        sweep(("entailment", "not_entailment")),
    ],
)
def test_zero_shot_classification(classes, tmp_path):
    names = {
        "id2label": dict(enumerate(classes)),
        "label2id": {c: i for i, c in enumerate(classes)},
    }
    folder = saved(tmp_path, "BertForSequenceClassification", word_pieces(), **ENCODER, **names)
    task = "zero-shot-classification"
    ours, theirs = models.pipeline(folder, task=task), transformers.pipeline(task, folder)
    texts = [TEXTS[0], TEXTS[2], LONG]
    for candidates in (["cat", "a dog", "why"], "cat, sat", "cat"):
        for call in ({}, {"multi_label": True, "hypothesis_template": "the {}?"}):
            assert_answers(
                ours(texts, candidates, truncation=True, **call), theirs(texts, candidates, **call)
            )
    assert_answers(ours(texts[0], "cat, sat"), theirs(texts[0], "cat, sat"))


def assert_features(folder, images, has_pooler=True):
    """As transformers' pipeline, but with channels last, and no pooler that the checkpoint lacks."""
    task = "image-feature-extraction"
    pillow = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    ours, theirs = (
        models.pipeline(folder, task=task),
        transformers.pipeline(task, folder, image_processor=pillow),
    )
    hidden = np.array(theirs(images))
    pooled = np.array(theirs(images, pool=True)) if has_pooler else hidden[:, :, 0]
    close(np.array(ours(images)), np.moveaxis(hidden, 2, -1) if hidden.ndim == 5 else hidden, 1e-3)
    close(np.array(ours(images, pool=True)), pooled.reshape(len(images), 1, -1), 1e-3)
    close(ours(images[0], pool=True), pooled[0].reshape(1, -1), 1e-3)


PATCHES = SIZES | {"image_size": 12, "patch_size": 4}
STAGES = {"hidden_sizes": [8, 8], "depths": [1, 1]}


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("ViTModel", PATCHES),
        sweep("ViTForImageClassification", PATCHES),
        sweep("Dinov2ForImageClassification", PATCHES),
        sweep("CLIPVisionModel", PATCHES),
        sweep("CLIPVisionModelWithProjection", PATCHES),
        sweep("ConvNextModel", STAGES | {"num_stages": 2}),
    ],
)
def test_image_feature_extraction(architecture, options, tmp_path):
    processor = transformers.ViTImageProcessorPil(size={"height": 12, "width": 12})
    folder = saved(tmp_path, architecture, processor, **options)
    images = [Image.fromarray(pixels) for pixels in labels(256, 3, 20, 30, 3).astype(np.uint8)]
    assert_features(folder, images, has_pooler=architecture != "ViTForImageClassification")
    if architecture.endswith("Model"):
        assert models.pipeline(folder).task == "image-feature-extraction"


def embedder(folder, *later, **options):
    encoder = saved(folder / "encoder", "BertModel", word_pieces(), **ENCODER)
    first = modules.Transformer(encoder, max_seq_length=CONTEXT - 8)
    torch.manual_seed(0)
    SentenceTransformer(modules=[first, *later], **options).save(
        str(folder / "whole"), create_model_card=False
    )
    return models.pipeline(folder / "whole"), SentenceTransformer(str(folder / "whole"))


@pytest.mark.parametrize("include_prompt", [sweep(True), False])
def test_every_pooling_with_prompts(include_prompt, tmp_path):
    pooling = modules.Pooling(16, modules.Pooling.POOLING_MODES, include_prompt)
    prompts = {"query": "the q, ", "document": "d "}
    ours, theirs = embedder(tmp_path, pooling, prompts=prompts, default_prompt_name="document")
    for call in ({}, {"prompt_name": "query"}, {"prompt": ""}):
        close(ours(TEXTS, **call), theirs.encode(TEXTS, **call), 1e-4)


@pytest.mark.sweep
def test_dense_modules_and_a_shorter_context(tmp_path):
    later = [modules.Dense(16, 6), modules.Dense(6, 5, False, None), modules.Normalize()]
    ours, theirs = embedder(tmp_path, modules.Pooling(16, "cls"), *later, truncate_dim=4)
    close(ours([*TEXTS, LONG]), theirs.encode([*TEXTS, LONG]), 1e-4)


def test_an_unknown_module_is_refused(tmp_path):
    with refused("the module 'LayerNorm'"):
        embedder(tmp_path, modules.Pooling(16), modules.LayerNorm(16))


@pytest.mark.sweep
def test_the_older_files_of_an_embedding_model(tmp_path):
    folder = saved(tmp_path, "BertModel", byte_level(), **ENCODER)
    entries = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    listed = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{role}"}
        for at, (path, role) in enumerate(entries)
    ]
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    (tmp_path / "1_Pooling").mkdir()
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}
    edit(tmp_path / "1_Pooling/config.json", word_embedding_dimension=16, **flags)
    edit(tmp_path / "sentence_bert_config.json", max_seq_length=32, do_lower_case=True)
    close(models.pipeline(folder)(TEXTS), SentenceTransformer(folder).encode(TEXTS), 1e-4)


@pytest.mark.parametrize("architecture", ["BertModel", "BertForMaskedLM", "LlamaForCausalLM"])
@pytest.mark.sweep
def test_embeddings_of_a_checkpoint_without_such_files(architecture, tmp_path):
    folder = saved(tmp_path, architecture, byte_level(), **ENCODER)
    ours, theirs = models.pipeline(folder, task="sentence-embedding"), SentenceTransformer(folder)
    close(ours(TEXTS), theirs.encode(TEXTS), 1e-4)
    close(ours(TEXTS[0]), theirs.encode(TEXTS[0]), 1e-4)


@pytest.mark.parametrize(
    ("classes", "activation"), [(1, None), sweep(1, torch.nn.Tanh), sweep(3, None)]
)
def test_reranking(classes, activation, tmp_path):
    options = ENCODER | {"num_labels": classes}
    folder = saved(tmp_path, "BertForSequenceClassification", word_pieces(), **options)
    if activation:
        CrossEncoder(folder, activation_fn=activation()).save(folder, create_model_card=False)
    ours = models.pipeline(folder, task=None if activation else "reranking")
    theirs = CrossEncoder(folder)
    close(ours(PAIRS[0]), theirs.predict(PAIRS[0]), 1e-4)
    pairs = [*PAIRS, ("cat", LONG), (LONG, LONG)]
    close(ours(pairs), theirs.predict(pairs), 1e-4)


@pytest.mark.download
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        sweep("sentence-transformers/all-mpnet-base-v2"),
        sweep("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"),
        sweep("intfloat/e5-small-v2"),
    ],
)
def test_real_embeddings(name):
    close(models.pipeline(name)(PROSE), SentenceTransformer(name).encode(PROSE), 1e-4)


@pytest.mark.download
@pytest.mark.sweep
def test_a_real_reranker():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [("Whom did Merkel meet?", text) for text in PROSE]
    close(models.pipeline(name)(pairs), CrossEncoder(name).predict(pairs), 1e-4)


@pytest.mark.download
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "texts", "call"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", PROSE, {}),
        ("facebook/bart-large-mnli", [{"text": PROSE[1], "text_pair": "It is good."}] * 2, {}),
        ("dslim/bert-base-NER", PROSE, {"aggregation_strategy": "simple"}),
        ("dslim/bert-base-NER", PROSE, {"aggregation_strategy": "average"}),
        ("FacebookAI/roberta-base", ["Paris is the <mask> of France.", "<mask> is <mask>."], {}),
        ("answerdotai/ModernBERT-base", "Paris is the [MASK] of France.", {}),
        ("microsoft/resnet-50", None, {}),
        ("google/vit-base-patch16-224", None, {}),
    ],
)
def test_real_answers(name, texts, call):
    photographs = sorted(Path(sklearn.datasets.__file__).parent.glob("images/*.jpg"))
    inputs = texts or list(map(str, photographs))
    ours = models.pipeline(name)
    pillow = None if texts else transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    theirs = transformers.pipeline(ours.task, name, image_processor=pillow)
    assert_answers(ours(inputs, **call), theirs(inputs, **call))


@pytest.mark.download
@pytest.mark.sweep
def test_real_zero_shot_classification():
    name, task = "facebook/bart-large-mnli", "zero-shot-classification"
    ours, theirs = models.pipeline(name, task=task), transformers.pipeline(task, name)
    for call in ({}, {"multi_label": True}):
        arguments = PROSE[:2], ["politics", "cinema", "business"]
        assert_answers(ours(*arguments, **call), theirs(*arguments, **call))


@pytest.mark.download
@pytest.mark.sweep
@pytest.mark.parametrize(
    "name", ["facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50"]
)
def test_real_image_features(name):
    photographs = sorted(Path(sklearn.datasets.__file__).parent.glob("images/*.jpg"))
    assert_features(name, list(map(str, photographs)), has_pooler="vit" not in name)
