"""What `export` promises beyond single layers: names, formats of weights, and its files."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import optax
import pytest

import nnkit as nk
from nnkit import models
from nnkit.export.onnx import writer
from nnkit.storage import container
from tests.compiler import random_graphs
from tests.export.exports import FORMATS, Onnx, agrees, exported
from tests.support import (
    close,
    labels,
    normal,
    python,
    random_like,
    random_state,
    refused,
    same,
    swept,
)

both_formats = pytest.mark.parametrize("suffix", FORMATS)
NONE = nk.ModelState()
X = nk.input("x", (None, 4))
STEPS = nk.input("x", (None, None, 4))
MLP = X >> nk.dense(300) >> nk.batch_norm() >> nk.relu() >> nk.dense(3, name="logits")
TIED = nk.tie(
    nk.input("ids", (None, None))
    >> nk.embedding(50, 16, name="tokens")
    >> nk.conv(16, 2, padding="causal")
    >> nk.dense(16)
    >> nk.dense(50, name="head"),
    "head/kernel",
    "tokens/table",
    transpose=True,
)
IDS = labels(50, 3, 5)


def stored(run):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in run.graph.initializer}


@pytest.mark.slow
def test_a_trained_model_runs_in_a_process_without_jax(tmp_path):
    x = normal(256, 4)
    classes = x[:, :3].argmax(1)
    options = {"optimizer": optax.adam(1e-2), "epochs": 10, "progress": False}
    run = nk.fit(MLP, (x, classes), loss="cross_entropy", **options)
    nk.export(tmp_path / "model.onnx", MLP, run.state)
    np.save(tmp_path / "x.npy", x)
    code = (
        "import sys; sys.modules.update(jax=None, jaxlib=None, nnkit=None)\n"
        "import numpy, onnxruntime\n"
        "session = onnxruntime.InferenceSession(sys.argv[1] + '/model.onnx')\n"
        "(y,) = session.run(['logits'], {'x': numpy.load(sys.argv[1] + '/x.npy')})\n"
        "numpy.save(sys.argv[1] + '/y.npy', y)"
    )
    python("-c", code, tmp_path)
    logits = np.load(tmp_path / "y.npy")
    close(logits, nk.build(MLP)[1](run.state, x), 1e-4)
    assert (logits.argmax(1) == classes).mean() > 0.9


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (MLP, ["logits"]),
        ({"naïve 層/y": X >> nk.relu(), "copy": X, "again": X}, ["again", "copy", "naïve 層/y"]),
        ((X >> nk.relu(), X >> nk.tanh(name="last")), ["relu_0", "last"]),
        ({"a": {"b": X, "c": [X, X]}}, ["a.b", "a.c.0", "a.c.1"]),
        (
            X >> nk.reshape((2, 2)) >> nk.lstm(2, return_state=True, name="memory"),
            ["memory.0", "memory.1.0", "memory.1.1"],
        ),
        ({"value_3": X >> nk.dense(2), "dense_0/bias": X}, ["dense_0/bias", "value_3"]),
    ],
)
def test_outputs_keep_their_names(model, names, tmp_path):
    state = random_state(model)
    run = exported(tmp_path, model, state)
    assert run.outputs == names
    agrees(run, model, state, normal(3, 4))


def test_inputs_keep_their_names_and_an_output_gives_way(tmp_path):
    odd = [nk.input(name, (None, None)) for name in ("1 größe", "value_1", "max")]
    model = {"max": nk.concatenate(*odd)}
    with pytest.warns(UserWarning, match="'max' is 'max_output'"):
        run = exported(tmp_path, model, NONE)
    assert run.outputs == ["max_output"]
    agrees(
        run, model, NONE, {"1 größe": normal(2, 1), "value_1": normal(2, 2), "max": normal(2, 3)}
    )


@both_formats
def test_an_optional_input_is_required_or_left_out(suffix, tmp_path):
    model = STEPS >> nk.global_avg_pool().using(mask=nk.input("mask", (None, None), optional=True))
    x = {"x": normal(2, 3, 4), "mask": [[1, 1, 0], [1, 0, 0]]}
    assert list(exported(tmp_path, model, NONE, None, suffix).shapes) == ["x"]
    assert list(exported(tmp_path, model, NONE, x | {"mask": None}, suffix).shapes) == ["x"]
    run = exported(tmp_path, model, NONE, x, suffix)
    assert run.shapes["mask"] == run.shapes["x"][:2]
    agrees(run, model, NONE, {"x": normal(1, 5, 4), "mask": np.arange(5)[None] < 2})


def test_hooks_are_left_out(tmp_path):
    model = STEPS >> nk.fn(jnp.sin)
    hooked = nk.hook(model, "fn_0", forward=print, backward=print)
    agrees(exported(tmp_path, hooked, NONE), model, NONE, normal(1, 5, 4))


def adapted(model, state):
    model, state = models.lora(model, state, ["*", "conv_0"], rank=2)
    return model, state.replace(params=random_like(state.params, scale=0.1))


WEIGHT_FORMATS = {
    "tie": lambda *plain: plain,
    "lora": adapted,
    "int8": models.quantize,
    "int8 activations": lambda *plain: models.quantize(*plain, activations=True),
    "lora on int8": lambda *plain: adapted(*models.quantize(*plain)),
    "int4": lambda *plain: models.quantize(*plain, bits=4, group_size=8),
    "weight norm": lambda *plain: models.weight_norm(*plain, "*"),
}


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
def test_every_format_of_weight_exports_and_is_stored_once(name, tmp_path):
    model, state = WEIGHT_FORMATS[name](TIED, random_state(TIED))
    run = exported(tmp_path, model, state)
    agrees(run, model, state, IDS, tolerance=1e-3 if "activations" in name else 1e-4)
    tables = [array.dtype for array in stored(run).values() if array.size == 50 * 16]
    if name == "int4":
        assert not tables and np.uint32 in [array.dtype for array in stored(run).values()]
    else:
        assert tables == [np.int8 if "int8" in name else np.float32]


@pytest.mark.parametrize("change", [WEIGHT_FORMATS["tie"], WEIGHT_FORMATS["int8"]])
def test_an_id_out_of_range_gives_nan(change, tmp_path):
    model = nk.input("ids", (None,)) >> nk.embedding(5, 2)
    (y,) = exported(tmp_path, *change(model, random_state(model)))(np.int32([-1, 0, 4, 5]))
    assert np.isnan(y).all(1).tolist() == [True, False, False, True]


def test_standard_layers_are_single_operations_between_two_transposes(tmp_path):
    model = nk.input("x", (None, 8, 8, 3)) >> nk.conv(4, 3, use_bias=False) >> nk.relu()
    model = model >> nk.batch_norm() >> nk.max_pool(2) >> nk.instance_norm()
    model = model >> nk.conv_transpose(4, 2, strides=2, use_bias=False) >> nk.avg_pool(2)
    model = model >> nk.layer_norm() >> nk.gelu()
    state = random_state(model)
    run = exported(tmp_path, model, state)
    assert " ".join(run.operations) == (
        "Transpose Conv Relu BatchNormalization MaxPool InstanceNormalization ConvTranspose "
        "AveragePool Transpose LayerNormalization Gelu Identity"
    )
    same(stored(run)["conv_0/kernel"], state.params["conv_0"]["kernel"].transpose(3, 2, 0, 1))
    model = STEPS >> nk.rnn(2) >> nk.gru(3) >> nk.lstm(2)
    state = random_state(model)
    run = exported(tmp_path, model, state)
    assert {"RNN", "GRU", "LSTM"} <= set(run.operations)
    agrees(run, model, state, normal(2, 5, 4))


def test_either_branch_of_a_cond_in_a_scan_runs(tmp_path):
    flag = nk.input("flag", (), bool)

    def cell(state, x):
        return nk.concatenate(state, x) >> nk.cond(flag, nk.dense(3), nk.dense(3) >> nk.tanh())

    model = STEPS >> nk.scan(cell, state_size=3)
    state = random_state(model)
    examples = [{"x": normal(2, 3, 4), "flag": np.array(value)} for value in (True, False)]
    agrees(exported(tmp_path, model, state), model, state, *examples)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_runs(dtype, tmp_path):
    state = random_state(TIED)
    expected = nk.build(TIED)[1](state, IDS)
    close(exported(tmp_path, TIED, state, precision=dtype)(IDS)[0], expected, 0.05)
    halves = jax.tree.map(lambda leaf: leaf.astype(dtype), state)
    run = exported(tmp_path, TIED, halves)
    assert stored(run)["tokens/table"].dtype == dtype
    from_rounded = nk.build(TIED)[1](jax.tree.map(np.float32, halves), IDS)
    rounding_error = np.abs(from_rounded - expected).max()
    assert np.abs(run(IDS)[0] - np.asarray(expected)).max() <= 3 * rounding_error


@pytest.mark.parametrize("seed", swept(range(40), kept=range(2)))
def test_random_graphs_export(seed, tmp_path):
    parts = [nk.dense(random_graphs.WIDTH) >> nk.batch_norm(), nk.softmax(0), nk.layer_norm()]
    model = random_graphs.draw(seed, [random_graphs.Part(part, None) for part in parts], 2)[0]
    state = random_state(model)
    x = normal(3, 4, random_graphs.WIDTH)
    agrees(exported(tmp_path, model, state, x), model, state, x, tolerance=1e-4)


def test_large_weights_go_to_a_file_of_their_own(tmp_path, monkeypatch):
    path = tmp_path / "a [1].onnx"
    with monkeypatch.context() as patch:
        patch.setattr(writer, "MAX_BYTES", 1000)
        for seed in (0, 1):
            state = random_state(MLP, seed=seed)
            nk.export(path, MLP, state)
            assert sorted(file.suffix for file in tmp_path.iterdir()) == [".data", ".onnx"]
            assert path.stat().st_size < 3000
            agrees(Onnx(path), MLP, state, normal(2, 4))
    nk.export(path, MLP, state)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("limit", [1000, writer.MAX_BYTES])
def test_a_failed_write_leaves_the_earlier_files(limit, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writer, "MAX_BYTES", limit)
    nk.export(tmp_path / "model.onnx", MLP, random_state(MLP))
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(container, "flush", full)
    with refused("Cannot write.*No space", OSError):
        nk.export(tmp_path / "model.onnx", MLP, random_state(MLP, seed=1))
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_bad_calls_get_clear_errors(tmp_path, monkeypatch):
    path = str(tmp_path / "MODEL.ONNX")
    with refused("does not know"):
        nk.export(path, X >> nk.relu(), random_state(MLP))
    with refused(r"expected shape \(None, 4\), got \(2, 5\)"):
        nk.export(path, MLP, random_state(MLP), x=normal(2, 5))
    with refused("Cannot write", FileNotFoundError):
        nk.export(tmp_path / "absent" / "model.onnx", MLP, random_state(MLP))
    monkeypatch.setitem(sys.modules, "onnx_ir", None)
    with refused("'onnx' extra", ImportError):
        nk.export(path, MLP, random_state(MLP))


@pytest.mark.sweep
def test_weights_past_two_gibibytes(tmp_path):
    rows = 2**19 + 8
    table = np.zeros((rows, 1024), np.float32)
    table[[0, -1]] = normal(2, 1024)
    model = nk.input("ids", (None,)) >> nk.embedding(rows, 1024, name="tokens")
    state = nk.ModelState({"tokens": {"table": table}})
    same(exported(tmp_path, model, state)(np.int32([0, rows - 1]))[0], table[[0, -1]])
    with refused('ends in ".onnx" has no such limit'):
        nk.export(tmp_path / "model.jax", model, state)
    for file in tmp_path.iterdir():
        file.unlink()
