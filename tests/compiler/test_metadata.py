"""Weights never reach another layer in silence."""

from contextlib import suppress

import jax
import numpy as np
import optax
import pytest

import nnkit as nk
from tests.support import close, differ, random_state, refused, same

X = nk.input("x", (None, 2))
TRUNK = X >> nk.dense(2) >> nk.relu()
PRICE, AGE = TRUNK >> nk.dense(1), TRUNK >> nk.dense(1)
HEADS = {"price": PRICE, "age": AGE}
SWAPPED = "'dense_1' were made for the output 'age', and would go to 'price'"


def initial(model, seed=0):
    return nk.build(model)[0](seed)


def test_unnamed_heads_take_their_own_weights_and_no_others(tmp_path):
    state, renamed, x = initial(HEADS), {"price": PRICE, "years": AGE}, np.eye(2)
    nk.save_weights(tmp_path / "weights", state)
    nk.save(tmp_path / "model", HEADS, state)
    options = {"loss": "mse", "optimizer": optax.sgd(0.0), "progress": False}
    data = x, dict.fromkeys(HEADS, x[0])
    run = nk.fit(HEADS, data, state=state, checkpoint_dir=tmp_path / "run", **options)
    for file in (tmp_path / "weights", tmp_path / "model", *(tmp_path / "run").glob("step-*")):
        same(nk.load_weights(file, HEADS), state)
        same(nk.load_weights(file, nk.load(tmp_path / "model")[0]), state)
        with refused(SWAPPED):
            nk.load_weights(file, renamed)
    for held in (run.state, nk.load(tmp_path / "model")[1], jax.tree.map(np.asarray, state)):
        for use in (
            lambda state: nk.build(renamed)[1](state, x),
            lambda state: nk.build(renamed)[0](0, start=state.freeze("dense_0/*")),
            lambda state: nk.compile(renamed, state),
            lambda state: nk.evaluate(
                renamed, state, (x, dict.fromkeys(renamed, x[0])), loss="mse"
            ),
        ):
            with refused(SWAPPED):
                use(held)
    named = {"price": PRICE, "years": TRUNK >> nk.dense(1, name="dense_1")}  # as the error says
    same(nk.build(named)[1](state, x)["years"], nk.build(HEADS)[1](state, x)["age"])


def test_heads_that_change_places_in_a_tuple(tmp_path):
    def heads(*activations):
        return tuple(TRUNK >> nk.dense(1) >> activation() for activation in activations)

    x = np.eye(2)
    for model, moved, alike in (
        ((PRICE, AGE), (AGE, PRICE), (PRICE, AGE >> nk.sigmoid())),
        (heads(nk.tanh, nk.exp), heads(nk.exp, nk.tanh), heads(nk.tanh, nk.exp)),
    ):
        state = initial(model)
        nk.save_weights(tmp_path / "weights", state)
        expected = nk.build(model)[1](state, x)[0]
        close(nk.build(alike)[1](nk.load_weights(tmp_path / "weights", alike), x)[0], expected)
        with refused("'dense_1' and 'dense_2' have changed places"):
            nk.load_weights(tmp_path / "weights", moved)
        with refused("changed places"):
            nk.build(moved)[1](state, x)
        nk.build(moved)[1](initial(moved), x)


def test_a_model_file_of_release_2_knows_its_outputs():
    from tests.storage.test_golden_format_2 import FOLDER, HEADS

    with refused(SWAPPED):
        renamed = {"price": HEADS["price"], "years": HEADS["age"]}
        nk.load_weights(FOLDER / "forms" / "heads" / "model", renamed)


def test_starting_from_a_state_after_adding_a_head():
    state = initial({"price": PRICE})
    with refused("'dense_1' could belong to any.*name="):
        nk.build(HEADS)[0](0, start=state)
    with refused("'dense_1' could belong to any"):
        nk.train_step(HEADS, loss="mse", optimizer=optax.sgd(1))[0](0, start=state)
    nk.build(HEADS)[0](0, start=initial(TRUNK))
    named = nk.build({"price": PRICE, "age": TRUNK >> nk.dense(1, name="age")})[0](1, start=state)
    same(named.params["dense_1"], state.params["dense_1"])
    last = nk.build({**HEADS, "size": TRUNK >> nk.dense(1)})[0](1, start=initial(HEADS))
    same(last.params["dense_2"], initial(HEADS).params["dense_2"])


def test_heads_that_as_fragment_would_count_in_another_order():
    state, x = initial(HEADS), np.eye(2)

    def joined(model):
        heads = nk.block(nk.as_fragment(model), name="old")(X)
        return nk.build(nk.concatenate(heads["price"], heads["age"]))[1](state.under("old"), x)

    with refused("was 'dense_2' before as_fragment"):
        joined(HEADS)
    alone = nk.build(HEADS)[1](state, x)
    close(joined(nk.extract(HEADS)), np.hstack([alone["price"], alone["age"]]))


def test_a_part_beside_the_model_that_it_was_cut_from():
    both = {"y": PRICE, "aux": nk.extract(PRICE, "relu_0") >> nk.dense(2)}
    state = random_state(PRICE)
    with refused("'dense_0' would go to copies.*nk.extract"):
        nk.build(both)[0](0, start=state)
    same(nk.build(both)[0](1, start=initial(both)), initial(both))
    parts = nk.extract(PRICE, {"y": PRICE, "features": "relu_0"})
    init, predict = nk.build({"y": parts["y"], "aux": parts["features"] >> nk.dense(2)})
    same(predict(init(0, start=state), np.eye(2))["y"], nk.build(PRICE)[1](state, np.eye(2)))


def test_a_replacement_keeps_the_weights_only_under_the_same_name():
    state = random_state(PRICE)
    kept = nk.replace(PRICE, "dense_1", nk.dense(1, activation="tanh", name="dense_1"))
    same(nk.build(kept)[0](0, start=state), state)
    fresh = nk.build(nk.replace(PRICE, "dense_1", nk.dense(1)))[0](0, start=state)
    assert differ(fresh.params["dense_2"], state.params["dense_1"])


def weights_behind(model, state):
    """For each output, the kernels of the layers that it comes from."""
    graph = nk.graph.graph.Graph(model)
    behind = {}
    for key, node in model.items():
        steps = nk.graph.traversal.postorder([graph.step(node)], lambda step: step.sources)
        behind[key] = [state.params[s.owner]["kernel"] for s in steps if s.owner in state.params]
    return behind


@pytest.mark.parametrize("seed", range(40))
def test_renaming_or_adding_an_output_changes_no_other_or_is_refused(seed):
    rng = np.random.default_rng(seed)
    nodes = [X]
    for number in range(6):
        name = f"named_{number}" if rng.random() < 0.6 else None
        fragment = (
            nk.block(nk.dense(2), name=name) if rng.random() < 0.3 else nk.dense(2, name=name)
        )
        source = nodes[rng.integers(len(nodes))]
        if rng.random() < 0.3:
            source = nk.add(source, nodes[rng.integers(len(nodes))])
        nodes.append(source >> fragment)
    first, second, third = (nodes[place] for place in rng.permutation(6)[:3] + 1)
    old = {"b": first, "d": second}
    new = (
        {"z": first, "d": second}
        if seed % 2
        else {**old, rng.choice(["a", "c", "e"]).item(): third}
    )
    state = random_state(old, seed=seed)
    same(nk.build(old)[0](0, start=state), state)
    with suppress(nk.NNKitError):
        started = nk.build(new)[0](0, start=state)
        same(weights_behind(new, started)["d"], weights_behind(old, state)["d"])


def test_within_undoes_under():
    model = X >> nk.dense(4) >> nk.batch_norm()
    adapted = nk.models.lora(model, random_state(model), "dense_0", alpha=3)[1]
    joined = adapted.under("all/policy") | initial(HEADS).under("all/policy_2")
    for part, state in [("policy", adapted), ("policy_2", initial(HEADS))]:
        same(joined.within(f"all/{part}"), state)  # the structure holds the marks and the metadata
        same(joined.within("all").within(part), state)
    for name in ("policy", "all/policy/dense_0", "all/", ""):
        with refused("no layer inside a block.*'all/policy'"):
            joined.within(name)
    with refused("name of a block", TypeError):
        joined.within(None)
