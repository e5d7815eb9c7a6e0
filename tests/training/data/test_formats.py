"""Data as users hold it gives the result of clean data, or an error that names the cause."""

import tracemalloc

import grain
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import nnkit as nk
from tests.support import close, labels, no_compilation, normal, refused, same

MODEL = nk.input("x", (None, 3)) >> nk.dense(2)
X, Y = labels(2, 10, 3).astype(np.float32), labels(2, 10)
BATCHES = [(X[start : start + 4], Y[start : start + 4]) for start in (0, 4, 8)]


def fit(data, model=MODEL, **options):
    options = {"loss": "cross_entropy", "epochs": 2, "batch_size": 4, **options}
    return nk.fit(model, data, optimizer=optax.sgd(0.1), progress=False, **options)


def mapped(array, path):
    np.save(path / "array.npy", array)
    return np.load(path / "array.npy", mmap_mode="r")


FORMS = {
    "float64": lambda _: (X.astype(np.float64), Y.astype(np.int64)),
    "uint8": lambda _: (X.astype(np.uint8), Y.astype(np.uint8)),
    "bool": lambda _: (X.astype(bool), Y.astype(bool)),
    "lists": lambda _: (X.tolist(), Y.tolist()),
    "jax": lambda _: (jnp.asarray(X), jnp.asarray(Y)),
    "dict": lambda _: ({"x": X}, Y[:, None]),
    "pandas": lambda _: (pd.DataFrame(X, range(9, -1, -1)), pd.Series(Y, range(5, 15))),
    "mixed columns": lambda _: (
        pd.DataFrame(X).astype({0: bool, 1: "Int64"}),
        pd.Series(Y, dtype="category"),
    ),
    "one-hot": lambda _: (X, np.eye(2)[Y]),
    "memmap": lambda path: (mapped(X, path), Y),
    "views": lambda _: (np.repeat(X, 2, axis=1)[:, ::2], Y[::-1].copy()[::-1]),
    "big-endian": lambda _: (X.astype(">f4"), Y.astype(">i8")),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_trains_alike(form, tmp_path):
    run, clean = fit(FORMS[form](tmp_path), metrics=["accuracy"]), fit((X, Y), metrics=["accuracy"])
    close((run.state, run.history), (clean.state, clean.history), 1e-6)


def test_dummies_score_like_ids():
    model, ids = nk.input("x", (None, 3)) >> nk.dense(4), np.arange(10) % 4
    metrics = ["accuracy", "f1", "precision", "recall", "confusion_matrix"]
    runs = [fit((X, y), model, metrics=metrics) for y in (pd.get_dummies(ids), ids)]
    close(runs[0].history, runs[1].history, 1e-6)


def test_integer_dummies_are_not_taken_for_several_labels():
    with refused("ambiguous.*float dtype.*multilabel=True"):
        fit((X, np.eye(2, dtype=np.uint8)[Y]), loss="mse", metrics=["accuracy"])


@pytest.mark.parametrize(
    ("shape", "hint"), [((10, 5, 4), r"x\[\.\.\., None\]"), ((10, 1, 5, 4), "Channels come last")]
)
def test_images_in_another_layout_get_the_fix(shape, hint):
    with refused(hint):
        fit((np.ones(shape), Y), nk.input("x", (None, 5, 4, 1)) >> nk.flatten() >> nk.dense(2))


def test_batches_train_like_arrays():
    expected = fit((X, Y), shuffle=False).state
    stream = grain.MapDataset.source(list(zip(X, Y, strict=True))).batch(4)
    for data in (BATCHES, tuple(BATCHES), stream, stream.to_iter_dataset()):
        close(fit(data).state, expected, 1e-6)
    same(fit(iter(BATCHES), epochs=1).state, fit(BATCHES, epochs=1).state)


def test_a_loader_may_refill_one_buffer():
    class Refilling:
        def __iter__(self):
            x = np.empty((4, 3), np.float32)
            for rows, y in BATCHES[:2]:
                x[:] = rows
                yield x, y

    same(fit(Refilling()).state, fit(BATCHES[:2]).state)


class Once:
    def __init__(self):
        self.batches = iter(BATCHES)

    def __iter__(self):
        return self.batches


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, Y[:9]), "'x' has 10 rows, y has 9 rows"),
        ((X[:0], Y[:0]), "no rows"),
        ([], "no batch"),
        ((X, np.array(["cat", "dog"])[Y]), "holds 'cat'.*integer ids"),
        ((X, pd.Series(["cat", "dog"] * 5)), "holds 'cat'.*integer ids"),
        ((pd.DataFrame(X).astype("Float64").mask(X > 0), Y), "holds <NA>"),
        ((pd.DataFrame(X)[::-1], pd.Series(Y)), "same index in different orders"),
        (({"x": pd.DataFrame(X)}, Y, pd.Series(Y)[::-1]), "same index in different orders"),
        ((X, Y + 1), r"Label 2 at index"),
        ((X, Y.astype(np.int64) + 2**32), "cannot hold its value 429496729"),
        ((X, Y, -np.ones(10)), "not negative"),
        ((X[:, :2], Y), r"expected shape \(None, 3\)"),
        (X, "must be .x, y."),
        ([X, Y], "go in a tuple"),
        ((batch for batch in BATCHES), "one-shot generator"),
        (Once(), "read only once"),
        ([*BATCHES, (X, Y - 1)], "In batch 3.*Label -1"),
    ],
)
def test_bad_data_is_named(data, message):
    with refused(message, Exception):
        fit(data)


def test_bad_validation_data_is_named_before_any_step():
    steps = []
    with refused("Label 2"):
        fit((X, Y), validation=(X, Y + 1), callbacks=nk.callbacks.Callback(on_step=steps.append))
    assert steps == []


def test_a_bad_id_is_named_before_it_is_narrowed():
    model = nk.input("ids", (None,)) >> nk.embedding(5, 2)
    with refused("embedding_0.*id 4294967297", IndexError):
        fit((np.array([0, 2**32 + 1]), np.array([0, 1])), model)


def test_a_large_memmap_trains_in_bounded_memory(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (8192, 8192))
    tracemalloc.start()
    run = fit((x, labels(2, 8192)), nk.input("x") >> nk.dense(2), epochs=1, batch_size=64)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert run.train_state.step == 128
    assert peak < x.nbytes / 2.5


def test_a_few_more_rows_compile_nothing():
    def on_rows(rows):
        data = normal(rows, 3), labels(2, rows)
        fit(data, validation=data)

    on_rows(10)
    with no_compilation():
        for rows in (11, 12, 13, 33, 500):
            on_rows(rows)


def frames(x_order, y_order="uv"):
    x = pd.DataFrame(X, columns=list("abc"))
    y = pd.DataFrame(np.eye(2)[Y], columns=list("uv"))
    weights = pd.DataFrame(1.0 + X[:, :2], columns=list("uv"))
    return x[list(x_order)], y[list(y_order)], weights[list(y_order)]


def test_columns_in_another_order_are_matched_by_name():
    first, other = frames("abc"), frames("cab", "vu")
    expected = fit([first, first], loss="mse", validation=[first])
    run = fit([first, other], loss="mse", validation=[other])
    same((run.state, run.history), (expected.state, expected.history))

    init, step = nk.train_step(MODEL, loss="mse", optimizer=optax.sgd(0.1))
    same(step(init(0), *first)[1], step(init(0), *other)[1])


def test_declared_columns_are_picked_from_frames_that_differ():
    model = nk.input("x", (None, 3), columns=list("abc")) >> nk.dense(2)
    first = frames("abc")
    x, *rest = frames("cab", "vu")
    expected = fit([first], loss="mse", validation=[first])
    run = fit([first], model, loss="mse", validation=[(x.assign(more=1), *rest)])
    same(run.history, expected.history)


def test_columns_with_other_names_are_refused():
    x, y, weights = frames("abc")
    with refused("input 'x' were 'a', 'b', 'c' at first.*by position"):
        fit([(x, y, weights)], loss="mse", validation=[(x.rename(columns={"a": "z"}), y, weights)])
