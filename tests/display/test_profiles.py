"""`nk.profile`. Counts come from the layers' formulas; of times, only where they are is tested."""

import re
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import pytest

import nnkit as nk
from nnkit import models
from nnkit.compiler.profiling.costs import measure
from nnkit.compiler.profiling.events import Span, wall_times
from nnkit.compiler.programs import Program
from nnkit.graph.graph import Graph
from tests.support import labels, no_compilation, normal, random_state, refused

X = nk.input("x", (None, 32))
x = normal(16, 32)
PRODUCT = 2 * 16 * 32 * 32


def linear(units=32, **options):
    return nk.dense(units, use_bias=False, **options)


def costs(model, x, training=False, state=None):
    state = random_state(model, x) if state is None else state
    return measure(Program(Graph(model), optimize=True), state, x, training)


def rows(table):
    return {row.cells[0]: dict(zip(table.headings, row.cells, strict=True)) for row in table.rows}


def test_a_product_has_its_flops_and_the_bytes_of_its_three_arrays():
    layer = costs(X >> linear(8), x).layers["dense_0"]
    assert layer["flops"] == 2 * 16 * 32 * 8
    assert layer["bytes"] == 4 * (16 * 32 + 32 * 8 + 16 * 8)
    assert layer["forward"] > 0 and not layer["backward"]


def test_the_backward_pass_has_only_the_gradients_that_training_needs():
    model = nk.input("x") >> nk.repeat(3, nk.conv(4, 3, padding="same", use_bias=False))
    images = normal(2, 8, 8, 4)
    state = random_state(model, images).freeze("repeat_0/2/*")
    measured = costs(model, images, True, state)
    layers = [measured.layers[f"repeat_0/{i}/conv_0"] for i in range(3)]
    assert [layer["flops"] / (2 * images.size * 9 * 4) for layer in layers] == [2, 3, 2]
    assert all(layer["forward"] > 0 and layer["backward"] > 0 for layer in layers)
    assert sum(layer["forward"] + layer["backward"] for layer in layers) <= measured.seconds


def test_a_lookup_reads_its_rows_and_not_the_table():
    model = nk.input("x", (None,), "int32") >> nk.embedding(10_000, 16)
    assert 2 * 4 * 8 * 16 <= costs(model, labels(10_000, 8)).layers["embedding_0"]["bytes"] < 4000


def test_each_iteration_of_a_repeat_that_is_a_loop_has_its_share():
    layers = costs(X >> nk.repeat(20, linear()), x).layers
    assert [layer["flops"] for layer in layers.values()] == [pytest.approx(PRODUCT)] * 20
    assert all(layer["forward"] > 0 for layer in layers.values())


def test_a_cell_counts_at_every_step_of_its_scan():
    def cell(x, h):
        new = nk.add(x, h >> linear())
        return new, new

    model = nk.input("x") >> nk.scan(cell, state_size=32)
    layer = costs(model, normal(16, 5, 32)).layers["scan_0/dense_0"]
    assert layer["flops"] == 5 * PRODUCT and layer["forward"] > 0


def test_a_users_layer_has_the_costs_of_what_it_calls():
    @nk.layer
    def twice(*, name=None):
        return lambda ctx, x: ctx.call(linear() >> linear(), x, name="inner")

    layers = costs(X >> twice() >> linear(), x).layers
    assert (layers["twice_0"]["flops"], layers["dense_0"]["flops"]) == (2 * PRODUCT, PRODUCT)


def test_an_adapter_on_a_quantized_weight_is_part_of_its_layer():
    model = X >> linear()
    model, state = models.lora(*models.quantize(model, random_state(model)), "dense_0", rank=2)
    layer = costs(model, x, True, state).layers["dense_0"]
    assert PRODUCT < layer["flops"] < 2 * PRODUCT and layer["backward"] > 0


def test_layers_without_an_operation_of_their_own_are_marked():
    choice = nk.cond(nk.fn(lambda x: x.sum() < 1e6), linear(), linear())
    model = X >> nk.fn(jnp.square, name="square") >> nk.tanh() >> choice
    table = rows(nk.profile(model, random_state(model), x, depth=3))
    assert table["square"][""] == "fused" and table["square"]["FLOPs"] == "512"
    taken, other = (table[f"cond_0/{branch}/dense_0"] for branch in ("true", "false"))
    assert taken["ms"] and taken["FLOPs"] == "32.8 k"
    assert (other["ms"], other["FLOPs"], other[""]) == ("", "", "not run")


def test_names_stay_text_and_do_not_confuse_the_count():
    names = ["<b>a<b>", 'a") %x calls=%y', "層\\", "a\nb"]
    model = X
    for name in names:
        model = model >> linear(name=name)
    table = nk.profile(model, random_state(model), x, mode="train", precision="bfloat16")
    assert all(rows(table)[name]["forward ms"] and rows(table)[name]["bytes"] for name in names)
    cells = [row[0].text for row in ElementTree.fromstring(table._repr_html_()).iter("tr")]
    assert cells[2:] == [*names[:-1], "a\\nb"]


def test_operations_that_run_at_once_share_the_time():
    spans = [Span("a", 0, 4), Span("b", 2, 6), Span("a", 8, 9), Span("c", 9, 9)]
    assert dict(wall_times(spans)) == {"a": 4, "b": 3, "c": 0}


def test_a_wrong_mode_or_state_is_refused():
    model = X >> linear()
    with refused("mode"):
        nk.profile(model, random_state(model), x, mode="training")
    with refused("does not fit"):
        nk.profile(model, random_state(X >> linear(4)), x)


def test_xlas_operations_have_their_layers_names():
    model = X >> nk.block(linear(name="inner"), name="outer") >> nk.tanh()
    predict = nk.build(model)[1]
    gradient = jax.jit(jax.grad(lambda state: predict(state, x).sum()))
    text = gradient.lower(random_state(model)).compile().as_text()
    names = set(re.findall(r'op_name="(.*?)"', text))
    assert any("transpose(" in name and "outer/inner" in name for name in names)
    assert any(name.endswith("tanh_0/tanh") for name in names)


def test_names_do_not_keep_models_from_sharing_a_program():
    first, second = (X >> nk.fn(lambda x: x * 3, name=name) for name in "ab")
    nk.build(first)[1](nk.ModelState(), x)
    with no_compilation():
        nk.build(second)[1](nk.ModelState(), x)
