"""Learned nodes, fixed scalings and waves at their edges. tests/peers holds them to PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import nnkit as nk
from nnkit import functional as F
from tests.support import close, normal, refused, run, same

X = nk.input("x")


@pytest.mark.slow
def test_a_class_token_and_a_temperature_are_learned():
    token = nk.parameter((1, 1, 2), name="token")
    gain = nk.parameter((), "ones", name="gain")
    model = nk.multiply(nk.concatenate(token, nk.input("x", (None, 3, 2)), axis=1), gain)
    x = normal(10, 3, 2)
    y = 2 * np.concatenate([np.tile([[[1, -3]]], (10, 1, 1)), x], axis=1)
    options = {"optimizer": optax.sgd(0.1), "epochs": 200, "batch_size": 4, "progress": False}
    state = nk.fit(model, (x, y), loss="mse", **options).state
    close(state.params, {"gain": {"value": 2}, "token": {"value": np.array([[[1, -3]]])}}, 1e-3)
    close(nk.compile(model, state)(x[:3]), y[:3], 1e-3)


def test_each_iteration_has_its_own_parameter():
    model = X >> nk.repeat(8, lambda x: nk.add(x, nk.parameter(2, "normal")))
    init, predict = nk.build(model)
    state = init(0, np.zeros((1, 2)))
    assert len(state.params) == 8
    close(predict(state, np.zeros((1, 2)))[0], sum(jax.tree.leaves(state)))


def test_only_a_batch_of_one_joins_every_example():
    with refused("concatenate", TypeError):
        run(nk.concatenate(nk.parameter((2, 1)), X), np.zeros((4, 1)))
    with refused("A size in shape", TypeError):
        nk.parameter((None, 4))


def test_l2_normalize_at_any_scale():
    x = np.float32([[3e30, 4e30], [3e-30, 4e-30], [0, 0]])
    y, pull = jax.jit(lambda x: jax.vjp(F.l2_normalize, x))(x)
    close(y, [[0.6, 0.8], [0.6, 0.8], [0, 0]])
    assert np.isfinite(pull(np.ones_like(x))[0]).all()


def test_standardize_takes_the_statistics_of_a_frame():
    frame = pd.DataFrame(normal(9, 2) * [1, 50] + [7, 0])
    close(
        run(X >> nk.standardize(frame.mean(), frame.std()), frame),
        ((frame - frame.mean()) / frame.std()).to_numpy(),
    )
    with refused(r"write standardize\(", TypeError):
        X >> nk.standardize
    with refused("constant column"):
        nk.standardize(0, [1, 0])
    with refused("must be finite"):
        nk.standardize([np.nan], 1)
    for shape in [(3,), (9, 2), (1, 1, 2)]:
        with refused("does not fit the last axes"):
            run(X >> nk.standardize(np.zeros(shape), 1), frame)


def test_half_precision_does_not_round_raw_numbers():
    raw = np.float32([1001, 1003])  # bfloat16 has neither
    model = X >> nk.standardize(1000, 2), X >> nk.sinusoidal_embedding(3, base=8)
    scaled, waves = run(model, raw, precision="bfloat16")
    same(scaled, [0.5, 1.5])
    close(waves, np.stack([np.sin(raw), np.cos(raw), np.sin(raw / 4)], 1), 0.01)


def test_the_embedding_of_a_step_is_what_its_position_adds():
    waves = jax.jit(lambda steps: F.sinusoidal_embedding(steps, 7))(np.arange(50)[None])
    close(waves, jax.jit(F.sinusoidal_positions)(jnp.zeros((1, 50, 7))))


def test_the_vector_of_padding_starts_as_zeros():
    ids = np.arange(3)[None]
    plain = run(X >> nk.embedding(3, 2), ids)
    same(run(X >> nk.embedding(3, 2, padding_id=1), ids), np.asarray(plain) * [[1], [0], [1]])
    with refused("padding_id must be an id from 0 to 2", IndexError):
        nk.embedding(3, 2, padding_id=-1)


def test_options_that_do_not_fit():
    with refused("does not apply"):
        nk.resize(4, method="nearest", align_corners=True)
    with refused("pick one"):
        nk.resize(4, antialias=True, align_corners=True)
    with refused(r"\(4\) must divide the channels \(6\)"):
        F.pixel_shuffle(np.zeros((1, 2, 2, 6)), 2)
    with refused("does not fit"):
        F.max_pool(np.zeros((1, 2, 1)), 5, strides=2, ceil_mode=True)
