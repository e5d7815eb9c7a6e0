"""A training step on a table of a million rows: `sparse=True` beside PyTorch's `SparseAdam`.

python -m benchmarks.tables

A round is one epoch, and each of its batches reads other rows. That of `fit` is a whole call.
"""

import importlib.util
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import numpy as np

from benchmarks.timing import PAGES_KEPT, Timing, compare, machine, seconds

ROWS, FEATURES, BATCH, STEPS, ROUNDS = 1_000_000, 64, 1024, 1000, 5
RNG = np.random.default_rng(0)
X = RNG.integers(ROWS, size=(STEPS, BATCH, 2), dtype=np.int32)
Y = RNG.integers(5, size=(STEPS, BATCH), dtype=np.int32)


def with_nnkit(fit):
    import jax
    import optax

    import nnkit as nk

    vectors = nk.input("x", (None, 2), "int32") >> nk.embedding(ROWS, FEATURES, sparse=True)
    model = vectors >> nk.flatten() >> nk.dense(256) >> nk.relu() >> nk.dense(5)
    options = {"loss": "cross_entropy", "optimizer": optax.adam(1e-3)}
    if fit:
        data = X.reshape(-1, 2), Y.ravel()
        options |= {"state": nk.build(model)[0](0), "batch_size": BATCH, "progress": False}
        while True:
            jax.block_until_ready(nk.fit(model, data, **options).state)
            yield
    init, step = nk.train_step(model, donate=True, **options)
    state, batches = init(0), jax.device_put(list(zip(X, Y, strict=True)))
    while True:
        for x, y in batches:
            state, _ = step(state, x, y)
        jax.block_until_ready(state)
        yield


def with_torch():
    import torch
    from torch import nn

    table = nn.Embedding(ROWS, FEATURES, sparse=True)
    head = nn.Sequential(
        nn.Flatten(), nn.Linear(2 * FEATURES, 256), nn.ReLU(True), nn.Linear(256, 5)
    )
    optimizers = (
        torch.optim.SparseAdam(table.parameters(), 1e-3),
        torch.optim.Adam(head.parameters(), 1e-3, fused=True),
    )
    batches = list(zip(torch.tensor(X).long(), torch.tensor(Y).long(), strict=True))
    while True:
        for x, y in batches:
            nn.functional.cross_entropy(head(table(x)), y).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        yield


def start(contestant, *arguments):
    global epochs
    epochs = contestant(*arguments)
    next(epochs)


def step_seconds():
    time.sleep(0.1)  # for the threads of the contestant before to stop spinning
    return seconds(epochs.__next__) / STEPS


def process(environment, *contestant):
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with patch.dict(os.environ, environment):
        pool.submit(start, *contestant).result()
    return pool


if __name__ == "__main__":
    pools = {"nnkit": process({}, with_nnkit, False), "nnkit fit": process({}, with_nnkit, True)}
    if importlib.util.find_spec("torch"):
        pools["PyTorch"] = process({}, with_torch)
        pools["PyTorch, pages kept"] = process(PAGES_KEPT, with_torch)
    rounds = [
        [pool.submit(step_seconds).result() for pool in pools.values()] for _ in range(ROUNDS)
    ]
    timings = map(Timing.of, zip(*rounds, strict=True))
    compare(machine(), dict(zip(pools, timings, strict=True)))
