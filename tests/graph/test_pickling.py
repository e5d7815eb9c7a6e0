"""Models, layers and fragments survive `pickle`, `joblib` and `deepcopy`."""

import copy
import pickle
from dataclasses import dataclass

import jax.numpy as jnp
import joblib
import pytest

import nnkit as nk
from nnkit.graph.graph import Graph
from tests.layers.table import TABLE, case
from tests.support import close, names, normal, python, run

X = nk.input("x", (None, 4))


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@nk.layer
def doubled(*, name=None):
    return lambda ctx, x: 2 * x


@dataclass
class Shift:
    by: float

    def __call__(self, x):
        return x + self.by


def cell(state, x):
    return nk.add(state, x)


@pytest.mark.parametrize("name", TABLE)
def test_every_layer_pickles(name):
    model = case(name)[0]
    assert Graph(pickled(model)).signature == Graph(model).signature


@pytest.mark.parametrize("through", [pickled, copy.deepcopy])
@pytest.mark.parametrize(
    "fragment",
    [
        nk.dense(4, activation=nk.gelu(), kernel_init=nk.initializers.normal(1)),
        doubled() >> nk.fn(Shift(1.0)) >> nk.fn(jnp.tanh),
        nk.block(nk.repeat(2, nk.residual(nk.remat(nk.dense(4)))), name="body"),
        nk.shared(nk.dense(4)),
        nk.reshape((2, 2)) >> nk.bidirectional(nk.scan(cell)),
        nk.cond(nk.constant(True), nk.relu(), nk.tanh()),
        nk.softmax().using(where=nk.constant([True, False, True, True])),
        nk.as_fragment(X >> nk.dense(2)),
    ],
    ids=lambda fragment: repr(fragment)[:20],
)
def test_a_fragment_comes_back_equal(fragment, through):
    other = through(fragment)
    assert other == fragment and hash(other) == hash(fragment)
    assert X >> other == X >> fragment
    assert other != nk.block(nk.dense(5))


def test_models_keep_what_they_share(tmp_path):
    layer = nk.shared(nk.dense(4))
    trunk = X >> layer
    model = {"a": trunk >> nk.dense(2), "b": trunk >> layer}
    joblib.dump((model, layer), tmp_path / "model")
    loaded, loaded_layer = joblib.load(tmp_path / "model")
    assert names(loaded) == ["x", "dense_0", "dense_1", "dense_0@1"]
    assert names(loaded["b"] >> loaded_layer)[-1] == "dense_0@2"
    assert layer != nk.shared(nk.dense(4))


def test_surgery_ties_and_adapters_pickle():
    model = nk.models.gpt2(vocab_size=5, width=4, depth=1, heads=1)
    cut = nk.remove(model, nk.dropout)
    assert pickled(cut) == cut != model


def test_a_deep_model_pickles():
    model = X
    for _ in range(2000):
        model = model >> nk.relu()
    assert pickled(model) == model == copy.deepcopy(model)


POOL = """
import joblib, numpy, nnkit as nk

@nk.layer
def tripled(*, name=None):
    return lambda ctx, x: 3 * x

def total(model):
    return float(nk.build(model)[1](nk.ModelState(), numpy.ones(2)).sum())

print(joblib.Parallel(2)([joblib.delayed(total)(nk.input("x") >> tripled())]))
"""


@pytest.mark.slow
def test_a_scripts_layer_reaches_a_pool_of_processes():
    assert python("-c", POOL).strip() == "[6.0]"


def test_a_pickled_model_runs():
    x = normal(2, 4)
    close(run(pickled(X >> doubled() >> nk.fn(Shift(1.0))), x), 2 * x + 1)
