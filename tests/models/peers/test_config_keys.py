"""Each key that transformers reads from a family's config is followed, refused or without effect."""

import copy
import dataclasses
import inspect
import json
import re
import zlib
from functools import cache

import jax
import numpy as np
import pytest
import torch
import transformers

import nnkit as nk
from nnkit.graph.graph import Graph
from nnkit.models.families.family import FAMILIES
from tests.models.peers.families import (
    LLAMA_3,
    assert_agree,
    inputs_for,
    loaded,
    outputs_of,
    written,
)
from tests.models.peers.test_families import ARCHITECTURES
from tests.support import close, differ, swept

FIRST = {name: next(iter(f.architectures)) for f in FAMILIES.values() for name in f.architectures}
# transformers reads these in code that all its models share.
SHARED = {"is_causal", "num_labels", "layer_types", "sliding_window"}
ROPE = {"rope_scaling", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}
NOT_SETTINGS = {"architectures", "model_type", "transformers_version", "dtype", "return_dict"}
NOT_SETTINGS |= {"chunk_size_feed_forward"}  # it only reorders the draws of dropout
# Under these, keys count that otherwise would not.
ENABLING = {
    "Whisper": {"apply_spec_augment": True, "mask_feature_prob": 0.4}
    | {"mask_time_length": 2, "mask_feature_length": 1, "mask_time_prob": 0.4},
    "Llama": {"rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 8}},
}
OTHER_VALUES = {
    "rope_scaling": [{"rope_type": "linear", "factor": 2.0}, {"rope_type": "dynamic", "factor": 2}],
    "layer_types": [["full_attention", "sliding_attention", "full_attention"][:n] for n in (2, 3)],
    "rope_parameters": [{"rope_type": "default", "rope_theta": 3.0}],
}


def other_values(key, value):
    if key in OTHER_VALUES:
        return OTHER_VALUES[key]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [2 * value if value > 2 else value + 1, None]
    if isinstance(value, float):
        return [0.9 if value < 0.9 else value / 2]
    if isinstance(value, str):
        return ["silu", "gated-silu", "basic", "cls"]
    if isinstance(value, list | tuple):
        return [list(value[::-1])]
    return [True, False, 2, 0.9] if value is None else []


def peer_of(folder, architecture):
    """The model that transformers makes of the folder's config, with weights that its names decide."""
    config = transformers.AutoConfig.from_pretrained(folder)
    name = architecture.replace("Mistral", type(config).__name__.removesuffix("Config"))
    peer = getattr(transformers, name)(config).eval()
    for name, tensor in peer.state_dict().items():
        torch.manual_seed(zlib.crc32(name.encode()))
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if name.endswith("_var") else tensor.normal_(0, 0.4)
    return peer


def in_both_modes(peer, x):
    torch.manual_seed(0)
    np.random.seed(0)
    return outputs_of(peer.eval(), x), outputs_of(copy.deepcopy(peer).train(), x)


def acts_in_training_only(outputs, first_outputs):
    shapes = [jax.tree.map(np.shape, both) for both in (outputs, first_outputs)]
    return shapes[0] == shapes[1] and not differ(outputs[0], first_outputs[0])


def keys_read(folder, architecture, x):
    """The keys that transformers declares or looks up, each with its value."""
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = type(config)
    keys = {field.name for field in dataclasses.fields(kind)} | set(kind.attribute_map) | SHARED
    keys |= set(re.findall(r'kwargs\.(?:get|pop)\(\s*"(\w+)"', inspect.getsource(kind)))
    keys |= ROPE if hasattr(config, "rope_parameters") else set()
    look_up = kind.__getattribute__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "__getattribute__", lambda c, key: keys.add(key) or look_up(c, key))
        in_both_modes(peer_of(folder, architecture), x)

    def is_setting(key):
        member = inspect.getattr_static(kind, key, None)
        is_field = key in kind.__dataclass_fields__ and key in config.to_dict()
        is_settable = member is None or getattr(member, "fset", None)
        return key[0] != "_" and key not in NOT_SETTINGS and (is_field or is_settable)

    return {key: getattr(config, key, None) for key in sorted(keys) if is_setting(key)}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    @cache
    def prepare(architecture):
        folder = tmp_path_factory.mktemp(architecture)
        enabling = [values for start, values in ENABLING.items() if architecture.startswith(start)]
        written(folder, architecture, **(enabling or [{}])[0])
        x = inputs_for(Graph(loaded(folder)[0]).inputs)
        return folder, x, keys_read(folder, architecture, x)

    return prepare


@pytest.mark.slow
@pytest.mark.parametrize("architecture", swept(ARCHITECTURES, ["LlamaForTokenClassification"]))
def test_every_key(architecture, prepared, tmp_path):
    folder, x, keys = prepared(architecture)
    if architecture != FIRST[architecture]:  # the body's sizes are tried with the first head
        of_first = prepared(FIRST[architecture])[2]
        keys = {k: v for k, v in keys.items() if k not in of_first or isinstance(v, bool)}
    original = json.loads((folder / "config.json").read_text())
    first_model = loaded(folder)[0]
    first_outputs = in_both_modes(peer_of(folder, architecture), x)
    faults = []
    for key, value in ((k, other) for k, v in keys.items() for other in other_values(k, v)):
        text = json.dumps(original | {key: value})
        (tmp_path / "config.json").write_text(text)
        try:
            peer = peer_of(tmp_path, architecture)
            outputs = in_both_modes(peer, x)
            peer.save_pretrained(tmp_path)
        except Exception:  # no such checkpoint exists
            continue
        (tmp_path / "config.json").write_text(text)
        try:
            model, state = loaded(tmp_path)
            if model == first_model:
                close(outputs, first_outputs, nan=True)
            elif not acts_in_training_only(outputs, first_outputs):
                assert_agree(model, state, peer, x)
        except nk.NNKitError:
            continue
        except AssertionError:
            faults.append((key, value))
    assert not faults


@pytest.mark.parametrize("architecture", swept(dict.fromkeys(FIRST.values()), ["LlamaForCausalLM"]))
def test_a_value_of_the_wrong_type_is_named(architecture, prepared, tmp_path):
    folder, _, keys = prepared(architecture)
    original = json.loads((folder / "config.json").read_text())
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    first_model = loaded(folder)[0]
    numbers = {key: value for key, value in keys.items() if isinstance(value, int | float)}
    for key, value in numbers.items():
        for wrong in (str(value), float(value)) if type(value) is int else (str(value),):
            (tmp_path / "config.json").write_text(json.dumps(original | {key: wrong}))
            try:
                assert loaded(tmp_path)[0] == first_model, key
            except nk.NNKitError as error:
                assert key in str(error)
