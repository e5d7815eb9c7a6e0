"""`compile` and `export` give what `predict` gives."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from nnkit import models
from tests.compiler import random_graphs
from tests.support import (
    close,
    labels,
    no_compilation,
    normal,
    python,
    random_state,
    refused,
    same,
    swept,
)

X = nk.input("x", (None, 4))
MODEL = X >> nk.dense(8) >> nk.batch_norm() >> nk.relu() >> nk.dropout() >> nk.dense(2)
STATE, PREDICT = random_state(MODEL), nk.build(MODEL)[1]
SMALL = {"width": 8, "depth": 1, "heads": 2, "hidden": 16}
TEXT = {"ids": labels(11, 3, 5), "mask": np.arange(5) < np.array([[5], [2], [4]])}
READY = {
    "mlp": (models.mlp(4, [8], 3), normal(3, 4)),
    "vgg": (models.vgg(classes=3, stages=[[4], [4, 4]], pooled=2, hidden=[8]), normal(3, 8, 8, 3)),
    "resnet": (
        models.resnet(classes=3, stem=4, widths=[8, 16], depths=[2, 1]),
        normal(3, 16, 16, 3),
    ),
    "vit": (models.vit(classes=3, size=8, patch=4, **SMALL), normal(3, 8, 8, 3)),
    "bert": (models.bert(vocab_size=11, **SMALL), TEXT),
    "gpt2": (models.gpt2(vocab_size=11, **SMALL), TEXT["ids"]),
    "llama": (models.llama(vocab_size=11, kv_heads=1, **SMALL), TEXT),
}


def exported(path, model, state, x=None):
    nk.export(path / "model.jax", model, state, x=x)
    return jax.export.deserialize(bytearray((path / "model.jax").read_bytes()))


@pytest.mark.parametrize("name", READY)
@pytest.mark.slow
def test_every_ready_model_serves_exports_and_saves(name, tmp_path):
    model, x = READY[name]
    state, predict = random_state(model, x), nk.build(model)[1]
    serve, program = nk.compile(model, state), exported(tmp_path, model, state, x)
    more = jax.tree.map(lambda a: a[[0, 1, 2, 1]], x)
    close(serve(x), predict(state, x), 1e-4)
    with no_compilation():
        serve(more)
    close(program.call(more), predict(state, more), 1e-4)
    nk.save(tmp_path / "model", model, state)
    assert (
        jax.tree.leaves(nk.load(tmp_path / "model")[0])[0] == jax.tree.leaves(nk.extract(model))[0]
    )


@pytest.mark.slow
def test_an_export_runs_without_nnkit(tmp_path):
    assert exported(tmp_path, MODEL, STATE).platforms == ("cpu", "cuda", "tpu")
    code = (
        "import sys; sys.modules['nnkit'] = None; import jax, numpy\n"
        "program = jax.export.deserialize(bytearray(open(sys.argv[1], 'rb').read()))\n"
        "print(program.call(numpy.ones((5, 4), 'float32')).sum())"
    )
    close(
        float(python("-c", code, tmp_path / "model.jax")),
        PREDICT(STATE, np.ones((5, 4))).sum(),
        1e-4,
    )
    with refused("pass an example"):
        nk.export(tmp_path / "other", nk.input("x") >> nk.relu(), nk.ModelState())


def shared_before():
    layer = nk.shared(nk.dense(4))
    return nk.add(X >> layer >> nk.batch_norm(), X >> layer)


def read_twice():
    hidden = X >> nk.dense(4)
    return nk.add(hidden >> nk.batch_norm(), hidden)


SEQUENCE = X >> nk.reshape((2, 2))


@pytest.mark.parametrize(
    ("model", "folded"),
    [
        (MODEL, True),
        (SEQUENCE >> nk.conv(3, 2, use_bias=False) >> nk.batch_norm(use_scale=False), True),
        (SEQUENCE >> nk.conv_transpose(4, 2, groups=2) >> nk.batch_norm(use_bias=False), True),
        (SEQUENCE >> nk.separable_conv(3, 2) >> nk.batch_norm(epsilon=0.1), True),
        (X >> nk.dense(4, activation="relu") >> nk.batch_norm(), False),
        (
            nk.tie(
                X >> nk.dense(4) >> nk.batch_norm() >> nk.dense(4),
                "dense_1/kernel",
                "dense_0/kernel",
            ),
            False,
        ),
        (shared_before(), False),
        (read_twice(), False),
    ],
)
def test_batch_norm_is_folded_where_that_is_sound(model, folded):
    state, x = random_state(model), normal(2, 4)
    serve = nk.compile(model, state)
    close(serve(x), nk.build(model)[1](state, x))
    assert ("rsqrt" not in str(jax.make_jaxpr(serve)(x))) == folded


def test_after_warming_up_no_batch_size_compiles_in_any_thread():
    serve, x = nk.compile(MODEL, STATE, batch_sizes=(1, 4, 16)), normal(50, 4)
    expected, forms = np.asarray(PREDICT(STATE, x)), [x[:rows] for rows in range(1, 51)]
    forms += [*jax.device_put(forms), x[:4].tolist(), x[:4].astype(float), {"x": x[:4]}]
    serve.warm_up()
    with no_compilation(), ThreadPoolExecutor(8) as pool:
        results = list(pool.map(serve, forms * 2))
    for y, data in zip(results, forms * 2, strict=True):
        assert isinstance(y, jax.Array)
        close(y, expected[: len(data["x"] if isinstance(data, dict) else data)])
    assert serve(x[:0]).shape == (0, 2)


def test_rows_that_meet_are_never_padded():
    x = normal(3, 4)
    for model in (
        nk.subtract(X, X >> nk.mean(0)),
        X >> nk.fn(lambda x: x - jnp.mean(x, 0, keepdims=True)),
    ):
        close(nk.compile(model, nk.ModelState(), batch_sizes=(2,))(x), x - x.mean(0))


def test_bad_input_gets_the_errors_of_predict():
    model = nk.input("ids", (None, 2)) >> nk.embedding(3, 2)
    serve = nk.compile(model, random_state(model))
    serve(np.zeros((1, 2), np.int32))
    with refused("id 3 at index", IndexError):
        serve(np.full((1, 2), 3, np.int32))
    with refused(r"expected shape \(None, 2\), got \(3, 3\)"):
        serve(np.zeros((3, 3), np.int32))
    with refused("does not know"):
        nk.compile(model, STATE)


def test_left_padding_is_refused_after_a_good_batch_of_its_shape():
    x = nk.input("x", (None, 3, 2))
    mask = x >> nk.fn(lambda x: (x != 0).any(-1))
    model = nk.attention(1)(x >> nk.sinusoidal_positions(), mask=mask)
    serve, data = nk.compile(model, random_state(model)), np.ones((1, 3, 2), np.float32)
    serve(data)
    data[0, 0] = 0
    with refused("padding at the start of row 0"):
        serve(data)


@pytest.mark.parametrize(
    "key",
    [np.s_[..., ::-1, :], np.s_[::-1], np.s_[..., [2, 0, 1], :], np.s_[np.newaxis, ..., ::-1, 0]],
    ids=str,
)
def test_an_index_that_reaches_the_batch_axis_gets_the_whole_batch(key):
    x = np.float32([[1], [2], [3]])
    same(nk.compile(nk.input("x", (None, 1))[key], nk.ModelState())(x), x[key])


def test_an_input_that_a_pass_makes_needless_is_still_taken(tmp_path):
    mask = nk.input("mask", (None,))
    model = X >> nk.dense(3) >> nk.batch_norm().using(mask=mask)
    state, x = random_state(model), {"x": normal(3, 4), "mask": np.array([True, False, True])}
    expected = nk.build(model)[1](state, x)
    serve = nk.compile(model, state)
    assert "rsqrt" not in str(jax.make_jaxpr(serve)(x))
    close(serve(x), expected)
    close(exported(tmp_path, model, state).call(x), expected)
    with refused("Missing input 'mask'"):
        serve({"x": x["x"]})


@pytest.mark.parametrize("seed", swept(range(40), kept=range(3)))
def test_compile_and_export_equal_predict_on_random_graphs(seed, tmp_path):
    parts = [
        nk.dense(random_graphs.WIDTH) >> nk.batch_norm(),
        nk.softmax(0),
        nk.layer_norm(),
        nk.fn(lambda x: x[::-1]),
        nk.fn(jnp.sin),
    ]
    leaves = [random_graphs.Part(part, None) for part in parts[: 3 + seed % 3]]
    model = random_graphs.draw(seed, [leaves[0], *leaves[seed % 3 :]], 2)[0]
    state, x = random_state(model), normal(3 + seed % 4, 4, random_graphs.WIDTH)
    expected = nk.build(model)[1](state, x)
    close(nk.compile(model, state, batch_sizes=(4,))(x), expected, 1e-4)
    close(exported(tmp_path, model, state, x).call(x), expected, 1e-4)
