"""Checkpoints come whole: from one commit of the hub, from its cache, or from a folder saved over."""

import errno
import itertools
import json
import os
import shutil
import string
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import transformers

from nnkit import models
from nnkit.models.hub.folders import readable, replacing
from tests.models.hub import NAME, serving
from tests.support import close, random_state, refused, same, swept

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
SIZES = {"vocab_size": 31, "max_length": 16, "width": 8, "depth": 1, "heads": 2, "hidden": 12}
CONFIG = {
    "vocab_size": 31,
    "max_position_embeddings": 16,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 12,
}
MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]
EMBEDDING = {
    "modules.json": MODULES,
    "1_Pooling/config.json": {"pooling_mode_cls_token": True},
    "sentence_bert_config.json": {"max_seq_length": 12},
    "config_sentence_transformers.json": {"prompts": {"q": "q "}, "default_prompt_name": "q"},
}
GENERATING = {"generation_config.json": {"max_new_tokens": 2}}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def checkpoint(folder, family="bert", files=EMBEDDING, seed=0):
    write(folder, files | {"config.json": CONFIG | {"model_type": family}})
    vocabulary = {token: place for place, token in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocabulary).save_pretrained(folder)
    model = getattr(models, family)(**SIZES)
    models.save_pretrained(folder, model, random_state(model, seed=seed), like=folder)
    return folder


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("writer"), "llama", GENERATING)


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


@pytest.mark.parametrize("lists_files", [True, False])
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
        ({"adapter_config.json": {}}, ["config.json", "model.safetensors"], "peft adapter"),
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


UNRELATED = {"README.md": "mine", "logs/run.csv": "1", "1_Pooling/notes.txt": "mine"}
OF_OTHER_SAVES = dict.fromkeys(
    """
    model-00001-of-00002.safetensors model.safetensors.index.json pytorch_model.bin vocab.txt
    adapter_config.json adapter_model.safetensors added_tokens.json chat_template.jinja
    additional_chat_templates/tool_use.jinja preprocessor_config.json sentence_xlnet_config.json
    """.split(),
    "{}",
)


def saved(source, folder):
    models.save_pretrained(folder, *models.from_pretrained(source), like=source)


def with_unrelated(source):
    return contents(source) | {name: text.encode() for name, text in UNRELATED.items()}


@pytest.mark.parametrize(("first", "second"), [("embedder", "writer"), ("writer", "embedder")])
def test_a_save_replaces_the_earlier_one_and_nothing_else(first, second, request, tmp_path):
    first, second = map(request.getfixturevalue, (first, second))
    out = write(shutil.copytree(first, tmp_path / "out"), UNRELATED | OF_OTHER_SAVES)
    (out / "config.json").chmod(0o640)
    saved(second, out)
    assert contents(out) == with_unrelated(second)
    assert not (out / "additional_chat_templates").exists()
    assert (out / "config.json").stat().st_mode & 0o777 == 0o640
    saved(second, tmp_path / "new")
    modes = {path.stat().st_mode for path in (tmp_path / "new").rglob("*.*")}
    assert modes == {(out / "README.md").stat().st_mode}


def test_a_tokenizer_that_waits_for_its_model_stays(writer, tmp_path):
    like = shutil.copytree(writer, tmp_path / "like", ignore=shutil.ignore_patterns("token*"))
    out = shutil.copytree(writer, tmp_path / "out", ignore=shutil.ignore_patterns("[cgm]*"))
    saved(like, out)
    assert contents(out) == contents(writer)


def intercepted(monkeypatch, before):
    """Call `before` ahead of each step that changes a folder, but not from within itself."""
    steps = [(os, name) for name in ("replace", "rename", "link", "unlink", "fsync")]
    steps += [(Path, "write_bytes"), (Path, "write_text"), (safetensors.numpy, "save_file")]
    busy = []

    def wrapped(function):
        def step(*arguments, **options):
            if not busy:
                busy.append(True)
                try:
                    before()
                finally:
                    busy.clear()
            return function(*arguments, **options)

        return step

    for owner, name in steps:
        monkeypatch.setattr(owner, name, wrapped(getattr(owner, name)))


def copied(source, folder):
    with replacing(folder) as draft:
        for name, content in contents(source).items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_bytes(content)


def visible(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(".")}


def assert_whole(folder, old, new):
    if (folder / "config.json").exists():
        assert visible(folder) in (with_unrelated(old), with_unrelated(new))
    else:
        assert contents(readable(folder)) == contents(new)


@pytest.mark.parametrize("lasts", [False, True], ids=["once", "from then on"])
def test_a_failure_at_any_step_leaves_one_whole_model(lasts, embedder, writer, tmp_path):
    for failing in itertools.count():
        out = write(shutil.copytree(writer, tmp_path / str(failing)), UNRELATED)
        steps = itertools.count()

        def fail(steps=steps, failing=failing):
            if (step := next(steps)) == failing or (lasts and step > failing):
                raise OSError(errno.ENOSPC, "No space left on device")

        expected = embedder
        with pytest.MonkeyPatch.context() as patch:
            intercepted(patch, fail)
            try:
                copied(embedder, out)
            except OSError as error:
                assert "Cannot write" in str(error)
                expected = writer
        if lasts:
            assert_whole(out, writer, embedder)
        else:
            assert visible(out) == with_unrelated(expected)
        if next(steps) <= failing:
            break
    assert failing > 30


def test_a_kill_at_any_step_leaves_one_whole_model(embedder, writer, tmp_path):
    out = write(shutil.copytree(embedder, tmp_path / "out"), UNRELATED)
    loaded = models.from_pretrained(writer)
    moments = []
    with pytest.MonkeyPatch.context() as patch:
        intercepted(patch, lambda: moments.append(shutil.copytree(out, f"{out}{len(moments)}")))
        models.save_pretrained(out, *loaded, like=writer)
    amid = [Path(moment) for moment in moments if not Path(moment, "config.json").exists()]
    assert len(amid) > 8
    same(models.pipeline(amid[4]).state, loaded[1])
    saved(amid[5], amid[5])
    for moment in map(Path, moments):
        assert_whole(moment, embedder, writer)
        copied(writer, moment)
        assert contents(moment) == with_unrelated(writer)


def test_saves_into_one_folder_take_turns(embedder, writer, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda source: copied(source, tmp_path), [embedder, writer] * 4))
    assert contents(tmp_path) in (contents(embedder), contents(writer))
