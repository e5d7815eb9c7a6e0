"""Each pretrained family exports with free sizes, also with adapters and quantized."""

import pytest

from nnkit import models
from tests.export.exports import agrees, exported
from tests.models.families import OPTIONS, example, family
from tests.support import random_state, swept

pytestmark = pytest.mark.slow


def check_family(name, folder, suffix):
    model, x = family(name)
    state = random_state(model, x)
    run = exported(folder, model, state, x, suffix)
    agrees(run, model, state, example(name, rows=2, length=10), tolerance=1e-4)


@pytest.mark.parametrize("name", swept(OPTIONS, "mixtral t5 clip convnext".split()))
def test_every_family_runs_in_onnx_runtime_at_other_sizes(name, tmp_path):
    check_family(name, tmp_path, "onnx")


@pytest.mark.parametrize("name", swept(OPTIONS, ["bart"]))
def test_every_family_runs_as_stablehlo_at_other_sizes(name, tmp_path):
    check_family(name, tmp_path, "jax")


@pytest.mark.sweep
@pytest.mark.parametrize("name", OPTIONS)
def test_every_family_exports_without_an_example(name, tmp_path):
    model, x = family(name)
    state = random_state(model, x)
    run = exported(tmp_path, model, state)
    assert not any("mask" in key for key in run.shapes)
    agrees(run, model, state, {key: x[key] for key in run.shapes}, tolerance=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("name", OPTIONS)
def test_every_family_exports_in_int8(name, tmp_path):
    model, x = family(name)
    model, state = models.quantize(model, random_state(model, x))
    agrees(exported(tmp_path, model, state, x), model, state, x, tolerance=2e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("suffix", ["onnx", "jax"])
@pytest.mark.parametrize("name", ["gpt2", "mixtral", "t5", "clip"])
def test_a_family_exports_in_four_bits(name, suffix, tmp_path):
    model, x = family(name)
    model, state = models.quantize(model, random_state(model, x), bits=4, group_size=8)
    run = exported(tmp_path, model, state, x, suffix)
    agrees(run, model, state, example(name, rows=2, length=10), tolerance=2e-4)
