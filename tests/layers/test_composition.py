"""Models made of trained models: blocks in inference mode, and states moved and joined."""

import jax
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit.graph.graph import Graph
from tests.support import KEY, ROOT, close, differ, names, normal, random_state, refused, same

GOLDEN = ROOT / "tests" / "golden" / "format-2" / "inference_block.safetensors"
X = normal(8, 3)
INPUT = nk.input("x", (None, 3))
PART = INPUT >> nk.dense(3) >> nk.batch_norm() >> nk.dropout(0.5)
TRAINED = random_state(PART)
BOTH = TRAINED.under("teacher") | TRAINED.under("student")


def pair(training=False):
    teacher = nk.block(nk.as_fragment(PART), name="teacher", training=training)
    student = nk.block(nk.as_fragment(PART), name="student")
    return {"teacher": INPUT >> teacher, "student": INPUT >> student}


def in_training(model, state):
    return nk.build(model, mode="train")[1](state, X, key=KEY)


def test_a_block_stays_in_inference_mode_also_from_a_golden_file():
    model, state = nk.load(GOLDEN)
    assert Graph(model).signature == Graph(pair()).signature != Graph(pair(None)).signature
    assert names(model) == names(pair(None))
    same(state, BOTH)
    outputs, after = in_training(model, state)
    close(outputs["teacher"], nk.build(PART)[1](TRAINED, X))
    assert differ(outputs["student"], outputs["teacher"])
    same(after.buffers["teacher/batch_norm_0"], TRAINED.buffers["batch_norm_0"])
    assert differ(after.buffers["student/batch_norm_0"], TRAINED.buffers["batch_norm_0"])


def test_the_mode_reaches_nested_calls_and_survives_surgery():
    @nk.layer
    def calling(*, name=None):
        return lambda ctx, x: ctx.call(nk.dropout(0.5), x, name="inner")

    model = INPUT >> nk.block(nk.remat(calling() >> nk.relu()), training=False)
    model = nk.replace(model, nk.relu, nk.dropout(0.5))
    same(nk.build(model, mode="train")[1](nk.ModelState(), X)[0], X)


@pytest.mark.slow
def test_such_a_block_trains_its_weights_and_its_checkpoints_know_it(tmp_path):
    def fit(training, **options):
        return nk.fit(
            pair(training)["teacher"],
            (X, X),
            loss="mse",
            optimizer=optax.sgd(0.1),
            state=TRAINED.under("teacher"),
            checkpoint_dir=tmp_path,
            progress=False,
            **options,
        )

    state = fit(False).state
    assert differ(state.params["teacher/dense_0"], TRAINED.params["dense_0"])
    same(state.buffers, TRAINED.under("teacher").buffers)
    with refused("model"):
        fit(None, resume=True, epochs=2)


def test_states_move_and_join_with_their_marks():
    joined = TRAINED.freeze("*").under("a").under("b") | TRAINED
    assert list(joined.frozen) == ["b/a/batch_norm_0", "b/a/dense_0"]
    same(joined.params, TRAINED.params)
    assert joined.frozen_buffers == tuple(f"b/a/{p}" for p in TRAINED.freeze("*").frozen_buffers)
    assert len(jax.tree.leaves(joined)) == 2 * len(jax.tree.leaves(TRAINED))


def test_bad_compositions_are_refused():
    with refused("Both states hold .*'dense_0/kernel'.*state.under"):
        TRAINED | TRAINED.freeze("dense_0/*")
    with refused("must be a ModelState", TypeError):
        TRAINED | {"dense_0": {"kernel": np.ones(2)}}
    with refused("must not be empty"):
        TRAINED.under("")
    with refused("name of a block", TypeError):
        TRAINED.under(None)
    with refused("cannot be forced into training mode"):
        nk.block(nk.relu(), training=True)
    with refused("training must be", TypeError):
        nk.block(nk.relu(), training=0)


if __name__ == "__main__" and not GOLDEN.exists():
    nk.save(GOLDEN, pair(), BOTH)
