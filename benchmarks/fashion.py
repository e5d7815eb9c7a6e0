"""The convnet on Fashion-MNIST (Xiao, Rasul and Vollgraf) for five epochs, beside Keras.

The data is Debian's package dataset-fashion-mnist, or a folder given as the argument.
"""

import gzip
import sys
import time
from pathlib import Path

import numpy as np
import optax

import nnkit as nk
from benchmarks import with_keras, with_nnkit
from benchmarks.timing import machine


def read(folder, part):
    images = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28, 1)
    return pixels / np.float32(255), np.frombuffer(labels, np.uint8, offset=8)


def ours(train, test):
    model, options = with_nnkit.convnet(), {"loss": "cross_entropy", "batch_size": 128}
    run = nk.fit(model, train, optimizer=optax.adam(1e-3), epochs=5, progress=False, **options)
    return nk.evaluate(model, run.state, test, metrics=["accuracy"], **options)["accuracy"]


def peer(train, test):
    model = with_keras.compiled(with_keras.convnet(), metrics=["accuracy"])
    model.fit(*train, batch_size=128, epochs=5, verbose=0)
    return model.evaluate(*test, batch_size=128, verbose=0)[1]


if __name__ == "__main__":
    folder = Path(sys.argv[1] if sys.argv[1:] else "/usr/share/datasets/fashion-mnist")
    data = read(folder, "train"), read(folder, "t10k")
    print(machine())
    for name, function in (("nnkit", ours), ("Keras", peer)):
        start = time.perf_counter()
        print(f"{name}: {function(*data):.1%} in {time.perf_counter() - start:.0f} s", flush=True)
