"""`pipeline` picks a checkpoint's task, and loads what that needs."""

import json
import shutil
import sys

import jax
import numpy as np
import pytest

import nnkit as nk
from nnkit import models
from tests.pipelines.checkpoints import TEXTS
from tests.support import (
    close,
    refused,
)


def test_each_checkpoint_has_its_task_and_an_empty_list_gives_an_empty_result(pipes):
    for task, pipe in pipes.items():
        assert pipe.task == task and task in repr(pipe)
        assert len(pipe([])) == 0
        assert {len(array) for array in pipe.encode([]).values()} == {0}
    assert pipes["sentence-embedding"]([]).shape == (0, 8)


def test_a_task_that_the_checkpoint_lacks(folders):
    with refused("BertModel, which has no head for the task 'fill-mask'.*'sentence-embedding'"):
        models.pipeline(folders["sentence-embedding"], task="fill-mask")
    with refused("no head for the task 'sentence-embedding'"):
        models.pipeline(folders["image-classification"], task="sentence-embedding")
    with refused("Did you mean 'reranking'"):
        models.pipeline(folders["fill-mask"], task="rerank")
    with refused("takes the checkpoint first"):
        models.pipeline("fill-mask")


def test_a_missing_tokenizer_or_extra(folders, tmp_path, monkeypatch):
    ignored = shutil.ignore_patterns("tokenizer*", "vocab*")
    shutil.copytree(folders["fill-mask"], tmp_path, ignore=ignored, dirs_exist_ok=True)
    with refused("has no tokenizer", FileNotFoundError):
        models.pipeline(tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with refused("'pipelines' extra", ImportError):
        models.pipeline(folders["fill-mask"])


def test_a_checkpoints_own_code_never_runs(folders, tmp_path):
    shutil.copytree(folders["sentence-embedding"], tmp_path, dirs_exist_ok=True)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    names = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(names))
    try:
        models.pipeline(tmp_path)
    except nk.NNKitError as error:
        assert "runs no code" in str(error)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantize": True}])
@pytest.mark.sweep
def test_smaller_weights(options, embed, folders, tmp_path):
    small = models.pipeline(folders["sentence-embedding"], **options)
    dtypes = {leaf.dtype.name for leaf in jax.tree.leaves(small.state)}
    assert options.get("dtype", "int8") in dtypes
    assert small(TEXTS).dtype == np.float32
    close(small(TEXTS), embed(TEXTS), 0.05)
    models.save_pretrained(tmp_path, small.model, small.state, like=folders["sentence-embedding"])
    close(models.pipeline(tmp_path)(TEXTS), small(TEXTS), 0.05)


@pytest.mark.parametrize("text", ["[", "3", '[{"type": "a"}]', '[{"path": 1}]'])
def test_a_damaged_list_of_modules(text, folders, tmp_path):
    source = folders["sentence-embedding"]
    folder = shutil.copytree(source, tmp_path / "copy")
    (folder / "modules.json").write_text(text)
    loaded = models.from_pretrained(folder)
    with refused("modules.json of .* is not a list of modules"):
        models.pipeline(folder)
    with refused("modules.json of .* is not a list of modules"):
        models.save_pretrained(tmp_path / "out", *loaded, like=folder)
    models.save_pretrained(folder, *loaded, like=source)
    assert not (folder / "modules.json").exists()
