"""Which sizes an export leaves free, which share a name, and which bounds it checks."""

import jax.numpy as jnp
import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import nnkit as nk
from tests.compiler.test_size_tests import BRANCHES, doubled
from tests.export.exports import FORMATS, agrees, exported
from tests.support import (
    close,
    labels,
    normal,
    random_state,
    refused,
    swept,
)

both_formats = pytest.mark.parametrize("suffix", FORMATS)
NONE = nk.ModelState()
STEPS = nk.input("x", (None, None, 4))


@both_formats
def test_sizes_share_a_name_only_where_they_must_be_equal(suffix, tmp_path):
    context = nk.input("context", (None, None, 4))
    attended = nk.attention(2)(STEPS, context=context, mask=nk.input("mask", (None, None)))
    model = {"attended": attended, "other": nk.input("table", (None, 4)) >> nk.relu()}
    state = random_state(model)
    ones = {"x": (1, 1, 4), "context": (1, 1, 4), "mask": (1, 1), "table": (1, 4)}
    x = {"x": normal(2, 3, 4), "context": normal(2, 5, 4), "table": normal(7, 4)}
    x["mask"] = labels(2, 2, 5).astype(bool)
    for example in (None, {name: np.ones(ones[name], x[name].dtype) for name in x}):
        run = exported(tmp_path, model, state, example, suffix)
        agrees(run, model, state, x)
    with pytest.raises((ValueError, InvalidArgument), match=r"size batch|'batch'"):
        run(x | {"mask": x["mask"][:1]})


@both_formats
def test_a_limit_of_the_model_holds_in_its_export(suffix, tmp_path):
    model = STEPS >> nk.conv(4, 3) >> nk.learned_positions(6)
    state = random_state(model)
    run = exported(tmp_path, model, state, normal(1, 4, 4), suffix)
    agrees(run, model, state, normal(2, 3, 4), normal(1, 8, 4))
    message = "the model needs .* <= " if suffix == "onnx" else "[Ss]hape"
    for length in (2, 9):
        with pytest.raises((ValueError, InvalidArgument), match=message):
            run(normal(1, length, 4))


def test_an_index_bounds_the_size_that_it_reaches_into(tmp_path):
    model = STEPS[:, [0, -3]]
    run = exported(tmp_path, model, NONE)
    agrees(run, model, NONE, normal(1, 3, 4))
    with pytest.raises(InvalidArgument, match="the model needs 3 <= x_1"):
        run(normal(1, 2, 4))


def test_paddings_that_give_one_length_can_be_added(tmp_path):
    windows = [(3, "same"), (1, "same"), (1, "valid"), (3, 1)]
    model = nk.add(*(STEPS >> nk.conv(2, size, strides=2, padding=pad) for size, pad in windows))
    state = random_state(model)
    agrees(exported(tmp_path, model, state), model, state, normal(1, 5, 4), normal(1, 6, 4))


def by_numpy(x):
    return x * np.arange(x.shape[1], dtype=np.float32)[None, :, None]


@both_formats
@pytest.mark.parametrize(
    "function",
    [
        by_numpy,
        lambda x: x.reshape(x.shape[0], 24),
        lambda x: x if x.shape[1] > 3 else -x,
        lambda x: -x if x.shape[1] % 2 else x,
        lambda x: x[:, :3] if x.shape[1] == 6 else x,
    ],
    ids="numpy reshape order parity equality".split(),
)
def test_the_example_fixes_a_size_that_the_code_needs(function, suffix, tmp_path):
    model = STEPS >> nk.fn(function)
    with refused("pass an example, as x="):
        exported(tmp_path, model, NONE, None, suffix)
    run = exported(tmp_path, model, NONE, normal(2, 6, 4), suffix)
    assert run.shapes["x"] == ("batch", 6, 4)
    agrees(run, model, NONE, normal(3, 6, 4))


@both_formats
def test_each_size_is_free_or_fixed_by_itself(suffix, tmp_path):
    model = nk.input("x") >> nk.dense(2) >> nk.fn(by_numpy)
    state = random_state(model, normal(4, 4, 4))
    assert exported(tmp_path, model, state, normal(4, 4, 4), suffix).shapes["x"] == ("batch", 4, 4)
    model = nk.input("x") >> nk.fn(lambda x: jnp.stack([row * 2 for row in x]))
    run = exported(tmp_path, model, NONE, normal(3, 3), suffix)
    assert run.shapes["x"] == (3, "x_1")
    agrees(run, model, NONE, normal(3, 5))


@pytest.mark.parametrize(
    "layer",
    [
        nk.conv(2, 1, strides=3, padding="same"),
        nk.conv(2, 2, strides=3, padding="same"),
        nk.conv_transpose(2, 3, strides=2, padding="same"),
        nk.max_pool(3, strides=2, padding=1, ceil_mode=True),
        nk.avg_pool(2, strides=3, ceil_mode=True),
        nk.avg_pool(3, strides=2, padding="same"),
        nk.adaptive_avg_pool(3),
        nk.adaptive_max_pool(4),
        nk.resize(5, antialias=True),
    ],
    ids=lambda layer: layer.short_kind,
)
@pytest.mark.slow
def test_a_window_is_right_at_every_remainder(layer, tmp_path):
    model = STEPS >> layer
    state = random_state(model)
    run = exported(tmp_path, model, state)
    agrees(run, model, state, *(normal(1, length, 4) for length in (2, 6, 7)))


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", swept(BRANCHES, ["equal", "a remainder"]))
def test_an_export_fixes_the_size_or_raises(name, axis, suffix, tmp_path):
    model = STEPS >> nk.fn(doubled(name, axis))
    with refused("pass an example, as x=.*size"):
        exported(tmp_path, model, NONE, None, suffix)
    run = exported(tmp_path, model, NONE, normal(5, 5, 4), suffix)
    assert run.shapes["x"] == [(5, "x_1", 4), ("batch", 5, 4)][axis]
    close(run(normal(5, 5, 4))[0], normal(5, 5, 4))


def test_an_export_leaves_a_size_free_where_its_branch_changes_nothing(tmp_path):
    def padded_to_eights(x):
        if more := -x.shape[1] % 8:
            x = jnp.pad(x, ((0, 0), (0, more), (0, 0)))
        return x.sum((1, 2))

    run = exported(tmp_path, STEPS >> nk.fn(padded_to_eights), NONE)
    close(run(normal(3, 16, 4))[0], normal(3, 16, 4).sum((1, 2)))
