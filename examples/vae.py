"""A variational autoencoder of digits, whose KL term is phased in."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import nnkit as nk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=200)
args = parser.parse_args()

images = np.float32(load_digits().data > 7)
train, test = train_test_split(images, test_size=0.2, random_state=0)


@nk.layer
def gaussian_code(*, name=None):
    """A draw from the distribution that its input describes, at the cost of its divergence."""

    def forward(ctx, x):
        mean, log_variance = jnp.split(x, 2, axis=-1)
        ctx.add_loss("kl", (mean**2 + jnp.exp(log_variance) - 1 - log_variance).sum(-1) / 2)
        return mean + jnp.exp(log_variance / 2) * jax.random.normal(ctx.key(), mean.shape)

    return forward


def reconstruction(logits, pixels):
    return optax.sigmoid_binary_cross_entropy(logits, pixels).sum(-1)


encoder = nk.dense(128, activation="silu") >> nk.dense(2 * 8)
decoder = nk.dense(128, activation="silu") >> nk.dense(64)
model = nk.input("pixels", (None, 64)) >> encoder >> gaussian_code() >> decoder

steps = args.epochs * len(train) // 64
run = nk.fit(
    model,
    (train, train),
    loss=reconstruction,
    loss_weights={"kl": optax.linear_schedule(0, 1, steps // 2)},
    optimizer=optax.adam(optax.cosine_decay_schedule(3e-3, steps, alpha=0.1)),
    epochs=args.epochs,
    batch_size=64,
    progress=False,
)

logs = nk.evaluate(model, run.state, (test, test), loss=reconstruction)
ink = (train.sum(0) + 1) / (len(train) + 2)
baseline = -np.log(np.where(test, ink, 1 - ink)).sum(1).mean()
print(
    f"negative ELBO of test images: {logs['loss']:.1f} nats, of which {logs['kl']:.1f} are KL, "
    f"against {baseline:.1f} for independent pixels"
)
