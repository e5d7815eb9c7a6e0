"""An equal model compiles nothing anew, and a changed one never gets an old program."""

import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit.compiler import caching
from nnkit.graph.graph import Graph
from tests.support import close, no_compilation, refused, same

X = np.ones((2, 1), np.float32)
QUIET = {"progress": False, "shuffle": False}


def linear(*parts):
    model = nk.input("x", (None, 1)) >> nk.dense(1, use_bias=False, kernel_init="ones")
    for part in parts:
        model = model >> part
    return model


@dataclass
class Config:
    value: float = 0.0


class Holder:
    value = 0.0


def attribute_of(holder):
    return lambda: holder.value, lambda value: setattr(holder, "value", value)


def item_of(holder, key):
    return lambda: float(holder[key]), lambda value: holder.__setitem__(key, value)


SETTINGS = {
    "namespace": attribute_of(SimpleNamespace()),
    "dataclass": attribute_of(Config()),
    "class": attribute_of(Holder),
    "module": attribute_of(ModuleType("config")),
    "dict": item_of({}, "value"),
    "large array": item_of(np.zeros(1 << 18), 0),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_schedule_reads_its_setting_again(name):
    read, write = SETTINGS[name]
    optimizer = optax.sgd(lambda step: read())
    for rate in (0.25, 0.0):
        write(rate)
        run = nk.fit(linear(), (X, 0 * X), loss="mse", optimizer=optimizer, **QUIET)
        same(run.state.params["dense_0"]["kernel"], [[1 - 2 * rate]])


def test_losses_layers_and_initializers_read_their_settings_again():
    config = Config()

    def loss(predictions, targets):
        return config.value * (predictions - targets) ** 2

    def start(key, shape, dtype):
        return jnp.full(shape, config.value, dtype)

    scaled = linear(nk.fn(lambda x: x * config.value))
    started = nk.input("x", (None, 1)) >> nk.scale(scale_init=start)
    state = nk.build(linear())[0](0)
    for config.value in (2.0, 3.0):
        same(nk.evaluate(linear(), state, (X, 0 * X), loss=loss)["loss"], config.value)
        init, step = nk.train_step(linear(), loss=loss, optimizer=optax.sgd(0))
        same(step(init(0), X, 0 * X)[1]["loss"], config.value)
        same(nk.build(scaled)[1](state, X), config.value * X)
        same(nk.compile(scaled, state)(X), config.value * X)
        same(nk.build(started)[0](0).params["scale_0"]["scale"], [config.value])


def test_generate_reads_a_setting_again():
    config = Config()
    model = nk.input("ids") >> nk.embedding(2, 2) >> nk.fn(lambda x: x * config.value)
    state = nk.ModelState({"embedding_0": {"table": np.float32([[0, 1], [0, 1]])}})
    for config.value, token in ((1.0, 1), (-1.0, 0)):
        same(nk.models.generate(model, state, [0], 1), [0, token])


@pytest.mark.parametrize("with_code", [False, True])
def test_an_equal_model_compiles_nothing_anew(with_code):
    def use():
        model = linear(nk.fn(lambda x: jax.nn.relu(x) * 2) if with_code else nk.softmax(0))
        init, predict = nk.build(model)
        predict(init(0), X)
        nk.compile(model, init(0))(X)
        loss = (lambda p, t: (p - t) ** 2) if with_code else "mse"
        init, step = nk.train_step(model, loss=loss, optimizer=optax.adam(0.1))
        step(init(0), X, X)
        run = nk.fit(model, (X, X), loss=loss, optimizer=optax.adam(0.1), **QUIET)
        nk.evaluate(model, run.state, (X, X), loss=loss)

    use()
    with no_compilation():
        use()


def test_functions_that_differ_only_in_a_rule_a_constant_or_a_callback_stay_apart():
    state, x = nk.ModelState(), nk.input("x")
    for slope in (2.0, 3.0):
        predict = nk.build(x >> nk.elementwise(jnp.round, lambda _, s=slope: s))[1]
        same(predict(state, X), X)
        same(jax.grad(lambda x, f=predict: f(state, x).sum())(X), slope * X)
        same(nk.build(x >> nk.fn(lambda x, a=slope * X: x * a))[1](state, X), slope * X)
        seen = {}
        nk.build(nk.hook(x >> nk.relu(), nk.relu, forward=seen.__setitem__))[1](state, X)
        jax.effects_barrier()
        assert list(seen) == ["relu_0"]


def test_a_function_that_closes_over_a_tracer():
    def total(factor):
        return nk.build(nk.input("x") >> nk.fn(lambda x: x * factor))[1](nk.ModelState(), X).sum()

    close([jax.value_and_grad(total)(factor) for factor in (2.0, 3.0)], [(4, 2), (6, 2)])


def test_an_error_names_the_line_of_the_callers_model():
    first = nk.input("x") >> nk.reshape((3,))
    second = nk.input("x") >> nk.reshape((3,))
    predicts = [nk.build(model)[1] for model in (first, second)]
    for model, predict in zip((first, second), predicts, strict=True):
        with refused(model.layer.origin):
            predict(nk.ModelState(), X)


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.float32])
def test_an_array_that_is_changed_in_place_has_its_new_values_in_the_next_program(dtype):
    gain, x = np.ones(3, dtype), np.ones((2, 3), np.float32)

    def scaled(values):
        return values * jnp.asarray(gain).astype(np.float32)[None]

    def loss(predictions, targets):
        return scaled(predictions)

    model = nk.input("x", (None, 3)) >> nk.fn(scaled)
    plain, still = nk.input("x", (None, 3)) >> nk.bias(), optax.sgd(0.0)
    kept = [jax.jit(scaled)]  # the user's own trace keeps JAX's copy alive too
    kept[0](x)
    for value in (1, 5, 7):
        gain[:] = value
        kept.append(predict := nk.build(model)[1])
        close(jax.grad(lambda x: predict(nk.ModelState(), x).sum())(x), value * x)
        close(predict(nk.ModelState(), x), value * x)
        run = nk.fit(plain, (x, x), loss=loss, optimizer=still, progress=False)
        close(run.history["loss"][0], value)
        run = nk.loop(lambda total, x, key: (scaled(x).mean(), {}), 0.0, x, progress=False)
        close(run.state, value)


def test_threads_that_build_and_call_equal_and_different_models():
    threads = 8
    together = threading.Barrier(threads, timeout=60)

    def work(number):
        factor = 2.0 + number // 4
        with_code = nk.fn(lambda x: x * factor)
        constant = nk.standardize(0.0, 1 / factor)
        model = linear(with_code if number % 2 else constant)
        state = nk.ModelState({"dense_0": {"kernel": np.float32([[number]])}})
        together.wait()
        close(nk.build(model)[1](state, X), number * factor * X)
        close(nk.compile(model, state)(X), number * factor * X)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))
        with no_compilation():
            list(pool.map(work, range(threads)))


def test_each_threads_error_names_the_line_of_its_own_model():
    first = nk.input("x") >> nk.reshape((5,))
    second = nk.input("x") >> nk.reshape((5,))

    def work(model):
        with refused(model.layer.origin):
            nk.build(model)[1](nk.ModelState(), X)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, [first, second] * 16))


def test_a_slow_entry_holds_up_no_other_and_all_threads_get_one_object():
    graph, name = Graph(linear()), "slow entry"
    started, finish = threading.Event(), threading.Event()

    def slowly():
        started.set()
        assert finish.wait(60)
        return object()

    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(caching.cached, graph, (name,), slowly)
        assert started.wait(60)
        other = caching.cached(graph, (name, "other"), object)
        equal = caching.cached(graph, (name,), object)
        finish.set()
        assert slow.result() is equal is not other


def test_jaxprs_and_graphs_push_out_only_their_own_kind_and_the_oldest_first(monkeypatch):
    monkeypatch.setattr(caching, "_cache", {"jaxpr": OrderedDict(), "graph": OrderedDict()})
    graphs = [caching._get("graph", key, object) for key in range(32)]
    jaxprs = [caching._get("jaxpr", key, object) for key in range(129)]
    assert caching._get("graph", 0, object) is graphs[0]
    caching._get("graph", 32, object)
    assert [caching._get("jaxpr", key, object) for key in range(1, 129)] == jaxprs[1:]
    assert [caching._get("graph", key, object) for key in (0, 2)] == [graphs[0], graphs[2]]
    assert caching._get("jaxpr", 0, object) is not jaxprs[0]
    assert caching._get("graph", 1, object) is not graphs[1]
