"""Stored checkpoints resume: one of format 1 for each family, and of format 3 for each kind of run.

`python -m tests.training.test_golden_runs` adds the files of new families. It changes no old one.
"""

import shutil

import optax
import pytest

import nnkit as nk
from nnkit import models
from tests.storage import test_golden_format_2 as kinds
from tests.support import ROOT, close, labels, normal

FOLDER = ROOT / "tests" / "golden" / "format-1" / "families"
TEXT = {"vocab_size": 7, "max_length": 4, "width": 4, "depth": 1, "heads": 2, "hidden": 4}
TOKENS = labels(7, 4, 3), labels(7, 4, 3, seed=1)
IMAGES = normal(4, 8, 8, 3), labels(3, 4)

FAMILIES = {
    "mlp": (models.mlp(2, [4], 3, dropout=0.2), (normal(4, 2), labels(3, 4))),
    "vgg": (models.vgg(classes=3, stages=[[2]], pooled=2, hidden=[4]), IMAGES),
    "resnet": (models.resnet(classes=3, stem=2, widths=[4], depths=[1]), IMAGES),
    "vit": (models.vit(classes=3, size=8, patch=4, width=4, depth=1, heads=2, hidden=4), IMAGES),
    "gpt2": (models.gpt2(**TEXT), TOKENS),
    "llama": (models.llama(kv_heads=1, **TEXT), TOKENS),
    "llama-adapted": (models.llama(tied=True, **TEXT), TOKENS),
    "bert": (models.bert(classes=3, **TEXT), (TOKENS[0], labels(3, 4))),
}
QUICK = ("mlp", "llama-adapted")


def trained(family, folder, epochs, watcher=None):
    model, data = FAMILIES[family]
    state = None
    if family.endswith("adapted"):
        model, state = models.quantize(model, nk.build(model)[0](0))
        model, state = models.lora(model, state, ["tokens", "*/attention"], rank=2)
    run = nk.fit(
        model,
        data,
        loss="cross_entropy",
        optimizer=optax.sgd(0.05, momentum=0.9),
        state=state,
        epochs=epochs,
        checkpoint_dir=folder,
        resume=True,
        callbacks=[watcher or nk.callbacks.Callback()],
        progress=False,
    )
    return model, run


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in FAMILIES],
)
def test_a_checkpoint_of_format_1_resumes(family, tmp_path):
    (checkpoint,) = (FOLDER / family).glob("step-*")
    shutil.copy(checkpoint, tmp_path)
    starts = []
    watcher = nk.callbacks.Callback(on_start=lambda event: starts.append(event.step))
    model, run = trained(family, tmp_path, epochs=3, watcher=watcher)
    assert starts == [1]
    close(run.state, nk.load_weights(FOLDER / family / "weights", model), 1e-4)


@pytest.mark.parametrize("kind", ["monitors", "objective", "list", "lookahead", "loop"])
def test_a_checkpoint_of_format_3_resumes(kind, tmp_path):
    folder = ROOT / "tests" / "golden" / "format-3" / "runs" / kind
    shutil.copy(folder / "step-0000000004.safetensors", tmp_path)
    starts = []
    run = kinds.trained(
        kind, tmp_path, nk.callbacks.Callback(on_start=lambda e: starts.append(e.step))
    )
    *weights, losses = kinds.stored(folder / "end.npz")
    assert starts == [4]
    close((kinds.numbers(run.state), run.history["loss"]), (weights, losses.tolist()), 1e-4)


if __name__ == "__main__":
    for family in FAMILIES:
        folder = FOLDER / family
        if not folder.exists():
            trained(family, folder, epochs=1)
            (folder / ".lock").unlink()
            nk.save_weights(folder / "weights", trained(family, folder / "on", 3)[1].state)
            shutil.rmtree(folder / "on")
