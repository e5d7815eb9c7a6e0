"""What older checkpoints did not hold is supplied as they are read."""

import shutil

import jax
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit import callbacks
from nnkit.storage import migrations
from tests.callbacks.test_callbacks import resumed, weight
from tests.storage import test_golden_format_2 as golden
from tests.support import ROOT, close, refused
from tests.training.runs import MODEL, fit

STOPPED = ROOT / "tests" / "golden" / "format-1" / "stopped"


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    folder = ROOT / "tests" / "golden" / "format-1" / "run"
    shutil.copytree(folder / "checkpoints", tmp_path, dirs_exist_ok=True)
    close(fit(tmp_path).state, nk.load_weights(folder / "weights", MODEL), 1e-3)


@pytest.mark.parametrize(("monitor", "best"), [("val_loss", 0.7), ("loss", 0.2)])
def test_a_stopped_run_of_format_1_goes_on(tmp_path, monitor, best):
    shutil.copytree(STOPPED, tmp_path / "run")
    stopper = callbacks.early_stopping(patience=1)
    assert len(resumed(tmp_path, stopper).history["loss"]) == 4
    close(weight(resumed(tmp_path, callbacks.early_stopping(monitor, patience=3)).state), best)


def test_a_stop_of_format_1_holds_if_a_users_callback_could_have_made_it(tmp_path):
    shutil.copytree(STOPPED, tmp_path / "run")
    assert len(resumed(tmp_path, lambda _: None).history["loss"]) == 4
    assert len(resumed(tmp_path, callbacks.Callback()).history["loss"]) == 8


def test_a_checkpoint_of_format_2_resumes_without_its_first_callback(tmp_path):
    shutil.copy(golden.FOLDER / "runs" / "monitors" / "step-0000000004.safetensors", tmp_path)
    options = {"loss": "cross_entropy", "optimizer": golden.SGD, "batch_size": 4, "epochs": 3}
    options |= {"validation": 0.25, "checkpoint_dir": tmp_path, "resume": True, "progress": False}
    stopper = nk.callbacks.early_stopping(patience=1, min_delta=99)
    run = nk.fit(golden.MODEL, (golden.X, golden.Y), callbacks=[stopper], **options)
    assert len(run.history["loss"]) == 2  # it remembers the best of the first epoch


@pytest.mark.parametrize(
    ("kind", "other", "message"),
    [
        ("adam", {"optimizer": optax.adamw(0.01)}, "differs in its optimizer"),
        ("bfloat16", {"optimizer": optax.adamax(0.01)}, "another optimizer"),
        ("bfloat16", {"model": nk.replace(golden.MODEL, nk.tanh, nk.relu())}, "another model"),
        ("bfloat16", {"data": (-golden.X, golden.Y)}, "differs in its data"),
    ],
)
def test_a_checkpoint_of_format_2_knows_its_run(tmp_path, monkeypatch, kind, other, message):
    shutil.copy(golden.FOLDER / "runs" / kind / "step-0000000004.safetensors", tmp_path)
    options = golden.RUNS[kind]() | other
    monkeypatch.setitem(golden.RUNS, kind, lambda: options)
    if kind == "adam" and (jax.__version__, optax.__version__) != ("0.10.2", "0.2.9"):
        pytest.skip("traces compare only with those of the same versions")
    with refused(message):
        golden.trained(kind, tmp_path, callbacks.Callback())


def test_an_imported_recurrent_layer_gains_a_second_bias_and_its_moments():
    def tensors(*leaves):
        shapes = [(), (2,), (), *((3, 4) if "kernel" in leaf else (4,) for leaf in leaves)]
        numbered = {f"__nnkit__/run/{n}": np.ones(shape) for n, shape in enumerate(shapes)}
        return {
            f"lstm/{leaf}": np.ones(a) for leaf, a in zip(leaves, shapes[3:], strict=True)
        } | numbered

    old = tensors("bias", "kernel", "recurrent_kernel")
    new = tensors("bias", "kernel", "recurrent_bias", "recurrent_kernel")
    state = {"params": [a for a in old if a.startswith("lstm")], "frozen": [], "buffers": []}
    run = {"position": [1, 0, None], "due": None, "memories": []}
    description = {"state": state, "run": run, "identity": {"model": "old", "seed": 0}}
    migrated, description = migrations.checkpoint(
        old, description, migrations.Resumer(new, [], False, None)
    )
    assert jax.tree.map(np.shape, migrated) == jax.tree.map(np.shape, new)
    assert not migrated["lstm/recurrent_bias"].any()
    assert "lstm/recurrent_bias" in description["state"]["params"]
    assert "model" not in description["identity"] and description["identity"]["seed"] == 0


def test_lora_and_int8_files_of_a_recurrent_model_open_though_globs_now_reach_its_cell():
    """Release 2 wrote them after `lora(model, state, "*")` and `quantize(model, state)`."""
    folder = ROOT / "tests" / "golden" / "format-2" / "recurrent"
    model = nk.input("ids", (None, None)) >> nk.embedding(7, 4) >> nk.gru(3) >> nk.dense(2)
    base, outputs = nk.load_weights(folder / "base", model), np.load(folder / "outputs.npz")
    ids = np.arange(6).reshape(2, 3)
    adapted, start = nk.models.lora(model, base, "*", rank=2)
    trained = start.replace(params=jax.tree.map(np.ones_like, start.params))
    for state in (
        nk.models.load_adapters(folder / "adapters", trained),
        nk.load_weights(folder / "lora", adapted),
    ):
        assert len(state.params["gru_0"]) == 4
        close(nk.build(adapted)[1](state, ids), outputs["lora"])
    small, _ = nk.models.quantize(model, base)
    rounding = np.abs(outputs["int8"] - nk.build(model)[1](base, ids)).max()
    got = nk.build(small)[1](nk.load_weights(folder / "int8", small), ids)
    assert np.abs(got - outputs["int8"]).max() < 3 * rounding
