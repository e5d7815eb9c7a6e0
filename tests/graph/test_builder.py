"""Nodes, fragments, names and layers of one's own."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from nnkit.compiler.state import flat
from tests.support import KEY, close, differ, names, normal, python, refused, run, same

X = nk.input("x", (None, 4))


def paths(model, x=None):
    return sorted(flat(jax.eval_shape(lambda: nk.build(model)[0](0, x)).params))


def test_names_follow_the_graph_and_not_the_order_of_making():
    late, early = X >> nk.dense(2), X >> nk.dense(3) >> nk.relu()
    model = {"b": late, "a": early}
    assert names(model) == ["x", "dense_0", "relu_0", "dense_1"]
    assert nk.build(model)[0](0).params["dense_0"]["bias"].shape == (3,)


def test_blocks_and_repeats_count_anew():
    model = X >> nk.dense(4) >> nk.block(nk.repeat(2, nk.dense(4)), name="body") >> nk.dense(1)
    expected = ["dense_0", "body/repeat_0/0/dense_0", "body/repeat_0/1/dense_0", "dense_1"]
    assert names(model)[1:] == expected
    assert (X >> nk.repeat(0, nk.dense(4))) is X


def test_a_given_name_is_never_also_counted():
    assert names(X >> nk.dense(2) >> nk.dense(2, name="dense_0"))[1:] == ["dense_1", "dense_0"]


def test_two_layers_with_one_name():
    layer = nk.dense(4, name="twin")
    with refused("Two layers have one name.*twin.*nk.shared"):
        nk.build(X >> layer >> layer)
    with refused("Two layers have one name"):
        nk.build(nk.add(nk.input("x"), nk.input("x")))


def test_each_application_makes_fresh_weights():
    fragment = nk.dense(4) >> nk.tanh()
    params = nk.build(X >> fragment >> fragment)[0](0).params
    assert differ(params["dense_0"], params["dense_1"])


def test_a_plain_function_is_a_fragment_and_may_use_outer_nodes():
    other = nk.input("other")
    model = X >> nk.repeat(2, (lambda h: nk.add(h, other)) >> nk.negative())
    same(run(model, {"x": np.ones((1, 4)), "other": [[5.0]]}), np.ones((1, 4)))


def test_models_compare_by_structure():
    def make(units=3, name=None):
        return nk.input("x", (None, 4)) >> nk.dense(units, name=name) >> nk.relu()

    assert make() == make() and hash(make()) == hash(make())
    assert make() != make(4) and make() != make(name="head")
    assert (
        repr(nk.dense(3, use_bias=False) >> nk.relu()) == "dense(units=3, use_bias=False) >> relu()"
    )


def test_a_chain_of_two_thousand_layers():
    def make():
        model = X
        for _ in range(2000):
            model = model >> nk.negative()
        return model

    model, x = make(), normal(2, 4)
    same(run(model, x), x)
    assert model == make() and "negative_1999" in repr(model)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: X + X, "nk.add.*nk.residual"),
        (lambda: np.ones(4) * X, "nk.add"),
        (lambda: X >> nk.relu, r"write relu\(\.\.\.\)"),
        (lambda: X >> jnp.tanh, "nk.fn"),
        (lambda: X >> X, "as_fragment"),
        (lambda: nk.dense(3)(np.ones(4)), "takes nodes"),
        (lambda: nk.dense(3, activaton="relu"), "test_builder.py.*Did you mean 'activation'"),
        (lambda: nk.dense(2.5), "units must be an integer"),
        (lambda: nk.relu()(X, X), "cannot take these inputs"),
        (lambda: nk.lstm(3)(X, maks=X), "maks"),
        (lambda: nk.build(nk.dense(3)), "nk.input"),
        (lambda: nk.input((None, 4)), "name"),
        (lambda: nk.add(X), "joins nodes"),
        (lambda: nk.layer(lambda units: None), "name: str"),
    ],
)
def test_mistakes_of_type_are_named_at_once(mistake, message):
    with refused(message, TypeError):
        mistake()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nk.dense(0), "at least 1"),
        (lambda: nk.dense(3, activation="rleu"), "Did you mean 'relu'"),
        (lambda: nk.dense(3, kernel_init="he_norml"), "Did you mean 'he_normal'"),
        (lambda: nk.conv(3, 3, padding="SAME"), "Unknown padding"),
        (lambda: nk.conv(3, (3, 3), strides=(1, 1, 1)), "2 spatial axes"),
        (lambda: nk.conv(3, 3, groups=2), "must divide"),
        (lambda: nk.attention(4, kv_heads=3), "must divide"),
        (lambda: nk.reshape((None, 2)), "leaves out the batch"),
        (lambda: nk.build(X, mode="training"), "Did you mean 'train'"),
        (lambda: nk.build(X, precision="fp16"), "Unknown precision"),
    ],
)
def test_bad_options_are_named_at_once(mistake, message):
    with refused(message):
        mistake()


def test_a_layer_does_not_see_later_changes_to_its_options():
    shape = [2, 2]
    layer = nk.reshape(shape)
    shape[0] = 7
    assert run(X >> layer, normal(1, 4)).shape == (1, 2, 2)


def gain_times(power):
    @nk.layer
    def gain(start: float = 1.0, *, name: str | None = None) -> nk.Forward:
        def forward(ctx, x):
            factor = ctx.param("factor", x.shape[-1:], nk.initializers.full(start))
            return x * jnp.broadcast_to(factor, x.shape) ** power

        return forward

    return gain


def test_a_layer_of_ones_own_records_options_and_keeps_its_signature():
    gain = gain_times(1)
    assert dict(gain().options) == {"start": 1.0}
    assert list(inspect.signature(gain).parameters) == ["start", "name"]
    assert paths(X >> gain() >> gain(name="last")) == ["gain_0/factor", "last/factor"]


def test_redefining_a_layer_changes_no_existing_model():
    models, ones = [X >> gain_times(power)(3.0) for power in (1, 2)], np.ones((1, 4))
    for model, factor in zip(models, (3, 9), strict=True):
        same(run(model, ones), factor * ones)
        state = nk.build(model)[0](0)
        assert nk.evaluate(model, state, (ones, 0 * ones), loss="mae") == {"loss": factor}


@nk.layer
def nested(*, name=None):
    def forward(ctx, x):
        body = nk.dense(4) >> nk.batch_norm() >> nk.dropout()
        first, second = (ctx.call(body, x, name="body") for _ in range(2))
        return first, second, ctx.call(nk.dense(1), x, name="head")

    return forward


def test_calls_with_one_name_share_weights_but_not_masks():
    model, x = X >> nested(), normal(32, 4)
    init, predict = nk.build(model, mode="train")
    state = init(0)
    assert sorted(state.params) == [
        "nested_0/body/batch_norm_0",
        "nested_0/body/dense_0",
        "nested_0/head",
    ]
    (first, second, _), new = predict(state, x, key=KEY)
    assert differ(first, second)
    mean = (x @ state.params["nested_0/body/dense_0"]["kernel"]).mean(0)
    close(new.buffers["nested_0/body/batch_norm_0"]["mean"], 0.19 * mean)


def test_an_activation_may_be_a_name_a_function_or_a_layer():
    x = normal(2, 4)
    expected = np.maximum(run(X >> nk.dense(3), x), 0)
    for activation in ("relu", jax.nn.relu, nk.relu(), nk.prelu(0.0)):
        same(run(X >> nk.dense(3, activation=activation), x), expected)


def test_picking_from_tuples_and_dicts():
    parts = X >> nk.fn(lambda x: {"low": x[:, :1], "both": (x, -x)})
    x = normal(2, 4)
    same(run((parts["low"], parts["both"][1]), x), (x[:, :1], -x))
    with refused("Did you mean 'low'"):
        run(parts["lo"], x)


@pytest.mark.slow
def test_importing_touches_no_device_or_setting():
    python(
        "-c",
        "import os, jax, optax\n"
        "before = dict(os.environ), dict(jax.config.values)\n"
        "import nnkit\n"
        "assert before == (dict(os.environ), dict(jax.config.values))\n"
        "jax.config.update('jax_num_cpu_devices', 3)  # raises once a backend exists\n",
    )
