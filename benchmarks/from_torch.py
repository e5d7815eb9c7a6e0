"""An imported ResNet of torchvision beside `models.resnet`. It needs the zoo extra.

Each takes images in its own layout, so the imported one's time includes moving the channels.
"""

import argparse
import time

import jax
import numpy as np
import optax
import torch
import torchvision

import nnkit as nk
from benchmarks.timing import compare, in_turns, machine

SIZES = {
    "resnet18": {"widths": (64, 128, 256, 512), "depths": (2, 2, 2, 2), "bottleneck": False},
    "resnet50": {},
}


def inference(model, state, images):
    serve = nk.compile(model, state)
    return lambda: jax.block_until_ready(serve(images))


def training(model, state, images):
    init, step = nk.train_step(model, loss="cross_entropy", optimizer=optax.sgd(1e-3))
    labels = np.arange(len(images))
    states = [init(0, images, start=state)]

    def run():
        states[0], logs = step(states[0], images, labels)
        jax.block_until_ready(logs)

    return run


def measure(name, batch):
    start = time.perf_counter()
    imported = nk.from_torch(torchvision.models.get_model(name), torch.randn(1, 3, 224, 224))
    print(f"\n{name} was imported in {time.perf_counter() - start:.1f} s")
    built = nk.models.resnet(classes=1000, **SIZES[name])
    images = np.random.default_rng(0).normal(size=(batch, 3, 224, 224)).astype(np.float32)
    last = np.moveaxis(images, 1, -1).copy()
    state = nk.build(built)[0](0, last)
    for task, rows in ((inference, 1), (inference, batch), (training, batch)):
        contestants = {
            "models.resnet": task(built, state, last[:rows]),
            "from_torch": task(*imported, images[:rows]),
        }
        compare(f"{task.__name__}, batch of {rows}", in_turns(contestants, calls=batch // rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SIZES))
    parser.add_argument("--batch", type=int, default=8)
    args = parser.parse_args()
    print(machine())
    for name in args.names:
        measure(name, args.batch)
