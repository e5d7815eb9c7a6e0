"""An image classifier, trained plainly and then by a modern recipe.

The data is Fashion-MNIST (Xiao, Rasul and Vollgraf), from Debian's package dataset-fashion-mnist.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import optax

import nnkit as nk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
args = parser.parse_args()
if not args.data.is_dir():
    parser.error("Install dataset-fashion-mnist, or give the folder of its four files as --data.")


def read(part):
    images = gzip.decompress((args.data / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((args.data / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28, 1)
    return pixels, np.frombuffer(labels, np.uint8, offset=8)


def stage(features):
    return nk.conv(features, 3, padding="same") >> nk.max_pool(2) >> nk.layer_norm() >> nk.relu()


train, test = read("train"), read("t10k")
images = nk.input("images", (None, 28, 28, 1))
network = (
    nk.standardize(73, 90)  # the mean and deviation of the pixels
    >> stage(16)
    >> stage(32)
    >> nk.flatten()
    >> nk.dense(128, activation="relu")
    >> nk.dense(10)
)
common = {"loss": "cross_entropy", "epochs": args.epochs, "batch_size": 128}


def accuracy(model, run):
    return nk.evaluate(model, run.state, test, loss="cross_entropy", metrics=["accuracy"])[
        "accuracy"
    ]


plain = images >> network
plain_run = nk.fit(plain, train, optimizer=optax.adam(1e-3), **common)

steps = args.epochs * -(-len(train[0]) // 128)
schedule = optax.warmup_cosine_decay_schedule(0, 4e-3, steps // 10, steps)
decayed = nk.by_path({"*/kernel": True, "*": False})  # no decay on biases and norms
adamw = optax.inject_hyperparams(optax.adamw, static_args="mask")  # so that its rate can be logged
augmented = images >> nk.random_crop(28, padding=1) >> nk.random_flip() >> network
run = nk.fit(
    augmented,
    train,
    optimizer=adamw(schedule, weight_decay=0.05, mask=decayed),
    transform=nk.transforms.mixup(10, alpha=0.1),
    ema=0.99,
    metrics=["learning_rate"],
    **common,
)

print(
    f"test accuracy: {accuracy(augmented, run):.2%}, against {accuracy(plain, plain_run):.2%} plainly"
)
