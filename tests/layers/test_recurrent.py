"""Masks, states and gradients of recurrent layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from nnkit import functional as F
from tests.support import check_gradient, close, normal, random_state, refused, run, same

MAKERS = {
    "rnn": nk.rnn,
    "gru": nk.gru,
    "lstm": nk.lstm,
    "scan": lambda units, **options: nk.scan(
        lambda h, x: nk.concatenate(h, x) >> nk.dense(units) >> nk.tanh(),
        state_size=units,
        **options,
    ),
}


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("sequences", [True, False])
def test_padding_changes_nothing_in_either_direction(kind, sequences):
    both = nk.bidirectional(MAKERS[kind](2, return_sequences=sequences, return_state=True))
    model = both(nk.input("x"), mask=nk.input("mask", optional=True))
    x = np.tile([[1.0], [2.0]], (3, 1, 1))
    mask = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 1]], bool)  # after, before and between
    padded = np.full((3, 3, 1), np.nan)
    padded[mask] = x.reshape(-1, 1)
    predict = nk.build(model)[1]
    state = random_state(model, x)
    y, final = predict(state, x)
    padded_y, padded_final = predict(state, {"x": padded, "mask": mask})
    close(np.asarray(padded_y)[mask].reshape(y.shape) if sequences else padded_y, y)
    close(padded_final, final)


@pytest.mark.parametrize("kind", MAKERS)
def test_a_row_of_padding_keeps_its_initial_state(kind):
    h, start = nk.input("h"), normal(2, 3)
    layer = MAKERS[kind](3, return_state=True)
    model = layer(nk.input("x"), mask=nk.input("m"), initial_state=(h, h) if kind == "lstm" else h)
    x = {"x": normal(2, 4, 2), "m": np.zeros((2, 4), bool), "h": start}
    y, final = nk.build(model)[1](random_state(model, x), x)
    same(y, np.zeros((2, 4, 3)))
    same(final, (start, start) if kind == "lstm" else start)


def unrolled_gru(x, w, u, b, c):
    h, outputs = jnp.zeros((1, 2), x.dtype), []
    for t in range(x.shape[1]):
        from_x = x[:, t] @ w + b[None]
        from_h = h @ u + c[None]
        reset, update = jnp.split(jax.nn.sigmoid(from_x + from_h)[:, :4], 2, axis=1)
        h = (1 - update) * jnp.tanh(from_x[:, 4:] + reset * from_h[:, 4:]) + update * h
        outputs.append(h)
    return jnp.stack(outputs, 1)


def gradient_of(function):
    return jax.grad(lambda args: jnp.sin(function(*args)).sum())


def test_looped_unrolled_and_numerical_gradients_agree(x64):
    shapes = [(1, 3, 2), (2, 6), (2, 6), (6,), (6,)]
    args = [normal(*shape, seed=i, dtype=np.float64) for i, shape in enumerate(shapes)]
    looped = gradient_of(lambda *args: F.gru(*args)[0])
    unrolled = jax.jit(gradient_of(unrolled_gru))(args)
    close(looped(args), unrolled, 1e-12)
    close(jax.jit(looped)(args), unrolled, 1e-12)
    close(jax.jit(looped)([a.astype(jnp.bfloat16) for a in args]), unrolled, 0.05)
    # The outputs, the final state and a gradient, so second derivatives too.
    to_recurrent_kernel = jax.grad(lambda *args: F.gru(*args)[0].sum(), 2)
    check_gradient(lambda *args: (F.gru(*args), to_recurrent_kernel(*args)), *args)


def test_conv_lstm_of_size_one_is_an_lstm_at_each_place():
    x, w, u, b = normal(2, 4, 3, 2), normal(2, 8), normal(2, 8, seed=1), normal(8)
    y, _ = jax.jit(F.conv_lstm)(x, w[None], u[None], b)
    close(np.asarray(y)[:, :, 1], jax.jit(F.lstm)(x[:, :, 1], w, u, b)[0])


def test_wrong_states_and_masks():
    x, other = nk.input("x"), nk.input("other")
    data = {"x": normal(2, 4, 2), "other": np.ones((2, 3))}
    with refused("pair"):
        run(nk.lstm(3)(x, initial_state=other), data)
    with refused(r"mask of shape \(2, 4\)"):
        run(nk.gru(3)(x, mask=other), data)
    with refused("keep its state's shape"):
        run(x >> nk.scan(lambda h, x: x >> nk.dense(5), state_size=3), data["x"])
