"""Each row of the layer table exports in both formats, and runs at sizes that it has not seen."""

import pytest

import nnkit as nk
from tests.export.exports import agrees, exported, resized
from tests.layers.table import TABLE, case
from tests.support import random_state, swept

# The inputs that are not `(batch, ..., features)`.
DECLARED = {
    ("add", "x0"): (None, 5, 4),
    ("add", "x1"): (4,),
    ("add", "x2"): (5, 1),
    ("subtract", "x0"): (4,),
    ("attention-bias", "x1"): (1, 2, None, None),
}


def free_but_features(array):
    features = array.shape[-1:] if array.ndim > 1 and array.dtype.kind == "f" else ()
    return (None,) * (array.ndim - len(features)) + features


def check_row(name, folder, suffix):
    _, x = case(name)
    shapes = {key: DECLARED.get((name, key), free_but_features(x[key])) for key in x}
    model = TABLE[name][0](*(nk.input(key, shapes[key], x[key].dtype) for key in x))
    state = random_state(model, x)
    run = exported(folder, model, state, x, suffix)
    assert tuple(None if isinstance(n, str) else n for n in run.shapes["x0"]) == shapes["x0"]
    examples = [resized(x, run.shapes), x]
    agrees(run, model, state, *(examples if suffix == "onnx" else examples[:1]))


@pytest.mark.parametrize("name", TABLE)
def test_every_layer_runs_in_onnx_runtime_at_two_sizes(name, tmp_path):
    check_row(name, tmp_path, "onnx")


@pytest.mark.slow
@pytest.mark.parametrize("name", swept(TABLE, list(TABLE)[::2]))
def test_every_layer_runs_as_stablehlo_at_another_size(name, tmp_path):
    check_row(name, tmp_path, "jax")
