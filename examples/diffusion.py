"""A diffusion model that draws any digit on request. It writes its samples to a picture."""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.svm import SVC

import nnkit as nk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=400)
parser.add_argument("--picture", default="digits.png")
args = parser.parse_args()

pixels, digits = load_digits(return_X_y=True)
images = pixels / 8 - 1

embedded = nk.add(
    nk.input("noisy", (None, 64)) >> nk.dense(128),
    nk.input("time", (None,)) >> nk.sinusoidal_embedding(32, base=1000) >> nk.dense(128),
    nk.input("digit", (None,)) >> nk.embedding(10, 128, table_init="glorot_normal"),
)
block = nk.residual(nk.layer_norm() >> nk.dense(256, activation="silu") >> nk.dense(128))
model = embedded >> nk.repeat(3, block) >> nk.dense(64, kernel_init="zeros")

# From time 0 to time 100, an image turns by a right angle into noise. The model gives its velocity.
ANGLE = np.pi / 2 / 100


def denoising(net, batch, key):
    image, digit = batch
    time_key, noise_key = jax.random.split(key)
    time = jax.random.uniform(time_key, digit.shape, maxval=100)
    noise = jax.random.normal(noise_key, image.shape)
    angle = ANGLE * time[:, None]
    noisy = jnp.cos(angle) * image + jnp.sin(angle) * noise
    velocity = jnp.cos(angle) * noise - jnp.sin(angle) * image
    return (net({"noisy": noisy, "time": time, "digit": digit}) - velocity) ** 2


run = nk.fit(
    model,
    (images, digits),
    objective=denoising,
    optimizer=optax.adam(2e-3),
    ema=0.995,
    validation=0.1,
    epochs=args.epochs,
    batch_size=128,
    progress=False,
)

_, predict = nk.build(model)
wanted = np.tile(np.arange(10), 100)
samples = jax.random.normal(jax.random.key(1), (len(wanted), 64))
for time in range(100, 0, -2):
    inputs = {"noisy": samples, "time": np.full(len(wanted), time), "digit": wanted}
    samples = np.cos(2 * ANGLE) * samples - np.sin(2 * ANGLE) * predict(run.state, inputs)
samples = np.clip(samples, -1, 1)

sheet = samples[:60].reshape(6, 10, 8, 8).transpose(0, 2, 1, 3).reshape(48, 80)
plt.imsave(args.picture, np.kron(sheet, np.ones((8, 8))), cmap="gray_r")
recognized = SVC().fit(images, digits).score(samples, wanted)
variety = samples[wanted == 8].std(0).mean() / images[digits == 8].std(0).mean()
print(
    f"samples that an SVM reads as asked: {recognized:.1%}, with {variety:.0%} of the real spread"
)
