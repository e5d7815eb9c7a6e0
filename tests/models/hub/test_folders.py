"""A save replaces a folder's checkpoint as a whole, even if it fails or is killed."""

import errno
import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.numpy

from nnkit import models
from nnkit.models.hub.folders import readable, replacing
from tests.models.hub.checkpoints import contents, write
from tests.support import same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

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
