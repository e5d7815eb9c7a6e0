"""Each row of the layer table exports in both formats, and runs at sizes that it has not seen."""

import pytest

import nnkit as nk
from tests.exports import agrees, exported, resized
from tests.support import random_state
from tests.table import TABLE, case

# These rows broadcast inputs that have no batch.
WITHOUT_BATCH = ("add", "subtract")


def freed(name, array):
    """An input with every size free, but for its features."""
    features = array.shape[-1:] if array.ndim > 1 and array.dtype.kind == "f" else ()
    return nk.input(name, (None,) * (array.ndim - len(features)) + features, array.dtype)


def prepared(name):
    _, x = case(name)
    inputs = [freed(key, array) for key, array in x.items()]
    model = TABLE[name][0](*inputs)
    return model, random_state(model, x), x, inputs[0].layer.options["shape"]


def check_free(name, declared, shape):
    if name not in WITHOUT_BATCH:
        assert [isinstance(size, str) for size in shape] == [size is None for size in declared]


@pytest.mark.parametrize("name", TABLE)
def test_every_layer_runs_in_onnx_runtime_at_two_sizes(name, tmp_path):
    model, state, x, declared = prepared(name)
    run = exported(tmp_path, model, state, x)
    check_free(name, declared, run.shapes["x0"])
    agrees(run, model, state, x, resized(x, run.shapes))


@pytest.mark.slow
@pytest.mark.parametrize("name", TABLE)
def test_every_layer_runs_as_stablehlo_at_another_size(name, tmp_path):
    model, state, x, declared = prepared(name)
    run = exported(tmp_path, model, state, x, "jax")
    check_free(name, declared, run.shapes["x0"])
    agrees(run, model, state, resized(x, run.shapes))
