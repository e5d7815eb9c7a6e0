"""The folders of peft adapters: finding the base, what is refused, and saves that fail."""

import errno
import itertools
import json
import shutil
from pathlib import Path

import huggingface_hub
import jax
import pytest
import safetensors.numpy
import transformers

import nnkit as nk
from nnkit import models
from nnkit.compiler.state import flat
from nnkit.models.hub.folders import readable
from nnkit.models.hub.peft.loading import Adapter, add_adapter
from nnkit.models.hub.repository import Repository
from tests.models.hub.checkpoints import GENERATING, checkpoint, contents, write
from tests.models.hub.server import NAME, serving
from tests.models.hub.test_folders import copied, intercepted, visible
from tests.support import close, labels, random_like, refused, same, swept

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def tuned(model, state, where="*/attention", seed=0, **options):
    model, state = models.lora(model, state, where, rank=2, **options)
    return model, state.replace(params=random_like(state.params, seed, scale=0.1))


def output(model, state):
    return nk.build(model)[1](state, labels(31, 2, 5))


@pytest.fixture(scope="module")
def ours(writer):
    return tuned(*models.from_pretrained(writer), dropout=0.1)


@pytest.fixture(scope="module")
def saved(ours, writer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    models.save_pretrained(folder, *ours, like=writer, merge=False)
    return folder


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path / "cache", monkeypatch) as hub:
        yield hub


def edited(folder, **changes):
    return write(folder, {CONFIG: json.loads((folder / CONFIG).read_text()) | changes})


def test_an_adapter_opens_as_the_model_that_was_saved(ours, saved, writer):
    assert contents(saved).keys() == {CONFIG, WEIGHTS}
    for model, state in [
        models.from_pretrained(saved),
        models.from_pretrained(writer, adapter=saved),
    ]:
        assert model == ours[0]
        same(state, ours[1])


def test_a_base_is_found_from_another_working_folder(ours, writer, tmp_path, monkeypatch):
    monkeypatch.chdir(writer.parent.parent)
    inside = {"like": writer.parent.name, "subfolder": writer.name}
    models.save_pretrained(tmp_path, *ours, **inside, merge=False)
    monkeypatch.chdir(tmp_path)
    same(models.from_pretrained(".")[1], ours[1])


def test_an_adapter_on_the_hub_loads_offline_too(ours, saved, hub, monkeypatch):
    hub.push(saved)
    same(models.from_pretrained(NAME)[1], ours[1])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    same(models.from_pretrained(NAME)[1], ours[1])


def test_a_base_on_the_hub_is_pinned_to_its_commit(ours, writer, hub, tmp_path):
    hub.push(writer)
    models.save_pretrained(tmp_path / "out", *ours, like=NAME, merge=False)
    hub.push(checkpoint(tmp_path / "later", "llama", GENERATING, seed=1))
    same(models.from_pretrained(tmp_path / "out")[1], ours[1])
    with refused("has other weights.*strict=False"):
        models.from_pretrained(NAME, adapter=tmp_path / "out")
    state = models.from_pretrained(NAME, adapter=tmp_path / "out", strict=False)[1]
    same(state.params, ours[1].params)


def test_an_adapter_of_peft_knows_its_base_by_name_alone(adapter, writer, hub):
    hub.push(writer)
    safetensors.numpy.save_file(safetensors.numpy.load_file(adapter / WEIGHTS), adapter / WEIGHTS)
    for name in ("mirror/Tiny", "/on/another/machine", None):
        models.from_pretrained(NAME, adapter=edited(adapter, base_model_name_or_path=name))
    edited(adapter, base_model_name_or_path="someone/tiny-instruct")
    with refused("trained on someone/tiny-instruct, and someone/tiny has another name"):
        models.from_pretrained(NAME, adapter=adapter)
    models.from_pretrained(NAME, adapter=adapter, strict=False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": None}, "does not name its base.*adapter="),
        ({"base_model_name_or_path": "/no/such/base"}, "does not open.*adapter="),
        ({"r": 3}, "the rank 3"),
        ({"r": "2"}, "r must have"),
        ({"lora_dropout": 1.5}, "lora_dropout"),
        ({"rank_pattern": {"(": 2}}, "adapter_config.json"),
        ({"alpha_pattern": {"q_proj": "1"}}, "alpha"),
        ({"target_modules": ["q_proj"]}, "does not target"),
        ({"modules_to_save": ["norm"]}, "trains all of 'model.norm'"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
    ],
)
def test_a_config_that_cannot_be_followed(changes, message, adapter):
    with refused(message, Exception):
        models.from_pretrained(edited(adapter, **changes))


def test_folders_that_are_not_what_was_asked_for(adapter, saved, writer):
    with refused("holds no peft adapter"):
        models.from_pretrained(writer, adapter=writer)
    with refused("an adapter itself"):
        models.from_pretrained(saved, adapter=saved)
    (adapter / WEIGHTS).write_bytes((saved / WEIGHTS).read_bytes()[:-9])
    with refused(WEIGHTS):
        models.from_pretrained(adapter)
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    with refused("pickled", OSError):
        models.from_pretrained(adapter)


@pytest.mark.parametrize("dtype", swept(["float32", "bfloat16"], ["bfloat16"]))
@pytest.mark.parametrize("activations", swept([None, False, True], [True]))
def test_a_base_that_is_quantized_or_in_half_precision(dtype, activations, saved, writer, tmp_path):
    base = models.from_pretrained(writer, dtype=dtype)
    if activations is not None:
        base = models.quantize(*base, activations=activations)
    model, state = tuned(*base, dropout=0.1)
    models.save_pretrained(tmp_path, model, state, like=writer, merge=False)
    same(*(safetensors.numpy.load_file(folder / WEIGHTS) for folder in (tmp_path, saved)))
    again = add_adapter(*base, Adapter.read(Repository(saved, None)), Repository(writer, None))
    assert again[0] == model
    same(again[1], state)


def test_models_that_are_no_adapter_for_their_base(ours, writer, tmp_path):
    merged = models.merge_lora(*ours)
    cases = [
        (models.from_pretrained(writer), "has no adapters"),
        (tuned(*merged), "frozen weights 'blocks/0/attention/key_kernel'.*merge=True"),
        (tuned(*models.quantize(*merged)), "frozen weights 'blocks/0/attention/key_kernel'"),
        (tuned(*ours, "*/mlp", dropout=0.2), "one lora_dropout"),
    ]
    for pair, message in cases:
        with refused(message):
            models.save_pretrained(tmp_path / "out", *pair, like=writer, merge=False)
    assert not (tmp_path / "out").exists()


def test_an_adapter_never_replaces_a_model(ours, writer, tmp_path):
    base = shutil.copytree(writer, tmp_path / "base")
    with refused("holds a whole model"):
        models.save_pretrained(base, *ours, like=base, merge=False)
    assert contents(base) == contents(writer)


def test_a_save_that_fails_or_is_killed_leaves_one_whole_adapter(ours, adapter, writer, tmp_path):
    new = tmp_path / "new"
    models.save_pretrained(
        new, *tuned(*models.from_pretrained(writer), "*/mlp"), like=writer, merge=False
    )
    write(adapter, {"tokenizer.json": "mine"})
    for failing in itertools.count():
        out, steps, moments = (
            shutil.copytree(adapter, tmp_path / str(failing)),
            itertools.count(),
            [],
        )

        def fail(steps=steps, failing=failing, out=out, moments=moments):
            if next(steps) == failing:
                moments.append(Path(shutil.copytree(out, f"{out} killed")))
                raise OSError(errno.ENOSPC, "No space left on device")

        expected = contents(adapter) | contents(new)
        with pytest.MonkeyPatch.context() as patch:
            intercepted(patch, fail)
            try:
                copied(new, out)
            except OSError:
                expected = contents(adapter)
        assert visible(out) == expected
        if not moments:
            break
        left = visible(readable(moments[0]))
        assert any(
            all(left[n] == contents(a)[n] for n in (CONFIG, WEIGHTS)) for a in (adapter, new)
        )
    assert failing > 8


@pytest.mark.sweep
def test_an_adapter_is_sharded_like_its_base(ours, saved):
    model, state = models.from_pretrained(saved, sharding="fsdp")
    assert all(
        len(a.sharding.device_set) == jax.device_count() for a in flat(state.params).values()
    )
    close(output(model, state), output(*ours))


@pytest.mark.sweep
def test_a_tokenizer_with_added_tokens_stays_with_its_model(writer, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(writer)
    tokenizer.add_tokens(["<tool>"])
    model, state = tuned(*models.resize_vocabulary(*models.from_pretrained(writer), 32))
    for name, merge in [("whole", True), ("adapter", False)]:
        tokenizer.save_pretrained(tmp_path / name)
        models.save_pretrained(tmp_path / name, model, state, like=writer, merge=merge)
    like = tmp_path / "adapter"
    models.save_pretrained(tmp_path / "merged", *models.from_pretrained(like), like=like)
    for name in ("whole", "adapter", "merged"):
        assert (tmp_path / name / "tokenizer.json").read_text().count("<tool>") == 1
        close(output(*models.from_pretrained(tmp_path / name)), output(model, state), 1e-4)
