"""A pipeline has the tokenizer that `AutoTokenizer` gives, without importing PyTorch for it."""

import json
import subprocess
import sys

import pytest
import transformers

from nnkit.models.families.family import FAMILIES
from nnkit.models.hub.repository import Repository
from nnkit.pipelines.base import Assets
from nnkit.pipelines.tokenizer_class import CLASSES, tokenizer_class

NAMES = {name for names in CLASSES.values() for name in names if name} | {"LlamaTokenizer"}
DECLARED = [None, "PreTrainedTokenizerFast", *sorted(NAMES), *(f"{n}Fast" for n in sorted(NAMES))]


def test_each_class_is_the_one_that_auto_tokenizer_picks(tmp_path, monkeypatch):
    own_class = classmethod(lambda cls, *args, **options: cls)
    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "from_pretrained", own_class)
    checked = set()
    for family in FAMILIES:
        for declared in DECLARED:
            config, settings = {"model_type": family}, {"tokenizer_class": declared}
            if (name := tokenizer_class(config, settings)) != "AutoTokenizer":
                (tmp_path / "config.json").write_text(json.dumps(config))
                (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
                picked = transformers.AutoTokenizer.from_pretrained(tmp_path)
                assert getattr(transformers, name) is picked, (family, declared)
                checked.add((family, name))
    assert checked == {(family, name) for family in CLASSES for name in CLASSES[family] if name}


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({"tokenizer_class": "BertJapaneseTokenizer"}, {}),
        ({}, {"tokenizer_class": "BertJapaneseTokenizer"}),
        ({}, {"auto_map": {"AutoTokenizer": ["custom.Custom", None]}}),
        ({"model_type": "llama"}, {}),
    ],
)
def test_auto_tokenizer_decides_the_rest(config, settings):
    assert tokenizer_class({"model_type": "bert"} | config, settings) == "AutoTokenizer"


@pytest.mark.slow
def test_a_script_imports_no_pytorch(folders):
    code = "import sys; from nnkit import models; models.pipeline(sys.argv[1])('a b'); "
    code += "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, folders["text-classification"]], check=True)


@pytest.mark.download
@pytest.mark.sweep
@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "distilbert/distilgpt2",
        "dslim/bert-base-NER",
        "facebook/bart-large-cnn",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "google/flan-t5-small",
        "google-t5/t5-small",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai/whisper-tiny",
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_a_real_tokenizer(name):
    assets = Assets(Repository(name, None))
    assets.load_tokenizer()
    ours, theirs = assets.tokenizer, transformers.AutoTokenizer.from_pretrained(name)
    assert type(ours) is type(theirs)
    assert ours.backend_tokenizer.to_str() == theirs.backend_tokenizer.to_str()
    for key in ("special_tokens_map", "chat_template", "model_max_length", "name_or_path"):
        assert getattr(ours, key) == getattr(theirs, key)
