"""A GAN that draws any digit on request. A second run is killed half-way, and resumed."""

import argparse
import multiprocessing
import os
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.svm import SVC

import nnkit as nk

pixels, digits = load_digits(return_X_y=True)
images = pixels / 8 - 1


def network(features, outputs):
    digit = nk.input("digit", (None,)) >> nk.embedding(10, 16, table_init=nk.initializers.normal(1))
    hidden = nk.dense(128) >> nk.leaky_relu(0.2)
    joined = nk.concatenate(nk.input("x", (None, features)), digit)
    return joined >> hidden >> hidden >> nk.dense(outputs)


generator = network(16, 64) >> nk.tanh()
init_generator, generate = nk.build(generator)
plain = network(64, 1)
discriminator, normed = nk.models.spectral_norm(plain, nk.build(plain)[0](1), "*/kernel")
_, discriminate = nk.build(discriminator, mode="train")
optimizers = {"generator": optax.adam(5e-4, b1=0.5), "discriminator": optax.adam(2e-3, b1=0.5)}


def descend(name, loss, state):
    """One step of one network's optimizer. `loss` gives that network's new state beside its value."""
    net, opt_state = state[name]
    differentiated = jax.value_and_grad(lambda p: loss(net.replace(params=p)), has_aux=True)
    (value, net), grads = differentiated(net.params)
    updates, opt_state = optimizers[name].update(grads, opt_state)
    net = net.replace(params=optax.apply_updates(net.params, updates))
    return state | {name: (net, opt_state)}, value


def step(state, batch, key):
    real, digit = batch
    noise = {"x": jax.random.normal(key, (len(real), 16)), "digit": digit}

    def discriminator_loss(net):
        both = jnp.concatenate([real, generate(state["generator"][0], noise)])
        scores, net = discriminate(net, {"x": both, "digit": jnp.tile(digit, 2)})
        return nk.losses.soft_margin(scores, jnp.arange(len(both)) < len(real)), net

    def generator_loss(net):
        scores, _ = discriminate(
            state["discriminator"][0], {"x": generate(net, noise), "digit": digit}
        )
        return jax.nn.softplus(-scores).mean(), net

    state, first = descend("discriminator", discriminator_loss, state)
    state, second = descend("generator", generator_loss, state)
    return state, {"discriminator_loss": first, "generator_loss": second}


def train(epochs, folder=None, fatal_epoch=None):
    def crash(event):
        if event.epoch == fatal_epoch:
            os._exit(1)  # as with kill -9, nothing more is saved

    nets = {"generator": init_generator(0), "discriminator": normed}
    state = {name: (net, optimizers[name].init(net.params)) for name, net in nets.items()}
    saving = {"checkpoint_dir": folder, "checkpoint_every": 5 * epochs, "resume": True}
    run = nk.loop(
        step,
        state,
        (images[:1792], digits[:1792]),
        epochs=epochs,
        batch_size=64,
        callbacks=[crash],
        progress=False,
        **saving if folder else {},
    )
    return run.state


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=200)
    epochs = parser.parse_args().epochs

    state = train(epochs)
    wanted = np.tile(np.arange(10), 100)
    noise = jax.random.normal(jax.random.key(1), (len(wanted), 16))
    samples = np.asarray(generate(state["generator"][0], {"x": noise, "digit": wanted}))
    recognized = SVC().fit(images, digits).score(samples, wanted)
    variety = samples[wanted == 8].std(0).mean() / images[digits == 8].std(0).mean()
    print(
        f"samples that an SVM reads as asked: {recognized:.1%}, with {variety:.0%} of the real spread"
    )

    with tempfile.TemporaryDirectory() as folder:
        processes = multiprocessing.get_context("spawn")
        doomed = processes.Process(target=train, args=(epochs, folder, epochs // 2))
        doomed.start()
        doomed.join()
        assert doomed.exitcode and os.listdir(folder), "No run was killed after a checkpoint."
        resumed = train(epochs, folder)
    is_same = jax.tree.all(jax.tree.map(np.array_equal, resumed, state))
    print(f"the resumed run equals the unbroken one bit for bit: {is_same}")
