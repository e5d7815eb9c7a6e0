"""Saving and loading: nothing is lost, and a bad file is named for what it is."""

import json
import os
import random
import stat
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import nnkit as nk
from nnkit.errors import DamagedFileError
from nnkit.graph.definitions import DEFINITIONS
from nnkit.storage import container, files
from tests.support import ROOT, normal, python, random_state, refused, same

X = nk.input("x", (None, 3, 4))
BODY = nk.repeat(2, nk.dense(4) >> nk.batch_norm()) >> nk.scan(lambda h, x: nk.add(h, x))
MODEL = nk.add(X >> BODY, nk.constant(np.ones(4)))[:, -1]
STATE = random_state(MODEL).freeze("*/0/*")


@pytest.fixture
def path(tmp_path):
    nk.save(tmp_path / "model.safetensors", MODEL, STATE)
    return tmp_path / "model.safetensors"


def assert_original(path):
    model, state = nk.load(path)
    assert model == MODEL
    same(state, STATE)


def rewritten(path, change):
    """Change a file's description, and give it a checksum that fits."""
    tensors, description = container.read(path)
    change(description)
    container.write(path, tensors, description)


def test_the_safetensors_package_opens_the_file(path):
    same(
        safetensors.numpy.load_file(path)["repeat_0/1/dense_0/bias"],
        STATE.params["repeat_0/1/dense_0"]["bias"],
    )
    same(nk.load_weights(path, MODEL), STATE)
    assert stat.S_IMODE(path.stat().st_mode) & 0o600 == 0o600


LEAVES = {
    "brain": jnp.asarray(normal(2, 3), jnp.bfloat16),
    "count": np.array(7, np.int32),
    "large": np.array([2**40]),
    "empty": np.zeros((0, 3), np.float32),
    "turned": normal(2, 3).T,
    "flags": np.array([True, False]),
}


@nk.layer(kind="tests.holder")
def holder(options=None, *, name=None):
    def forward(ctx, x):
        for leaf, a in LEAVES.items():
            ctx.buffer(leaf, a.shape, "zeros", jax.dtypes.canonicalize_dtype(a.dtype))
        return x

    return forward


def test_odd_leaves_names_and_options_round_trip(tmp_path):
    options = {"a": (1, [2.5, -np.inf]), 3: slice(None, 2), "b": [np.dtype("int8"), ..., None, "é"]}
    model = X >> holder(options, name="层 é")
    state = nk.ModelState(buffers={"层 é": LEAVES}).freeze("*/count")
    nk.save(tmp_path / "model", model, state)
    loaded, back = nk.load(tmp_path / "model")
    assert loaded.layer.options["options"] == options
    same(back, state)
    assert jax.tree.map(lambda a: a.dtype, back.buffers) == jax.tree.map(
        lambda a: a.dtype, state.buffers
    )


def test_ties_and_removed_names_round_trip(tmp_path):
    model = nk.remove(X >> nk.repeat(2, nk.dense(4)) >> nk.dense(4), "dense_0")
    model = nk.tie(model, "repeat_0/1/dense_0/kernel", "repeat_0/0/dense_0/kernel", transpose=True)
    nk.save(tmp_path / "model", model, random_state(model))
    loaded, _ = nk.load(tmp_path / "model")
    assert loaded == model and "dense_1" in nk.build(loaded >> nk.dense(1))[0](0).params


def test_a_foreign_initializer_fails_only_on_a_new_init(tmp_path):
    model = X >> nk.dense(2, kernel_init=jax.nn.initializers.normal())
    nk.save(tmp_path / "model", model, nk.build(model)[0](0))
    loaded, state = nk.load(tmp_path / "model")
    same(nk.build(loaded)[0](0, start=state), state)
    with refused("dense_0/kernel.*which a file cannot hold"):
        nk.build(loaded)[0](0)


def test_one_error_lists_every_mismatch(tmp_path):
    leaves = {"dense_0": {"kernel": normal(4, 3)}, "extra": {"bias": normal(2)}}
    nk.save_weights(tmp_path / "weights", nk.ModelState(leaves))
    listed = r"(?s)dense_0/bias' is missing.*\(4, 3\), expected \(4, 2\).*extra/bias' is not a leaf"
    with refused(listed):
        nk.load_weights(tmp_path / "weights", X >> nk.dense(2))
    with refused("only weights"):
        nk.load(tmp_path / "weights")
    with refused("does not know"):
        nk.save(tmp_path / "model", MODEL, nk.ModelState(leaves))


SAVE_LARGE = """
import resource, signal, sys, numpy as np, nnkit as nk
state = nk.ModelState({"a": {"b": np.ones(1 << 26, np.float32)}})
if sys.argv[2] == "full":
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
try:
    nk.save_weights(sys.argv[1], state)
except nk.NNKitError as error:
    print(isinstance(error, OSError), error)
"""


@pytest.mark.slow
def test_a_save_that_runs_out_of_space_leaves_the_old_file(path):
    assert python("-c", SAVE_LARGE, path, "full").startswith("True Cannot write")
    assert_original(path)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.slow
def test_a_killed_save_leaves_the_old_file(path):
    with subprocess.Popen([sys.executable, "-c", SAVE_LARGE, path, "kill"], cwd=ROOT) as child:
        while child.poll() is None and not any(path.parent.glob(".*/*")):
            time.sleep(0.001)
        child.kill()
    assert child.returncode < 0
    assert_original(path)


def test_a_refused_rename_leaves_the_old_file(path, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(os, "replace", refuse)
    with refused("Cannot write.*Permission denied", PermissionError):
        nk.save_weights(path, STATE)
    assert_original(path)


def test_missing_files_and_folders(tmp_path):
    with refused("Cannot read", FileNotFoundError):
        nk.load(tmp_path / "absent")
    with refused("Cannot write", FileNotFoundError):
        nk.save_weights(tmp_path / "absent" / "weights", STATE)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-5], "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "altered"),
        (lambda data: data.replace(b"0.9", b"0.8"), "altered"),
        (lambda data: b"PK\x03\x04" + bytes(100), "not a safetensors file"),
        (lambda data: data.replace(b"nnkit.format", b"nnkit.formal"), "altered"),
        (lambda data: data.replace(b'format":"1', b'format":"q'), "altered"),
        (lambda data: data.replace(b'format":"1', b'format":"7'), "newer nnkit"),
    ],
)
def test_a_bad_file_is_named_for_what_it_is(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    with refused(message):
        nk.load(path)


@pytest.mark.parametrize("dtype", [np.float32, jnp.float8_e4m3fn])
@pytest.mark.parametrize("read", [nk.load, lambda path: nk.load_weights(path, MODEL)])
def test_a_sound_file_of_another_library_is_not_called_damaged(path, read, dtype):
    safetensors.numpy.save_file({"a": np.ones(2, dtype)}, path, {"format": "pt"})
    with refused("sound safetensors file, but not one that nnkit wrote") as caught:
        read(path)
    assert not isinstance(caught.value, DamagedFileError)


def test_a_float8_tensor_is_named(path):
    safetensors.numpy.save_file({"a": np.ones(2, jnp.float8_e5m2)}, path, {"nnkit.format": "1"})
    with refused("'a' as float8") as caught:
        nk.load(path)
    assert not isinstance(caught.value, DamagedFileError)


USES_OF_A_PATH = [
    lambda path: nk.save(path, MODEL, STATE),
    lambda path: nk.save_weights(path, STATE),
    lambda path: nk.load_weights(path, MODEL),
    nk.load,
    nk.models.from_pretrained,
]


@pytest.mark.parametrize("use", USES_OF_A_PATH)
def test_a_url_is_never_taken_for_a_local_path(use, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with refused("lost a slash of 'memory://'"):
        use(Path("memory://bucket/a"))
    with refused("Protocol not known: unheard", OSError):
        use("unheard://bucket/a")
    with refused("must be a string or a Path, got NoneType", TypeError):
        use(None)
    assert os.listdir(tmp_path) == []


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for folder in ("home", "~"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    nk.save("~/model", MODEL, STATE)
    assert os.listdir("home") == ["model"]
    assert_original(Path("~/model"))

    nk.save("./~/old", MODEL, STATE)
    assert_original("./~/old")
    with refused("home folder.*or './~/old'"):
        nk.load("~/old")


def test_a_name_with_a_colon_is_a_local_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nk.save("at-12:30", MODEL, STATE)
    assert_original("at-12:30")


def test_further_entries_of_a_description_round_trip(path):
    files.write_state(path, STATE, alpha={"dense_0/kernel": 2.0})
    state, description = files.read_state(path)
    same(state, STATE)
    assert description["alpha"] == {"dense_0/kernel": 2.0}


def test_an_unknown_layer_is_named_and_not_imported(path):
    rewritten(
        path, lambda description: description["graph"]["nodes"][1]["layer"].update(kind="this.s")
    )
    with refused("unknown kind 'this.s'. Import its @nk.layer"):
        nk.load(path)
    assert "this" not in sys.modules and "this.s" not in DEFINITIONS


def nest(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    "change",
    [
        lambda graph: graph.update(nodes=[0] * 100_001),
        lambda graph: graph.update(outputs=nest(100)),
        lambda graph: graph.update(
            scopes=[
                {"parent": i - 1 if i else None, "kind": "block", "name": "a"} for i in range(5000)
            ]
        ),
        lambda graph: graph["nodes"][1].update(owner="a/" * 100_000),
    ],
)
def test_a_file_past_a_limit_is_refused(path, change):
    rewritten(path, lambda description: change(description["graph"]))
    with refused("limit"):
        nk.load(path)


def test_a_huge_header_is_refused_unread(path):
    with open(path, "wb") as file:
        file.write((1 << 30).to_bytes(8, "little") + b"{")
        file.truncate((1 << 30) + 8)
    with refused("limit"):
        nk.load(path)


MUTANTS = pytest.mark.parametrize("mutants", [200, pytest.param(1000, marks=pytest.mark.sweep)])


@MUTANTS
def test_mutated_bytes_give_an_error_or_the_original(path, mutants):
    rng = random.Random(0)
    data = path.read_bytes()
    for _ in range(mutants):
        at = rng.randrange(rng.choice([16, len(data)]))
        insert = rng.choice(
            [rng.randbytes(1), b"", b"9", b" ", b"{", data[rng.randrange(len(data)) :][:9]]
        )
        path.write_bytes(data[:at] + insert + data[at + rng.choice([len(insert), 1, 0]) :])
        try:
            assert_original(path)
        except nk.NNKitError:
            continue


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


@MUTANTS
def test_a_mutated_graph_with_a_fitting_checksum_gives_an_error_or_a_model(
    path, monkeypatch, mutants
):
    rng = random.Random(0)
    tensors, description = container.read(path)
    junk = [
        None,
        -1,
        0,
        3,
        10**30,
        1.5,
        "",
        "nnkit.fn",
        [],
        [0],
        {},
        {"tuple": 1},
        {"tensor": "x"},
        True,
    ]
    refusals = 0
    for _ in range(mutants):
        mutant = json.loads(json.dumps(description))
        parent, key = rng.choice(list(places(mutant)))
        if rng.random() < 0.5:
            del parent[key]
        else:
            parent[key] = rng.choice(junk)
        monkeypatch.setattr(container, "read", lambda _, mutant=mutant: (tensors, mutant))
        try:
            model, state = nk.load(path)
        except nk.NNKitError:
            refusals += 1
        else:
            assert {type(node) for node in jax.tree.leaves(model)} == {nk.Node}
            assert isinstance(state, nk.ModelState)
    assert refusals > mutants / 2
