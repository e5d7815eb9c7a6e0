"""`quantize=` gives what loading and then quantizing gives, without holding the floats."""

import json
import tracemalloc

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from nnkit import models
from nnkit.compiler.state import all_leaves
from nnkit.models.hub.pretrained import load
from nnkit.models.hub.repository import Repository
from tests.support import random_state, refused, same, swept

OPTIONS = {True: {"activations": True}, "int8": {"activations": True}, "int4": {"bits": 4}}


def checkpoint(folder, family="llama", vocab_size=72, width=96, depth=1):
    config = {"model_type": family, "vocab_size": vocab_size, "hidden_size": width}
    config |= {"num_hidden_layers": depth, "num_attention_heads": 2, "num_key_value_heads": 2}
    config |= {"intermediate_size": 80}
    sizes = {"vocab_size": vocab_size, "width": width, "depth": depth, "heads": 2, "hidden": 80}
    if family == "mixtral":
        config |= {"num_local_experts": 3, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
        sizes |= {"experts": 3, "kv_heads": 2}
    (folder / "config.json").write_text(json.dumps(config))
    model = getattr(models, family)(**sizes)
    models.save_pretrained(folder, model, random_state(model, dtype="float32"), like=folder)
    return Repository(folder, None)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("llama"))


def check(repository, quantize, dtype="float32", **options):
    model, state = load(repository, dtype, quantize=quantize, **options)
    wanted = models.quantize(*load(repository, dtype, **options), **OPTIONS[quantize])
    assert model == wanted[0]
    same(state, wanted[1])
    assert [a.dtype for a in jax.tree.leaves(state)] == [
        a.dtype for a in jax.tree.leaves(wanted[1])
    ]
    return state


@pytest.mark.parametrize("dtype", swept(["float32", "bfloat16"], ["float32"]))
@pytest.mark.parametrize("quantize", OPTIONS)
def test_it_is_loading_and_then_quantizing(llama, quantize, dtype):
    check(llama, quantize, dtype)


@pytest.mark.sweep
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_stacks_of_experts(quantize, tmp_path):
    check(checkpoint(tmp_path, "mixtral"), quantize)


@pytest.mark.sweep
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_with_sharding(llama, quantize):
    state = check(llama, quantize, sharding="fsdp")
    for path in state.frozen_buffers:
        leaf = all_leaves(state)[path][1]
        assert leaf.addressable_shards[0].data.size * jax.device_count() == leaf.size


def test_a_rule_may_name_the_steps(llama):
    rules = {"head/kernel_step": PartitionSpec(None, "data")}
    sharding = Mesh(np.array(jax.devices()), ("data",)), rules
    _, state = load(llama, "float32", quantize="int4", sharding=sharding)
    assert state.buffers["head"]["kernel_step"].sharding.spec == rules["head/kernel_step"]


def test_a_fresh_head_stays_trainable(llama):
    _, state = load(llama, "float32", quantize="int4", classes=3)
    same(state.params["classifier"], load(llama, "float32", classes=3)[1].params["classifier"])
    assert state.buffers["tokens"]["table"].dtype == np.uint32


@pytest.mark.parametrize("quantize", ["int2", "nf4", 4, 1, None, ["int4"]])
def test_an_unknown_option(llama, quantize):
    with refused('quantize is False, True, "int8" or "int4"'):
        load(llama, "float32", quantize=quantize)


@pytest.mark.sweep
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_the_host_holds_one_float_tensor(quantize, tmp_path):
    repository = checkpoint(tmp_path, vocab_size=30_000, width=256)
    load(repository, "float32", quantize=quantize)  # compiles
    tracemalloc.start()
    try:
        _, state = load(repository, "float32", quantize=quantize)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    size, tensor = sum(leaf.nbytes for leaf in jax.tree.leaves(state)), 4 * 30_000 * 256
    assert peak < 1.3 * size + 1.25 * tensor  # a strip of 64 columns is a quarter of this table
