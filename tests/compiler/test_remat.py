"""`remat=` saves memory, and changes nothing else."""

import jax
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit import models
from tests.support import KEY, close, labels, normal, refused, same

BLOCK = nk.dense(8) >> nk.batch_norm() >> nk.dropout(0.2) >> nk.tanh()
HEAD = nk.block(nk.dense(3000), name="head")
MODEL = nk.input("x", (None, 8)) >> nk.repeat(3, BLOCK, name="body") >> HEAD
X, Y = normal(6, 8), labels(3000, 6)


@pytest.mark.parametrize(
    ("remat", "count"),
    [(True, 3), ("body", 3), ("body/1", 1), (["head", "body/[01]"], 3), ("*", 4)],
)
def test_a_step_is_the_same(remat, count):
    results = []
    for option in (remat, False):
        init, step = nk.train_step(
            MODEL, loss="cross_entropy", optimizer=optax.sgd(1), remat=option
        )
        state, logs = step(init(0), X, Y)
        results.append((state.model_state, logs))
    close(*results)
    init, predict = nk.build(MODEL, mode="train", remat=remat)
    same(init(0), nk.build(MODEL)[0](0))
    program = jax.make_jaxpr(lambda state: predict(state, X, key=KEY))(init(0))
    inner = program.eqns[-1].params["jaxpr"].eqns
    assert sum(equation.primitive.name in ("checkpoint", "remat2") for equation in inner) == count


def test_a_loaded_model_with_blocks_of_two_kinds_needs_less_memory(tmp_path):
    sizes = {"vocab_size": 16, "width": 16, "depth": 6, "heads": 2, "kv_heads": 2, "hidden": 64}
    built = models.qwen2(**sizes, window=8, windowed=[True, False] * 3)
    nk.save(tmp_path / "model", built, nk.build(built)[0](0))
    model, state = nk.load(tmp_path / "model")
    ids = np.ones((4, 64), np.int32)

    def memory(remat):
        options = {"loss": "cross_entropy", "optimizer": optax.sgd(1), "optimize": False}
        init, step = nk.train_step(model, remat=remat, **options)
        compiled = jax.jit(step).lower(init(0, start=state), ids, ids).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert memory(True) < memory(False) / 2


def test_a_run_resumes_with_or_without_it(tmp_path):
    def objective(net, batch, key):
        return net(batch) ** 2

    options = {"objective": objective, "optimizer": optax.sgd(1), "progress": False}
    nk.fit(MODEL, X, checkpoint_dir=tmp_path, **options)
    run = nk.fit(MODEL, X, checkpoint_dir=tmp_path, resume=True, epochs=2, remat=True, **options)
    close(run.state, nk.fit(MODEL, X, epochs=2, **options).state)


def test_what_would_recompute_nothing_is_refused():
    with refused("this model has none"):
        nk.build(nk.input("x") >> HEAD, remat=True)
    with refused("'bodi' matches no block.*Did you mean 'body'"):
        nk.build(MODEL, remat="bodi")
    with refused("remat must be", TypeError):
        nk.build(MODEL, remat=1)
