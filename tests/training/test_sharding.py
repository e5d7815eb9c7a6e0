"""Many devices, and two processes, give the results of one device."""

import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import nnkit as nk
from tests.models.hub.checkpoints import checkpoint
from tests.support import ROOT, close, no_compilation, normal, refused, same
from tests.training import hosts, runs
from tests.training.runs import DATA, MODEL, fit

SMALL = nk.input("x", (None, 8)) >> nk.dense(8) >> nk.dropout(0.3) >> nk.dense(8)

pytestmark = pytest.mark.skipif(jax.device_count() != 8, reason="needs the eight CPU devices")


def cases(every, quick):
    return [
        case if case in quick else pytest.param(case, marks=pytest.mark.sweep) for case in every
    ]


def shardings(*quick):
    return pytest.mark.parametrize(
        "sharding", cases(["data", "fsdp", "rules"], quick), indirect=True
    )


@pytest.fixture
def sharding(request):
    if request.param != "rules":
        return request.param
    mesh = jax.make_mesh((2, 4), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
    return mesh, {"dense_0/kernel": P(None, "model"), "dense_1/kernel": P("model")}


def assert_close_runs(run, expected):
    close((run.state, run.history), (expected.state, expected.history), 1e-4)


@shardings("data", "fsdp", "rules")
@pytest.mark.parametrize("batch_size", cases([16, 13], [16]))
def test_fit(sharding, batch_size):
    assert_close_runs(fit(sharding=sharding, batch_size=batch_size), fit(batch_size=batch_size))
    with no_compilation():
        fit(sharding=sharding, batch_size=batch_size)


@shardings("fsdp")
def test_streams_and_accumulation_with_rows_that_do_not_divide(sharding):
    batches = [tuple(a[start : start + 13] for a in DATA) for start in range(0, 52, 13)]
    for data in (batches, DATA):
        options = {"model": SMALL, "data": data, "accumulate": 2, "batch_size": 13, "epochs": 1}
        assert_close_runs(fit(sharding=sharding, **options), fit(**options))


@shardings("rules")
def test_evaluate_and_train_step(sharding):
    options, state = {"loss": "cross_entropy", "metrics": ["accuracy"]}, nk.build(MODEL)[0](0)
    results = []
    for spread in (sharding, None):
        init, step = nk.train_step(MODEL, optimizer=optax.sgd(0.1), sharding=spread, **options)
        new, logs = step(init(0), *DATA)
        scores = nk.evaluate(MODEL, state, DATA, batch_size=13, sharding=spread, **options)
        results.append((new.model_state, logs, scores))
    close(*results)


def test_a_layer_that_mixes_rows_never_sees_padding():
    model = nk.input("x") >> nk.fn(lambda x: x - x.mean(0, keepdims=True)) >> nk.dense(8)
    options = {"loss": "cross_entropy", "optimizer": optax.sgd(0.1), "batch_size": 13}
    pair = [
        nk.fit(model, DATA, sharding=spread, progress=False, **options) for spread in ("data", None)
    ]
    assert_close_runs(*pair)


def test_shards_draw_their_own_masks():
    model = nk.input("x", (None, 8, 64)) >> nk.bias() >> nk.dropout()
    options = {"loss": lambda p, t: p, "optimizer": optax.sgd(1), "sharding": "data"}
    init, step = nk.train_step(model, **options)
    counts = (
        -step(init(0), np.ones((8, 8, 64)), np.ones(8))[0].model_state.params["bias_0"]["bias"]
        * 2048
    )
    assert (np.round(np.asarray(counts)) % 8 != 0).mean() > 0.5  # equal masks would count in eights


def test_under_fsdp_each_device_holds_an_eighth():
    model = nk.input("x", (None, 64)) >> nk.repeat(2, nk.dense(256)) >> nk.dense(3)
    init, step = nk.train_step(model, loss="mse", optimizer=optax.adam(0.1), sharding="fsdp")
    for state in (init(0), step(init(0), normal(8, 64), normal(8, 3))[0]):
        leaves = jax.tree.leaves((state.model_state, state.opt_state))
        held = sum(leaf.addressable_shards[0].data.nbytes for leaf in leaves)
        assert held < 0.126 * sum(leaf.nbytes for leaf in leaves)


def test_a_checkpoint_resumes_on_another_number_of_devices(tmp_path):
    for epochs, spread in enumerate(["fsdp", None, "data", "fsdp"], start=1):
        run = fit(tmp_path, sharding=spread, epochs=epochs)
    assert_close_runs(run, fit())


def test_bad_rules():
    mesh = jax.make_mesh((8,), ("model",), axis_types=(AxisType.Auto,))
    with refused("matches no"):
        fit(sharding=(mesh, {"conv*": P("model")}))
    with refused("dense_0/kernel.*cannot be split"):
        fit(sharding=(mesh, {"*/kernel": P("other")}))


def two_processes(folder, *stops, module="tests.training.runs"):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    children = [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                module,
                folder,
                f"--port={port}",
                f"--process={i}",
                f"--stop-at={stop}",
            ],
            cwd=ROOT,
            env={**os.environ, "JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for i, stop in enumerate(stops)
    ]
    try:
        printed = [child.communicate(timeout=200)[0] for child in children]
    finally:
        for child in children:
            child.kill()
    return [child.returncode for child in children], printed


@pytest.mark.slow
def test_two_processes_stop_together_and_one_resumes_their_run(tmp_path):
    codes, printed = two_processes(tmp_path, 0, 7)
    assert codes == [143, 143]
    assert "epoch 1/4" in printed[0] and "epoch" not in printed[1]
    assert (tmp_path / "checkpoints" / "step-0000000007.safetensors").exists()
    assert_close_runs(fit(tmp_path / "checkpoints"), runs.unbroken())


@pytest.mark.slow
def test_two_processes_resume_their_run_and_match_one(tmp_path):
    assert two_processes(tmp_path, 0, 7)[0] == [143, 143]
    codes, printed = two_processes(tmp_path, 0, 0)
    assert codes == [0, 0]
    assert "resuming after step 7" in printed[0]
    expected = runs.unbroken()
    close(nk.load_weights(tmp_path / "weights", MODEL), expected.state, 1e-4)
    close(runs.result(tmp_path)[1], expected.history, 1e-4)
    assert_close_runs(fit(tmp_path / "checkpoints", epochs=5), fit(epochs=5))


@shardings("fsdp", "rules")
def test_the_loaders_place_each_leaf_as_fit_does(tmp_path, sharding):
    seen = []
    run = fit(tmp_path, lambda event: seen.append(event.state), sharding=sharding, epochs=1)
    nk.save(tmp_path / "model", MODEL, run.state)
    example = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), run.state
    )
    for state in (
        seen[0],
        nk.load(tmp_path / "model", sharding=sharding)[1],
        nk.load_weights(runs.files(tmp_path)[-1], MODEL, sharding=sharding),
        nk.load_weights(tmp_path / "model", example),
        nk.load_weights(tmp_path / "model", run.state),
    ):
        same(state, run.state)
        for leaf, like in zip(jax.tree.leaves(state), jax.tree.leaves(run.state), strict=True):
            assert leaf.ndim < 2 or leaf.sharding.is_equivalent_to(like.sharding, leaf.ndim)
    assert run.state.params["dense_0"]["kernel"].is_fully_replicated == (sharding == "data")


def test_from_pretrained_places_a_new_head_too(tmp_path):
    folder = checkpoint(tmp_path)
    whole = nk.models.from_pretrained(folder, classes=8)[1]
    state = nk.models.from_pretrained(folder, classes=8, sharding="fsdp")[1]
    close(state, whole, 1e-7)
    assert all(len(leaf.sharding.device_set) == 8 for leaf in jax.tree.leaves(state))
    assert not state.params["classifier"]["kernel"].is_fully_replicated


@pytest.mark.slow
def test_hosts_that_read_their_own_parts_equal_one_process_on_the_joined_batches(tmp_path):
    codes, printed = two_processes(tmp_path, 0, 0, module="tests.training.hosts")
    assert codes == [0, 0], printed
    expected = {name: hosts.run(name, hosts.joined(name)) for name in hosts.CASES}
    for name, run in expected.items():
        close(nk.load_weights(tmp_path / name, run.state), run.state, 1e-4)
        close(json.loads((tmp_path / f"{name}.json").read_text()), run.history, 1e-4)
    last = sorted((tmp_path / "batches.run").glob("step-*.safetensors"))[-1]
    close(nk.load_weights(last, MODEL, sharding="fsdp"), expected["batches"].state, 1e-4)
    close(nk.load_weights(last, MODEL), expected["batches"].state, 1e-4)
