"""A tiny checkpoint and a pipeline for each task. peers/ compares answers with other libraries'."""

import pytest

from nnkit import models
from tests.pipelines.checkpoints import BERT, CONFIG, SIZES, TEXT_CONFIG, TEXT_SIZES, written


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    def bert(architecture, **options):
        model = models.bert(**TEXT_SIZES, **options)
        return written(tmp_path_factory.mktemp("bert"), model, architecture, BERT)

    gpt2 = TEXT_CONFIG | {
        "model_type": "gpt2",
        "n_inner": 12,
        "bos_token_id": 2,
        "eos_token_id": 99,
    }
    vit = CONFIG | {"model_type": "vit", "intermediate_size": 12, "image_size": 8, "patch_size": 4}
    return {
        "sentence-embedding": bert("BertModel"),
        "text-classification": bert("BertForSequenceClassification", classes=2),
        "token-classification": bert("BertForTokenClassification", classes=3, head="tokens"),
        "question-answering": bert("BertForQuestionAnswering", head="answers"),
        "fill-mask": bert("BertForMaskedLM", head="vocabulary"),
        "text-generation": written(
            tmp_path_factory.mktemp("gpt2"), models.gpt2(**TEXT_SIZES), "GPT2LMHeadModel", gpt2
        ),
        "image-classification": written(
            tmp_path_factory.mktemp("vit"),
            models.vit(classes=2, size=8, patch=4, **SIZES),
            "ViTForImageClassification",
            vit,
        ),
    }


@pytest.fixture(scope="session")
def pipes(folders):
    others = {
        "reranking": "text-classification",
        "image-feature-extraction": "image-classification",
    }
    pipes = {task: models.pipeline(folder) for task, folder in folders.items()}
    return pipes | {task: models.pipeline(folders[of], task=task) for task, of in others.items()}


@pytest.fixture(scope="session")
def zero_shot(folders):
    pipe = models.pipeline(folders["text-classification"], task="zero-shot-classification")
    return pipe.replace(labels=["not_entailment", "entailment"])


@pytest.fixture
def answer(pipes):
    return pipes["question-answering"]


@pytest.fixture
def embed(pipes):
    return pipes["sentence-embedding"]


@pytest.fixture
def classify(pipes):
    return pipes["text-classification"]


@pytest.fixture
def write(pipes):
    return pipes["text-generation"]
