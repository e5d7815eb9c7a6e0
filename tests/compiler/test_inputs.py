"""Data reaches the layers as what it is: masks as masks, columns by name, rows with their rows."""

from contextlib import nullcontext

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import nnkit as nk
from nnkit import models
from tests.support import close, normal, random_state, refused, run, same

X = nk.input("x", (None, 3))
MASK = nk.input("mask", (None, 3))
KEEP = np.array([[True, False, True]])
DATA = np.float32([[1, 2, 3]])


@nk.layer
def hidden(*, name=None):
    return lambda ctx, x, mask: jnp.where(~mask, 0, x * ctx.param("gain", (1, 3), "ones"))


@pytest.mark.parametrize("mask", [KEEP, KEEP.tolist(), jnp.asarray(KEEP), pd.DataFrame(KEEP)])
def test_a_users_layer_gets_a_boolean_mask_as_bools(mask):
    init, predict = nk.build(hidden()(X, mask=MASK >> nk.identity()))
    same(predict(init(0), {"x": DATA, "mask": mask}), [[1, 0, 3]])


def test_a_users_layer_still_gets_a_floating_mask_as_floats():
    model = nk.fn(lambda x, mask: x * mask)(X, mask=MASK)
    same(run(model, {"x": DATA, "mask": [[0.5, 0, 1]]}), [[0.5, 0, 3]])


def test_warming_up_finds_the_dtype_of_a_users_mask():
    model = hidden()(X, mask=MASK)
    serve = nk.compile(model, nk.build(model)[0](0), batch_sizes=(1,))
    serve.warm_up()
    same(serve({"x": DATA, "mask": KEEP}), [[1, 0, 3]])


IMAGES = nk.input("images", (None, 5, 5, 4))
VECTORS = nk.input("vectors", (None, 4))


@pytest.mark.parametrize(
    "model",
    [
        nk.add(IMAGES, VECTORS),
        nk.multiply(VECTORS >> nk.relu(), IMAGES),
        nk.dot(IMAGES, VECTORS),
        nk.matmul(IMAGES, VECTORS[:, :, None]),
        nk.softmax()(IMAGES, where=VECTORS),
    ],
    ids=["add", "multiply", "dot", "matmul", "where"],
)
def test_a_batch_axis_that_meets_another_axis_is_refused_at_any_batch_size(model):
    predict = nk.build(model)[1]

    def call(rows):
        return predict(
            nk.ModelState(), {"images": np.ones((rows, 5, 5, 4)), "vectors": np.ones((rows, 4))}
        )

    message = r"broadcasts \(batch, 4.*against \(batch, 5, 5, 4\).*batch axis meets another"
    for rows in (1, 3, 5):
        with refused(message):
            call(rows)


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (VECTORS >> nk.mean(0), lambda x: x.mean(0)),
        (nk.constant(np.arange(4.0)), lambda x: np.arange(4)),
        (VECTORS[0], lambda x: x[0]),
    ],
)
def test_an_axis_that_only_has_the_batchs_size_is_no_batch_axis(other, expected):
    x = normal(4, 4)
    close(run(nk.add(VECTORS, other), x), x + expected(x))


FRAME = pd.DataFrame({"id": ["u", "v"], "age": [30, 40], "height": [1.5, 1.75]})


def test_columns_are_picked_by_name_everywhere(tmp_path):
    model = nk.input("x", columns=["height", "age"])
    expected, state = np.float32([[1.5, 30], [1.75, 40]]), nk.ModelState()
    nk.save(tmp_path / "model", model, state)
    for each in (model, nk.load(tmp_path / "model")[0], nk.extract(model, inputs="x")):
        same(run(each, FRAME), expected)
    same(nk.compile(model, state)(FRAME), expected)
    same(run(model, expected), expected)
    assert nk.evaluate(model, state, (FRAME, expected), loss="mse") == {"loss": 0}
    with refused("needs the column 'age'"):
        run(model, FRAME[["height"]])
    with refused("more than one column named 'age'"):
        run(model, FRAME[["age", "age", "height"]])


def test_several_inputs_pick_from_one_frame():
    model = nk.subtract(nk.input("a", columns=["age"]), nk.input("b", columns=FRAME.columns[2:]))
    same(run(model, FRAME), [[28.5], [38.25]])


@pytest.mark.parametrize(
    ("columns", "kind"),
    [("age", TypeError), ({"a", "b"}, TypeError), (["a", "a"], ValueError), (["a"], ValueError)],
)
def test_bad_columns(columns, kind):
    with refused("columns", kind):
        nk.input("x", (None, 2), columns=columns)


def test_frames_whose_rows_come_in_different_orders():
    model, ages = nk.add(nk.input("a"), nk.input("b")), FRAME[["age"]]
    with refused("same index in different orders"):
        nk.build(model)[1](nk.ModelState(), {"a": ages, "b": ages[::-1]})
    same(run(model, {"a": ages, "b": ages.set_axis([7, 8])}), [[60], [80]])


SMALL = {"vocab_size": 11, "width": 4, "depth": 1, "heads": 1, "hidden": 4, "max_length": 8}


@pytest.mark.parametrize("family", [models.gpt2, models.bert, models.llama])
@pytest.mark.parametrize("form", [np.array, jnp.array])
def test_padding_at_the_start_is_refused_where_positions_are_counted(family, form):
    inputs = nk.compiler.programs.Program(nk.graph.graph.Graph(family(**SMALL))).inputs
    ids = [[0, 0, 4, 9, 2]]
    for mask in ([[1, 1, 1, 0, 0]], [[1, 0, 1, 1, 0]], [[0, 1, 0, 1, 1]], [[0] * 5]):
        inputs.prepare({"ids": ids, "mask": form(mask)})
    with nullcontext() if family is models.llama else refused("'positions'.*Pad at the end"):
        inputs.prepare({"ids": ids, "mask": form([[0, 0, 1, 1, 1]])})


def test_a_mask_that_the_model_makes_of_its_ids_is_checked_too():
    ids = nk.input("ids", (None, None))
    mask = ids >> nk.fn(lambda ids: ids > 0)
    text = ids >> nk.embedding(9, 4) >> nk.sinusoidal_positions()
    model = nk.global_avg_pool()(nk.attention(1)(text, mask=mask), mask=mask)
    state, predict = random_state(model), nk.build(model)[1]
    rows = np.array([[3, 4, 0], [0, 3, 4]])
    with refused("padding at the start of row 1"):
        predict(state, rows)
    with refused("padding at the start of row 1"):
        nk.fit(model, (rows, [0, 1]), loss="cross_entropy", optimizer=optax.sgd(0.1))
    traced = predict(state, jnp.array(rows))
    close(traced[:1], predict(state, rows[:1, :2]))
    assert np.isnan(traced[1]).all()


def test_masks_that_are_no_padding_may_leave_out_the_first_step():
    x, mask, words = nk.input("x", (None, 3, 2)), nk.input("mask"), nk.input("words")
    text = x >> nk.sinusoidal_positions()
    late, data = np.array([[False, True, True]]), np.ones((1, 3, 2))
    pooled = nk.global_avg_pool()(nk.attention(1)(text, mask=mask), mask=words)
    assert np.isfinite(run(pooled, {"x": data, "mask": np.ones((1, 3), bool), "words": late})).all()
    meant = nk.attention(1)(text, mask=mask[:, None, None])
    assert np.isfinite(run(meant, {"x": data, "mask": late})).all()


def test_an_input_without_a_declared_shape_need_not_be_a_batch():
    same(run(nk.add(nk.input("x"), nk.constant(np.eye(3))), DATA[0]), DATA[0] + np.eye(3))


def test_a_stand_in_for_a_free_size_causes_no_error():
    model = nk.input("x", (None, None, 2)) >> nk.max_pool(192) >> nk.instance_norm()
    init, predict = nk.build(model)
    state = init(0)
    with refused("single value"):
        predict(state, np.ones((1, 192, 2)))


@pytest.mark.parametrize(
    ("first", "second", "precision", "expected"),
    [
        ("int8", "int8", None, "int8"),
        ("int8", "uint8", None, "int32"),
        ("float16", "float16", None, "float16"),
        ("float16", "bfloat16", None, "float32"),
        ("float32", "float16", "bfloat16", "bfloat16"),
        ("int32", "int32", "bfloat16", "int32"),
    ],
)
def test_declared_dtypes_hold_unless_they_differ_or_a_precision_is_given(
    first, second, precision, expected
):
    seen = set()
    joined = nk.concatenate(nk.input("a", (None, 2), first), nk.input("b", (None, 2), second))
    model = joined >> nk.fn(lambda x: seen.add(x.dtype.name) or x)
    init, predict = nk.build(model, precision=precision)
    state = init(0)
    seen.clear()
    predict(state, {"a": np.ones((3, 2), int), "b": np.ones((3, 2), int)})
    assert seen == {expected}
