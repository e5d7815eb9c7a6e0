"""A checkpoint's files come from one commit of the hub, or from its cache."""

import shutil

import huggingface_hub
import numpy as np
import pytest

from nnkit import models
from tests.models.hub.checkpoints import EMBEDDING, checkpoint, contents, write
from tests.models.hub.server import NAME, serving
from tests.support import close, refused, same, swept

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path / "cache", monkeypatch) as hub:
        yield hub


@pytest.fixture(params=swept(["offline", "refusing"], kept=["offline"]))
def disconnect(request, hub, monkeypatch):
    if request.param == "refusing":
        return lambda: setattr(hub, "is_down", True)
    return lambda: monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("lists_files", [True, False])
@pytest.mark.parametrize(
    ("source", "file"),
    [
        *(("embedder", file) for file in (*EMBEDDING, "tokenizer_config.json")),
        ("writer", "generation_config.json"),
    ],
)
def test_a_file_that_cannot_be_fetched_is_not_taken_as_absent(
    source, file, lists_files, hub, disconnect, request, tmp_path
):
    hub.push(request.getfixturevalue(source))
    hub.lists_files = lists_files
    models.pipeline(NAME)
    next((tmp_path / "cache").glob(f"*/snapshots/*/{file}")).unlink()
    disconnect()
    with refused(f"{file} of {NAME} is not in the cache", FileNotFoundError):
        models.pipeline(NAME)
    loaded = models.from_pretrained(NAME)
    if lists_files:
        with refused(f"{file} of {NAME} is not in the cache", FileNotFoundError):
            models.save_pretrained(tmp_path / "out", *loaded, like=NAME)
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("lists_files", [pytest.param(True, marks=pytest.mark.slow), False])
@pytest.mark.parametrize("files", [{}, EMBEDDING], ids=["plain", "with modules"])
def test_what_loaded_once_loads_from_the_cache(files, lists_files, hub, disconnect, tmp_path):
    hub.push(checkpoint(tmp_path / "source", files=files))
    hub.lists_files = lists_files
    models.pipeline(NAME)
    disconnect()
    embed = models.pipeline(NAME)
    close(embed("a b c d e"), models.pipeline(tmp_path / "source")("a b c d e"))
    models.save_pretrained(tmp_path / "out", embed.model, embed.state, like=NAME)
    assert contents(tmp_path / "out") == contents(tmp_path / "source")


@pytest.mark.parametrize("source", ["embedder", "writer"])
def test_a_call_needs_neither_the_hub_nor_the_folder(source, hub, request, tmp_path):
    folder = request.getfixturevalue(source)
    hub.push(folder)
    pipelines = [models.pipeline(NAME), models.pipeline(shutil.copytree(folder, tmp_path / "copy"))]
    shutil.rmtree(tmp_path / "cache")
    shutil.rmtree(tmp_path / "copy")
    hub.requests.clear()
    for pipeline in pipelines:
        assert np.array_equal(pipeline("a b c d e"), models.pipeline(folder)("a b c d e"))
    assert not hub.requests


def test_a_pipeline_from_the_cache_asks_the_hub_for_the_commit_alone(hub, embedder):
    hub.push(embedder)
    models.pipeline(NAME)
    hub.requests.clear()
    models.pipeline(NAME)
    assert hub.requests == [f"/{NAME}/resolve/main/config.json"]


def test_all_files_come_from_one_commit(hub, embedder, tmp_path, capfd):
    later = checkpoint(tmp_path / "later", files={}, seed=1)
    write(later, {"tokenizer.json": "{}"})
    hub.push(embedder)
    hub.after_download = lambda file: hub.push(later)
    close(models.pipeline(NAME)("a b c d e"), models.pipeline(embedder)("a b c d e"))
    assert "Fetching" not in capfd.readouterr().err
    same(models.from_pretrained(NAME)[1], models.from_pretrained(later)[1])


def test_a_subfolder_on_the_hub_is_saved_with_its_named_templates(hub, embedder, tmp_path):
    inner = shutil.copytree(embedder, tmp_path / "source" / "a" / "b")
    hub.push(write(inner, {"additional_chat_templates/tool_use.jinja": "x"}).parent.parent)
    loaded = models.from_pretrained(NAME, subfolder="a/b")
    models.save_pretrained(tmp_path / "out", *loaded, like=NAME, subfolder="a/b")
    assert contents(tmp_path / "out") == contents(inner)


TIMM = {"architecture": "resnet18", "num_classes": 1000, "pretrained_cfg": {"tag": "a1_in1k"}}


@pytest.mark.parametrize("on_hub", [False, True])
@pytest.mark.parametrize(
    ("added", "removed", "message"),
    [
        ({"adapter_config.json": {}}, [], "peft adapter"),
        ({"model.Q4_K_M.gguf": "GGUF"}, ["model.safetensors"], "GGUF format"),
        ({"model.Q4_K_M.gguf": "GGUF"}, ["config.json", "model.safetensors"], "GGUF format"),
        ({"onnx/model.onnx": ""}, ["model.safetensors"], "ONNX format"),
        ({"config.json": TIMM}, [], "library timm"),
    ],
)
def test_another_format_is_named(added, removed, message, on_hub, hub, writer, tmp_path):
    folder = write(shutil.copytree(writer, tmp_path / "source"), added)
    for name in removed:
        (folder / name).unlink()
    hub.push(folder)
    for load in (models.from_pretrained, models.pipeline):
        with refused(message, Exception):
            load(NAME if on_hub else folder)


def test_the_path_of_one_file(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"a/m.gguf": "GGUF", "model.safetensors": ""}))
    for path in ("a/m.gguf", tmp_path / "a/m.gguf", "someone/tiny/m.gguf"):
        with refused("GGUF format"):
            models.from_pretrained(path)
    with refused("Give the folder"):
        models.from_pretrained("model.safetensors")
    assert not hub.requests
