"""Nested combinators do what a layer-by-layer evaluation does."""

import jax
import numpy as np
import pytest

import nnkit as nk
from tests.compiler import random_graphs
from tests.compiler.random_graphs import BATCH_NORM, DROPOUT, WIDTH, Walk, draw
from tests.support import KEY, close, differ, names, normal, random_state, refused, same, swept

X = normal(6, 3, WIDTH, dtype=np.float64)


@pytest.mark.parametrize("seed", swept(range(30), kept=range(6)))
def test_outputs_statistics_and_freezing_at_every_level(seed, x64):
    model, plain = draw(seed)
    state = random_state(model, dtype=np.float64)
    close(
        nk.build(model)[1](state, X),
        plain(Walk(state.params, state.buffers, lambda _: False), X),
        1e-9,
    )

    frozen = list(state.buffers)[::2]
    walk = Walk(state.params, dict(state.buffers), lambda name: name not in frozen)
    state = state.freeze(*[f"{name}/*" for name in frozen]) if frozen else state
    y, new = nk.build(model, mode="train")[1](state, X)
    close((y, new.buffers), (plain(walk, X), walk.buffers), 1e-8)


@pytest.mark.parametrize("seed", swept(range(12), kept=range(2)))
def test_mode_and_keys_reach_every_level(seed, x64):
    model, plain = draw(seed, [DROPOUT])
    state, predict = random_state(model, dtype=np.float64), nk.build(model, mode="train")[1]
    close(nk.build(model)[1](state, X), plain(Walk(state.params, {}, None), X), 1e-9)
    same(predict(state, X, key=KEY), predict(state, X, key=KEY))
    assert differ(predict(state, X, key=KEY), predict(state, X, key=jax.random.key(1)))
    with refused("needs a random key", TypeError):
        predict(state, X)


@pytest.mark.parametrize("seed", swept(range(12), kept=range(2)))
def test_names_and_outputs_survive_redrawing_and_files(seed, tmp_path):
    leaves = [random_graphs.TANH, BATCH_NORM, DROPOUT]
    model, again = draw(seed, leaves)[0], draw(seed, leaves)[0]
    state = random_state(model)
    nk.save(tmp_path / "model", model, state)
    loaded, loaded_state = nk.load(tmp_path / "model")
    assert names(model) == names(again) == names(loaded) == names(nk.extract(model))
    same(
        nk.build(loaded, mode="train")[1](loaded_state, X, key=KEY),
        nk.build(model, mode="train")[1](state, X, key=KEY),
    )
