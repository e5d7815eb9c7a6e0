"""Two towers learn which upper and lower halves of digits belong together, as CLIP's do for captions."""

import argparse

import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import nnkit as nk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=400)
args = parser.parse_args()


def halves(images):
    return {"upper": images[:, :32], "lower": images[:, 32:]}


train, test = map(halves, train_test_split(load_digits().data / 16, test_size=360, random_state=0))

tower = (
    nk.gaussian_noise(0.1)
    >> nk.repeat(2, nk.dense(128, activation="gelu") >> nk.dropout(0.1))
    >> nk.dense(32)
    >> nk.l2_normalize()
)
model = {
    "upper": nk.input("upper", (None, 32)) >> nk.block(tower, name="upper_tower"),
    "lower": nk.input("lower", (None, 32)) >> nk.block(tower, name="lower_tower"),
    "log_temperature": nk.parameter((), nk.initializers.full(-1.0), name="log_temperature"),
}


def matching(net, batch, key):
    outputs = net(batch)
    temperature = jnp.exp(outputs["log_temperature"])
    pair = outputs["upper"], outputs["lower"]
    loss = nk.losses.info_nce(pair, temperature=temperature, symmetric=True)
    return loss, {"temperature": temperature}


run = nk.fit(
    model,
    train,
    objective=matching,
    optimizer=optax.adamw(2e-3, weight_decay=0.1, mask=nk.by_path({"*/kernel": True, "*": False})),
    ema=0.99,
    epochs=args.epochs,
    batch_size=256,
    progress=False,
)

outputs = nk.build(model)[1](run.state, test)
found = nk.metrics.top_k_accuracy(outputs["upper"] @ outputs["lower"].T, np.arange(360), k=5)
print(
    f"test images whose lower half is among the best 5 of 360: {found:.1%}, against 1.4% by chance; "
    f"temperature {run.history['temperature'][-1]:.3f}"
)
