"""Weights never reach another layer in silence."""

import warnings

import numpy as np
import optax
import pytest

import nnkit as nk
from tests.support import differ, random_state, same

X = nk.input("x", (None, 2))
TRUNK = X >> nk.dense(2) >> nk.relu()
PRICE, AGE = TRUNK >> nk.dense(1), TRUNK >> nk.dense(1)
ORDER = "'dense_1', 'dense_2' are numbered by the order of the outputs"


def test_loading_unnamed_heads_warns(tmp_path):
    model = {"price": PRICE, "age": AGE}
    state = random_state(model)
    nk.save_weights(tmp_path / "weights", state)
    nk.save(tmp_path / "model", model, state)
    for file in ("weights", "model"):
        with pytest.warns(UserWarning, match=ORDER):
            same(nk.load_weights(tmp_path / file, {"price": PRICE, "years": AGE}), state)
    nk.load_weights(tmp_path / "model", model)  # whose outputs the file knows
    nk.load_weights(tmp_path / "weights", nk.load(tmp_path / "model")[0])  # whose names are fixed


def test_starting_from_a_state_after_adding_a_head_warns():
    state, grown = random_state({"price": PRICE}), {"price": PRICE, "age": AGE}
    with pytest.warns(UserWarning, match="'dense_1' are numbered"):
        nk.build(grown)[0](0, start=state)
    with pytest.warns(UserWarning, match="'dense_1' are numbered"):
        nk.train_step(grown, loss="mse", optimizer=optax.sgd(1))[0](0, start=state)
    nk.build(grown)[0](0, start=random_state(TRUNK))


def test_a_part_beside_the_model_that_it_was_cut_from():
    both = {"y": PRICE, "aux": nk.extract(PRICE, "relu_0") >> nk.dense(2)}
    state = random_state(PRICE)
    with pytest.warns(UserWarning, match="'dense_0' go to copies.*nk.extract"):
        nk.build(both)[0](0, start=state)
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
    graph = nk.graph.analysis.Graph(model)
    behind = {}
    for key, node in model.items():
        steps = nk.graph.traversal.postorder([graph.step(node)], lambda step: step.sources)
        behind[key] = [state.params[s.owner]["kernel"] for s in steps if s.owner in state.params]
    return behind


@pytest.mark.parametrize("seed", range(40))
def test_renaming_or_adding_an_output_changes_no_other_without_a_warning(seed):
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
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        started = nk.build(new)[0](0, start=state)
    assert said or not differ(weights_behind(new, started)["d"], weights_behind(old, state)["d"])
