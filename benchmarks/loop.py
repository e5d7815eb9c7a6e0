"""What it costs to bring one's own objective, step or loss, beside `fit` with a built-in loss.

Each time is that of a whole call, once its programs are compiled. So it includes the tracing of
the user's functions, which every call repeats.
"""

import jax
import numpy as np
import optax

import nnkit as nk
from benchmarks.timing import compare, in_turns, machine

ADAM = optax.adam(1e-3)


def examples(rows, *shape):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, *shape)).astype(np.float32), rng.integers(10, size=rows)


def small_step(rows, epochs):
    model = nk.input("x", (None, 64)) >> nk.dense(128) >> nk.relu() >> nk.dense(10)
    init, predict = nk.build(model)
    start = init(0)
    data = examples(rows, 64)
    options = {"epochs": epochs, "batch_size": 32, "progress": False}

    def step(state, batch, key):
        def loss(params):
            logits = predict(start.replace(params=params), batch[0])
            return nk.losses.cross_entropy(logits, batch[1])

        params, moments = state
        value, gradient = jax.value_and_grad(loss)(params)
        updates, moments = ADAM.update(gradient, moments)
        return (optax.apply_updates(params, updates), moments), {"loss": value}

    def objective(net, batch, key):
        return nk.losses.cross_entropy(net(batch[0]), batch[1])

    def fit(**what):
        return nk.fit(model, data, optimizer=ADAM, state=start, **options, **what)

    contestants = {
        "fit": lambda: fit(loss="cross_entropy"),
        "loop": lambda: nk.loop(step, (start.params, ADAM.init(start.params)), data, **options),
        "fit with an objective": lambda: fit(objective=objective),
    }
    last_losses = [run().history["loss"][-1] for run in contestants.values()]
    assert np.allclose(last_losses, last_losses[0], rtol=0.02), last_losses
    compare(f"an MLP, {epochs} epochs of {rows} rows at batch 32", in_turns(contestants))


def own_loss():
    convolutions = nk.repeat(2, nk.conv(32, 3, padding="same") >> nk.relu())
    model = nk.input("x", (None, 32, 32, 3)) >> convolutions >> nk.global_avg_pool() >> nk.dense(10)
    data = examples(256, 32, 32, 3)

    def with_loss(loss):
        init, step = nk.train_step(model, loss=loss, optimizer=ADAM)
        state = init(0)
        return lambda: jax.block_until_ready(step(state, *data))

    of_optax = optax.softmax_cross_entropy_with_integer_labels
    contestants = {
        "built in": with_loss("cross_entropy"),
        "optax's": with_loss(of_optax),
        "one that mixes rows": with_loss(lambda logits, ids: of_optax(logits, ids)[::-1]),
    }
    compare("a step of a small CNN at batch 256, by its loss", in_turns(contestants, rounds=5))


if __name__ == "__main__":
    print(machine())
    small_step(rows=60_000, epochs=5)
    small_step(rows=1_437, epochs=100)
    own_loss()
