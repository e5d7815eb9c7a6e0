"""`init`, `predict` and `ModelState`."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import nnkit as nk
from tests.support import KEY, close, differ, normal, random_state, refused, run, same

X = nk.input("x", (None, 4))
MODEL = X >> nk.dense(8) >> nk.batch_norm() >> nk.relu() >> nk.dense(2)
INIT, PREDICT = nk.build(MODEL)
TRAIN = nk.build(MODEL, mode="train")[1]
DATA = normal(6, 4)


def test_predict_is_the_plain_arithmetic(call):
    state = random_state(MODEL)
    p, stats = state.params, state.buffers["batch_norm_0"]
    h = DATA @ p["dense_0"]["kernel"] + p["dense_0"]["bias"]
    h = (h - stats["mean"]) / np.sqrt(stats["var"] + 1e-5)
    h = np.maximum(h * p["batch_norm_0"]["scale"] + p["batch_norm_0"]["bias"], 0)
    close(call(PREDICT, state, DATA), h @ p["dense_1"]["kernel"] + p["dense_1"]["bias"])


def test_a_seed_is_a_key_and_both_modes_make_one_state():
    state = INIT(3)
    for other in (INIT(jax.random.key(3)), INIT(jax.random.PRNGKey(3)), jax.jit(INIT)(3)):
        close(other, state, 1e-7)
    same(nk.build(MODEL, mode="train")[0](3), state)
    assert differ(state, INIT(4))
    close(jax.tree.map(lambda a: a[1], jax.vmap(INIT)(jnp.array([2, 3]))), state, 1e-7)


def test_a_layers_weights_do_not_depend_on_other_layers():
    alone, among = (
        nk.build(front >> nk.dense(2, name="head"))[0](0) for front in (X, X >> nk.dense(4))
    )
    same(alone.params["head"], among.params["head"])


def test_training_updates_statistics_and_deletes_no_argument():
    state, x = INIT(0), jnp.asarray(DATA)
    _, new = TRAIN(state, x)
    h = DATA @ np.asarray(state.params["dense_0"]["kernel"])
    close(
        new.buffers["batch_norm_0"], {"mean": 0.1 * h.mean(0), "var": 0.9 + 0.1 * h.var(0, ddof=1)}
    )
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves((state, x)))
    looped, _ = jax.lax.scan(lambda state, x: (TRAIN(state, x)[1], None), state, jnp.stack([x, x]))
    close(looped, TRAIN(new, x)[1])


def test_batch_norm_refuses_to_train_on_one_value():
    with refused("batch_norm_0.*more than one value"):
        TRAIN(INIT(0), DATA[:1])


def test_a_frozen_batch_norm_uses_and_keeps_its_statistics():
    state = random_state(MODEL).freeze("batch_norm_0/*")
    y, new = TRAIN(state, DATA)
    close(y, PREDICT(state, DATA))
    same(new, state)
    loose = random_state(MODEL).freeze("batch_norm_0/*", statistics=False)
    assert differ(TRAIN(loose, DATA)[1].buffers, loose.buffers)


def test_freezing_moves_leaves_and_leaves_no_empty_entry():
    state = INIT(0)
    frozen = state.freeze("dense_0/*", "*/scale")
    assert {layer: list(leaves) for layer, leaves in frozen.params.items()}["batch_norm_0"] == [
        "bias"
    ]
    assert "dense_0" not in frozen.params
    same(PREDICT(frozen, DATA), PREDICT(state, DATA))
    same(frozen.unfreeze("*"), state)
    with refused(r"Did you mean 'dense_0/\*'"):
        state.freeze("dense_0")
    with pytest.raises(AttributeError):
        state.params = {}


def test_start_keeps_its_leaves_and_marks_and_makes_the_rest():
    old = random_state(X >> nk.dense(8)).freeze("*/kernel")
    state = INIT(0, start=old)
    same(state.frozen, old.frozen)
    same(state.params["dense_1"], INIT(0).params["dense_1"])
    wrong = {"dense_0": {"bias": np.ones(3)}, "other": {"bias": np.ones(3)}}
    with refused(r"(?s)dense_0/bias' has shape \(3,\), expected \(8,\).*other/bias"):
        INIT(0, start=nk.ModelState(wrong))


def test_free_sizes():
    with refused("depends on a free size"):
        nk.build(nk.input("x", (None, None)) >> nk.dense(2))[0](0)
    with refused(r"init\(key, x\)"):
        nk.build(nk.input("x") >> nk.dense(2))[0](0)
    init, predict = nk.build(nk.input("x", (None, None, 3)) >> nk.dense(2))
    assert predict(init(0), normal(1, 7, 3)).shape == (1, 7, 2)


def test_an_error_gives_the_layer_its_line_and_both_shapes():
    init, predict = nk.build(nk.input("x") >> nk.dense(3, name="head"))
    with refused(
        r"'head' \(dense, .*test_build.py:\d+\), given float32\[2, 5\].*\(5, 3\).*\(4, 3\)"
    ):
        predict(init(0, DATA), normal(2, 5))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (normal(2, 5), r"expected shape \(None, 4\), got \(2, 5\)"),
        (normal(4), r"x\[None\]"),
        ({"y": DATA}, "Unknown input 'y'"),
        ({}, "Missing input 'x'"),
        ([[1, 2, 3, 4], [1]], "different lengths"),
        (np.ma.masked_less(DATA, 0), "masked values"),
    ],
)
def test_bad_data_is_named(x, message):
    with refused(message):
        PREDICT(INIT(0), x)


def test_a_state_that_does_not_belong():
    state = INIT(0)
    with refused("replace", TypeError):
        PREDICT(state.params, DATA)
    with refused("no leaf 'batch_norm_0/mean'.*another model"):
        PREDICT(state.replace(buffers={}), DATA)
    with refused("does not know: 'dense_1/bias'"):
        nk.build(nk.replace(MODEL, "dense_1", nk.dense(2, use_bias=False, name="dense_1")))[1](
            state, DATA
        )


def test_a_branch_built_alone_cannot_take_another_branchs_weights():
    first, second = X >> nk.dense(8), X >> nk.dense(8)
    init, predict = nk.build((first, second))
    with refused("nk.extract"):
        nk.build(second)[1](init(0), DATA)
    part = nk.extract((first, second), outputs=second)
    same(nk.build(part)[1](init(0), DATA), predict(init(0), DATA)[1])


def test_data_as_users_hold_it():
    state, whole = INIT(0), np.arange(8).reshape(2, 4)
    expected = PREDICT(state, whole.astype(np.float32))
    forms = [whole, whole.tolist(), whole.astype(">f8"), pd.DataFrame(whole), whole.astype("u1")]
    for x in [*forms, np.asfortranarray(whole), jnp.asarray(whole), {"x": whole}]:
        close(PREDICT(state, x), expected, 1e-6)
    with refused("holds 'a'", TypeError):
        PREDICT(state, [["a"] * 4])


def test_several_inputs_and_outputs():
    a, b = nk.input("a"), nk.input("b")
    model = {"sum": nk.add(a, b), "both": (a, nk.subtract(a, b))}
    same(run(model, {"a": 3.0, "b": 1.0}), {"sum": 4, "both": (3, 2)})
    with refused("dict with the inputs 'a', 'b'", TypeError):
        run(model, 3.0)


def test_an_optional_input_has_weights_whether_or_not_it_is_given():
    extra = nk.input("extra", (None, 2), optional=True)
    init, predict = nk.build(nk.fallback(nk.add(X, extra >> nk.dense(4)), X))
    state = init(0)
    same(predict(state, DATA), DATA)
    close(
        predict(state, {"x": DATA, "extra": np.eye(6, 2)})[0],
        DATA[0] + state.params["dense_0"]["kernel"][0],
    )
    with refused("needs the optional input 'extra'"):
        run(nk.add(X, extra >> nk.dense(4)), DATA)


@nk.layer
def penalized(*, name=None):
    def forward(ctx, x):
        ctx.add_loss("size", jnp.square(x).sum(-1))
        return x

    return forward


def test_added_losses_are_returned_and_never_dropped():
    model, state = X >> penalized() >> penalized(), nk.ModelState()
    _, _, losses = nk.build(model, mode="train", aux=True)[1](state, DATA)
    close(losses, {"size": 2 * (DATA**2).sum(1).mean()})
    with refused("'size'.*aux=True"):
        nk.build(model, mode="train")[1](state, DATA)
    same(nk.build(model)[1](state, DATA), DATA)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_precision_sets_the_compute_type_alone(precision):
    seen = []
    init, predict = nk.build(
        MODEL >> nk.fn(lambda x: seen.append(x.dtype) or x), mode="train", precision=precision
    )
    y, state = predict(init(0), DATA)
    assert {dtype.name for dtype in seen} == {precision}
    assert {leaf.dtype.name for leaf in jax.tree.leaves((y, state))} == {"float32"}
    close(y, TRAIN(INIT(0), DATA)[0], 0.05)


def test_float32_rules_out_tf32_in_both_directions():
    model = nk.input("x", (1, 4, 2)) >> nk.conv(2, 2) >> nk.gru(2)
    init, predict = nk.build(model, precision="float32")
    gradient = jax.jit(jax.grad(lambda state: predict(state, normal(1, 4, 2)).sum()))
    with jax.default_matmul_precision("default"):
        lines = gradient.lower(init(0)).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line or "convolution" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_cond_runs_one_branch_with_its_effects():
    flag = nk.input("flag", (), bool)
    model = X >> nk.cond(flag, nk.batch_norm() >> penalized(), nk.negative())
    init, predict = nk.build(model, mode="train", aux=True)
    y, state, losses = predict(init(0), {"x": DATA, "flag": False}, key=KEY)
    same((y, state, losses), (-DATA, init(0), {"size": 0}))
    _, state, losses = predict(init(0), {"x": DATA, "flag": True}, key=KEY)
    close(state.buffers["cond_0/true/batch_norm_0"]["mean"], 0.1 * DATA.mean(0))
    close(losses["size"], 4, 1e-3)
    with refused("same shapes"):
        run(X >> nk.cond(flag, nk.dense(2), nk.dense(3)), {"x": DATA, "flag": True})


def test_remat_recomputes_and_changes_nothing():
    body = nk.dense(8) >> nk.dropout() >> nk.tanh() >> nk.dense(2)
    state, gradients, saved = random_state(X >> body), [], []
    for model in (X >> body, X >> nk.remat(body)):
        predict = nk.build(model, mode="train")[1]
        y, pull = jax.vjp(lambda state, f=predict: f(state, DATA, key=KEY)[0], state)
        gradients.append(pull(y))
        saved.append([leaf.shape for leaf in jax.tree.leaves(pull)])
    close(*gradients)
    assert (6, 8) in saved[0] and (6, 8) not in saved[1]


@pytest.mark.parametrize(
    "layer",
    [
        nk.depthwise_conv(3, padding="same", kernel_init="identity"),
        nk.conv(4, 3, padding="same", groups=2, kernel_init="identity"),
        nk.conv_transpose(4, 3, padding="same", groups=4, kernel_init="identity"),
        nk.separable_conv(4, 3, padding="same", kernel_init="identity"),
    ],
    ids=lambda layer: layer.short_kind,
)
def test_each_group_starts_as_the_identity(layer):
    x = normal(1, 5, 4)
    close(run(nk.input("x") >> layer, x), x)


def test_each_group_starts_as_a_layer_of_its_own():
    def kernel(**options):
        model = nk.input("x", (None, 3, 3, 64)) >> nk.conv(64, 3, **options)
        return np.asarray(nk.build(model)[0](0).params["conv_0"]["kernel"])

    close(kernel(groups=64).var(), 2 / (9 + 9), 0.015)
    groups = kernel(groups=16, kernel_init="orthogonal").reshape(36, 16, 4)
    close(np.einsum("igo,igp->gop", groups, groups), np.tile(np.eye(4), (16, 1, 1)))
    assert differ(groups[:, 0], groups[:, 1])
    whole = normal(3, 3, 1, 64)
    same(kernel(groups=64, kernel_init=lambda *_: whole), whole)
