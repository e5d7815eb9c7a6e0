"""Sharing, tying, cutting and rewiring."""

import numpy as np
import optax

import nnkit as nk
from tests.support import close, differ, labels, names, normal, random_state, refused, same

X = nk.input("x", (None, 4))
BODY = nk.block(nk.dense(8) >> nk.batch_norm() >> nk.relu(), name="body")
MODEL = X >> BODY >> nk.dropout() >> nk.dense(8) >> nk.relu() >> nk.dense(3)
STATE, DATA = random_state(MODEL), normal(6, 4)


def output(model, state=STATE, x=DATA):
    return nk.build(model)[1](state, x)


def test_a_shared_weight_is_one_leaf_with_both_gradients(tmp_path):
    unit = nk.shared(nk.dense(1, use_bias=False, kernel_init="ones"))
    model = nk.add(nk.input("a", (None, 1)) >> unit, nk.input("b", (None, 1)) >> unit)
    nk.save(tmp_path / "model", model, nk.build(model)[0](0))
    for each in (model, nk.load(tmp_path / "model")[0]):
        init, step = nk.train_step(each, loss=lambda p, t: p, optimizer=optax.sgd(0.1))
        state, _ = step(init(0), {"a": [[1.0]], "b": [[2.0]]}, [0.0])
        close(state.model_state.params, {"dense_0": {"kernel": np.array([[0.7]])}})


def test_shared_statistics_update_in_graph_order():
    norm = nk.shared(nk.batch_norm(decay=0.5))
    init, predict = nk.build((X >> norm, X >> nk.negative() >> norm), mode="train")
    close(predict(init(0), DATA)[1].buffers["batch_norm_0"]["mean"], (0.25 - 0.5) * DATA.mean(0))


def test_uses_of_a_shared_layer_must_fit_one_weight():
    layer = nk.shared(nk.dense(3))
    with refused("Every use of a shared layer"):
        nk.build(X >> layer >> layer)[0](0)


def test_a_tied_head_is_a_view_of_the_table():
    model = nk.input("ids", (None,)) >> nk.embedding(5, 3) >> nk.dense(5, use_bias=False)
    init, predict = nk.build(nk.tie(model, "dense_0/kernel", "embedding_0/table", transpose=True))
    state = init(0)
    assert list(state.params) == ["embedding_0"]
    table = np.asarray(state.params["embedding_0"]["table"])
    close(predict(state, np.arange(5)), table @ table.T, 1e-7)
    with refused("check transpose="):
        nk.build(nk.tie(model, "dense_0/kernel", "embedding_0/table"))[0](0)
    with refused("does not exist"):
        nk.build(nk.tie(model, "dense_0/weight", "embedding_0/table"))[0](0)


def test_a_view_follows_its_target_into_a_later_tie():
    model = X >> nk.repeat(3, nk.dense(4, use_bias=False))
    first, second, third = (f"{name}/kernel" for name in nk.build(model)[0](0).params)
    model = nk.tie(nk.tie(model, third, second, transpose=True), second, first, transpose=True)
    init, predict = nk.build(model)
    state = init(0)
    (kernel,) = (np.asarray(leaves["kernel"]) for leaves in state.params.values())
    close(predict(state, DATA), DATA @ kernel @ kernel.T @ kernel)


def test_two_extracted_halves_make_the_whole():
    front, back = nk.extract(MODEL, "body"), nk.extract(MODEL, inputs={"h": "body"})
    assert names(back) == ["h", "dropout_0", "dense_0", "relu_0", "dense_1"]
    close(output(back, x=output(front)), output(MODEL))
    with refused("Did you mean 'relu_0'"):
        nk.extract(MODEL, "relu0")
    with refused("do not depend"):
        nk.extract(MODEL, "body", inputs="relu_0")


def test_replacing_by_kind_keeps_every_other_name():
    changed = nk.replace(MODEL, nk.relu, nk.tanh())
    expected = X >> nk.block(nk.dense(8) >> nk.batch_norm() >> nk.tanh(), name="body")
    close(output(changed), output(expected >> nk.dense(8) >> nk.tanh() >> nk.dense(3)))


def test_a_removed_name_is_not_given_again():
    changed = nk.remove(MODEL, "dense_0") >> nk.dense(2)
    assert names(changed)[-2:] == ["dense_1", "dense_2"]
    assert names(nk.replace(MODEL, "dense_*", nk.dense(8)))[-3:] == ["dense_2", "relu_0", "dense_3"]
    state = nk.build(changed)[0](0, start=STATE)
    assert "dense_0" not in state.params
    same(state.params["dense_1"], STATE.params["dense_1"])


def test_inserting_before_and_after():
    doubled = nk.fn(lambda x: 2 * x)
    close(output(nk.insert(MODEL, doubled, after="dense_1")), 2 * output(MODEL))
    close(output(nk.insert(MODEL, doubled, before="body/dense_0")), output(MODEL, x=2 * DATA))
    assert names(nk.insert(MODEL, nk.dense(8), after="body"))[4] == "dense_2"
    with refused("matches no layer"):
        nk.insert(MODEL, doubled, after="conv*")


def test_a_whole_model_applies_to_new_nodes():
    tower = nk.shared(nk.as_fragment(MODEL))
    pair = nk.input("a", (None, 4)) >> tower, nk.input("b", (None, 4)) >> tower
    close(output(pair, x={"a": DATA, "b": -DATA}), (output(MODEL), output(MODEL, x=-DATA)))


def test_fine_tuning_changes_the_new_head_alone():
    model = nk.extract(MODEL, "relu_0") >> nk.dense(2, name="head")
    start = nk.build(model)[0](0, start=STATE.freeze("*"))
    run = nk.fit(
        model,
        (DATA, labels(2, 6)),
        loss="cross_entropy",
        optimizer=optax.adamw(0.1),
        state=start,
        progress=False,
    )
    assert list(run.state.params) == ["head"] and differ(run.state.params, start.params)
    same((run.state.frozen, run.state.buffers), (start.frozen, STATE.buffers))
    same(run.state.frozen["dense_0"], STATE.params["dense_0"])
