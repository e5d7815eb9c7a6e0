"""Whole models learn tasks to a level that chance cannot reach."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit import demo
from tests.support import KEY, labels

pytestmark = pytest.mark.slow
fit = partial(nk.fit, loss="cross_entropy", metrics=["accuracy"], progress=False)


def test_a_resnet_with_batch_norm():
    x, x_held, y, y_held = demo.digits()
    unit = nk.conv(12, 3, padding="same", use_bias=False) >> nk.batch_norm()
    blocks = nk.repeat(2, nk.residual(unit >> nk.relu() >> unit) >> nk.relu())
    body = nk.reshape((8, 8, 1)) >> unit >> nk.relu() >> blocks >> nk.global_avg_pool()
    model = nk.input("x", (None, 64)) >> body >> nk.dense(10)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, 270))
    run = fit(model, (x, y), optimizer=optimizer, epochs=6, validation=(x_held, y_held))
    assert run.history["val_accuracy"][-1] > 0.93


def test_a_masked_bidirectional_lstm():
    """Each token's label says whether the first and the last real token are equal."""

    def data(rows, seed):
        ids, lengths = labels(3, rows, 8, seed=seed), 2 + labels(7, rows, seed=seed)
        mask = np.arange(8) < lengths[:, None]
        equal = ids[:, 0] == ids[np.arange(rows), lengths - 1]
        return {"ids": ids, "mask": mask}, np.repeat(equal[:, None], 8, 1).astype(int), mask

    vectors = nk.input("ids") >> nk.embedding(3, 8, table_init=nk.initializers.normal(1))
    both = nk.bidirectional(nk.lstm(16))(vectors, mask=nk.input("mask"))
    model = both >> nk.dense(32, activation="relu") >> nk.dense(2)
    run = fit(model, data(1024, 0), optimizer=optax.adam(0.01), epochs=12, validation=data(256, 1))
    assert run.history["val_accuracy"][-1] > 0.95


def test_an_encoder_decoder_transformer_copies():
    def data(rows, seed):
        source = 1 + labels(9, rows, 6, seed=seed)
        return {"source": source, "target": np.pad(source, ((0, 0), (1, 0)))[:, :-1]}, source

    def sublayer(body):
        return nk.residual(nk.layer_norm() >> body)

    embed = nk.embedding(10, 32) >> nk.learned_positions(6)
    mlp = sublayer(nk.dense(64, activation="gelu") >> nk.dense(32))
    memory = nk.input("source") >> embed >> sublayer(nk.attention(2)) >> mlp >> nk.layer_norm()
    look = sublayer(lambda x: nk.attention(2)(x, context=memory))
    decoder = embed >> sublayer(nk.attention(2, causal=True)) >> look >> mlp >> nk.layer_norm()
    model = nk.input("target") >> decoder >> nk.dense(10)
    run = fit(model, data(2048, 0), optimizer=optax.adam(3e-3), epochs=6, validation=data(128, 1))
    assert run.history["val_accuracy"][-1] > 0.98


@nk.layer(rowwise=True)
def sample(*, name=None):
    def forward(ctx, moments):
        mean, log_variance = jnp.split(moments, 2, axis=-1)
        divergence = (mean**2 + jnp.exp(log_variance) - log_variance - 1).sum(-1) / 2
        ctx.add_loss("divergence", divergence / 64)
        return mean + jnp.exp(log_variance / 2) * jax.random.normal(ctx.key(), mean.shape)

    return forward


def test_a_variational_autoencoder():
    x = (demo.digits()[0] > 0.5).astype(np.float32)
    hidden = nk.dense(64, activation="relu")
    code = nk.input("x", (None, 64)) >> hidden >> nk.dense(16) >> sample()
    model = code >> hidden >> nk.dense(64) >> nk.sigmoid()
    run = fit(model, (x, x), loss="binary_cross_entropy", optimizer=optax.adam(5e-3), epochs=20)
    share = np.clip(x.mean(0), 1e-6, 1)
    independent_pixels = -(share * np.log(share) + (1 - share) * np.log1p(-share)).mean()
    assert run.history["loss"][-1] < 0.88 * independent_pixels
    assert 0.03 < run.history["divergence"][-1] < 0.2
    assert nk.build(model)[1](run.state, x, key=KEY).shape == x.shape
