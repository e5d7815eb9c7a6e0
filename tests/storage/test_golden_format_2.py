"""What release 2 saved opens whole: every form of weight, and every kind of run.

Each folder has what that release wrote, and what it computed from there.
`python -m tests.storage.test_golden_format_2` adds the folders that are missing. It changes no old one.
"""

import shutil

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit import models
from tests.support import ROOT, close, labels, normal, random_like, random_state, same
from tests.training import runs
from tests.training.runs import Crash, at_step, crash

FOLDER = ROOT / "tests" / "golden" / "format-2"
X, Y = normal(12, 4), labels(3, 12)
INPUT = nk.input("x", (None, 4))
TRUNK = INPUT >> nk.dense(4, use_bias=False) >> nk.batch_norm() >> nk.tanh()
MODEL = TRUNK >> nk.dense(3)
HEADS = {"age": TRUNK >> nk.dense(1), "price": TRUNK >> nk.dense(1)}
CONV = INPUT >> nk.reshape((2, 2, 1)) >> nk.conv(2, 2) >> nk.flatten()
SGD = optax.sgd(0.1, momentum=0.9)


def cast(dtype, model=MODEL):
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), random_state(model))


def adapted(model, state):
    return models.lora(model, state, "*", rank=2, alpha=3)


FORMS = {
    "plain": lambda: (MODEL, random_state(MODEL).freeze("dense_0/*")),
    "bfloat16": lambda: (MODEL, cast("bfloat16")),
    "heads": lambda: (HEADS, random_state(HEADS)),
    "tied": lambda: (
        tied := nk.tie(TRUNK >> nk.dense(4), "dense_1/kernel", "dense_0/kernel", transpose=True),
        random_state(tied),
    ),
    "int8": lambda: models.quantize(MODEL, random_state(MODEL)),
    "activations": lambda: models.quantize(MODEL, random_state(MODEL), activations=True),
    "weight_norm": lambda: models.weight_norm(MODEL, random_state(MODEL), "dense_*"),
    "spectral_norm": lambda: models.spectral_norm(MODEL, random_state(MODEL), "dense_*"),
    "lora": lambda: adapted(MODEL, random_state(MODEL)),
    "lora-bfloat16": lambda: adapted(MODEL, cast("bfloat16")),
    "lora-int8": lambda: adapted(*FORMS["int8"]()),
    "lora-conv": lambda: adapted(CONV, random_state(CONV)),
}


def of_form(name):
    return lambda: dict(zip(("model", "state"), FORMS[name](), strict=True))


def squared(predictions, targets):
    return (predictions - jax.nn.one_hot(targets, 3)) ** 2


def objective(net, batch, key):
    return squared(net(batch[0]), batch[1]).mean()


def batches():
    return grain.MapDataset.source(list(zip(X, Y, strict=True))).shuffle(0).batch(4)


def monitors():
    return [
        nk.callbacks.reduce_lr_on_plateau(patience=1, min_delta=9.0, factor=0.5),
        nk.callbacks.early_stopping(patience=9),
    ]


RUNS = {
    "adam": lambda: {"optimizer": optax.adam(0.01), "metrics": ["accuracy", "f1"]},
    "monitors": lambda: {"validation": 0.25, "callbacks": monitors()},
    "heads": lambda: {
        "model": HEADS,
        "data": (X, {"age": X[:, :1], "price": X[:, 1:2]}),
        "loss": "mse",
        "loss_weights": {"age": optax.linear_schedule(0, 1, 9)},
    },
    "own-loss": lambda: {"loss": squared, "accumulate": 2, "batch_size": 2},
    "objective": lambda: {"loss": None, "objective": objective},
    "transform": lambda: {"transform": lambda batch, key: (2 * batch[0], batch[1])},
    "list": lambda: {"data": list(batches())},
    "grain": lambda: {"data": batches().to_iter_dataset()},
    "scaled": lambda: {"precision": "float16"},
    "ema": lambda: {"ema": 0.5},
    "lookahead": lambda: {"optimizer": optax.lookahead(SGD, 2, 0.5)},
    "schedule-free": lambda: {"optimizer": optax.contrib.schedule_free_sgd(0.1)},
    "multi-steps": lambda: {"optimizer": optax.MultiSteps(SGD, 3)},
    "weight_norm": of_form("weight_norm"),
    "spectral_norm": of_form("spectral_norm"),
    "lora-int8": of_form("lora-int8"),
    "lora-bfloat16": of_form("lora-bfloat16"),
    "bfloat16": lambda: {"state": cast("bfloat16"), "optimizer": optax.adam(0.01)},
    "bfloat16-ema": lambda: {
        "state": cast("bfloat16"),
        "ema": 0.5,
        "validation": (X, Y),
        "callbacks": monitors(),
    },
    "float16": lambda: {"state": cast("float16")},
    "float16-frozen": lambda: {"state": cast("float16", TRUNK).freeze("*")},
    "loop": dict,
}


def trained(kind, folder, watcher):
    options = {"epochs": 3, "batch_size": 4, "checkpoint_dir": folder, "resume": True}
    options |= RUNS[kind]()
    options |= {"callbacks": [*options.get("callbacks", []), watcher], "progress": False}
    if kind == "loop":

        def step(state, batch, key):
            return {"mean": (state["mean"] + batch.mean()) / 2, "key": key}, {"loss": batch.var()}

        return nk.loop(step, {"mean": 0.0, "key": jax.random.key(0)}, X, **options)
    options = {"loss": "cross_entropy", "optimizer": SGD} | options
    return nk.fit(options.pop("model", MODEL), options.pop("data", (X, Y)), **options)


def numbers(state):
    """The floating leaves, in float32."""
    leaves = [a for a in jax.tree.leaves(state) if jnp.issubdtype(a.dtype, jnp.floating)]
    return [np.asarray(leaf, np.float32) for leaf in leaves]


def stored(path):
    with np.load(path) as file:
        return list(file.values())


@pytest.mark.parametrize("kind", RUNS)
def test_a_checkpoint_resumes_in_mid_epoch(kind, tmp_path):
    folder = FOLDER / "runs" / kind
    shutil.copy(folder / "step-0000000004.safetensors", tmp_path)
    starts = []
    run = trained(kind, tmp_path, nk.callbacks.Callback(on_start=lambda e: starts.append(e.state)))
    # Release 2 rounded each update of a half-precision weight, and the average that it showed.
    tolerance = 0.03 if "float16" in kind or kind == "scaled" else 1e-4
    close(
        numbers(starts[0]), stored(folder / "start.npz"), 2**-8 if kind == "bfloat16-ema" else 1e-6
    )
    *weights, losses = stored(folder / "end.npz")
    close(numbers(run.state), weights, tolerance)
    close(np.float32(run.history["loss"]), losses, tolerance)


def test_a_checkpoint_of_two_processes_resumes(tmp_path):
    shutil.copytree(FOLDER / "processes" / "checkpoints", tmp_path, dirs_exist_ok=True)
    expected = nk.load_weights(FOLDER / "processes" / "weights", runs.MODEL)
    close(runs.fit(tmp_path).state, expected, 1e-3)


@pytest.mark.parametrize("form", FORMS)
def test_a_model_and_its_weights_open(form):
    folder = FOLDER / "forms" / form
    model, fresh = FORMS[form]()
    loaded, state = nk.load(folder / "model")
    outputs = stored(folder / "outputs.npz")
    tolerance = 0.02 if "float16" in form else 1e-5
    close(numbers(nk.build(loaded)[1](state, X)), outputs, tolerance)
    for file in ("model", "weights"):
        opened = nk.load_weights(folder / file, model)
        same(jax.tree.leaves(opened), jax.tree.leaves(state))
        assert jax.tree.structure(opened) == jax.tree.structure(fresh)
    for file in ("adapters", "adapters-with-alpha") if form.startswith("lora") else ():
        same(models.load_adapters(folder / file, fresh), state)


def write_form(form, folder):
    model, state = FORMS[form]()
    if form.startswith("lora"):
        state = state.replace(params=random_like(state.params, scale=0.3))
        models.save_adapters(folder / "adapters", state)
        models.save_adapters(folder / "adapters-with-alpha", state, model)
    nk.save(folder / "model", model, state)
    nk.save_weights(folder / "weights", state)
    np.savez(folder / "outputs.npz", *numbers(nk.build(model)[1](state, X)))


def write_run(kind, folder):
    scratch = folder / "scratch"
    with pytest.raises(Crash):
        trained(kind, scratch, at_step(4, crash))
    shutil.copy(scratch / "step-0000000004.safetensors", folder)
    note = nk.callbacks.Callback(on_start=lambda e: np.savez(folder / "start", *numbers(e.state)))
    run = trained(kind, scratch, note)
    np.savez(folder / "end", *numbers(run.state), np.float32(run.history["loss"]))
    shutil.rmtree(scratch)


if __name__ == "__main__":
    for group, names, write in (("forms", FORMS, write_form), ("runs", RUNS, write_run)):
        for name in names:
            if not (folder := FOLDER / group / name).exists():
                folder.mkdir(parents=True)
                write(name, folder)
