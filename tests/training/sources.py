"""The kinds of data on which a run by steps must resume."""

import itertools

import grain
import numpy as np

import nnkit as nk
from tests.training.runs import DATA

BATCHES = [tuple(a[start : start + 15] for a in DATA) for start in range(0, 75, 15)]


class Stateful:
    """Endless, and random."""

    def __init__(self):
        self.count = 0

    def __iter__(self):
        while True:
            self.count += 1
            yield BATCHES[np.random.default_rng(self.count).integers(5)]

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Shuffled:
    """As a loader with a distributed sampler, it repeats its order unless it is told the epoch."""

    def __init__(self):
        self.sampler = self
        self.epochs = []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def __iter__(self):
        return (BATCHES[n] for n in np.random.default_rng(self.epochs[-1]).permutation(5))


def endless_grain():
    return grain.MapDataset.source(list(zip(*DATA, strict=True))).shuffle(0).repeat().batch(15)


SOURCES = {
    "arrays": lambda: DATA,
    "list": lambda: BATCHES,
    "generator": lambda: (BATCHES[n % 5] for n in itertools.count()),
    "grain": endless_grain,
    "grain's iterator": lambda: iter(endless_grain().to_iter_dataset()),
    "state_dict": Stateful,
    "set_epoch": Shuffled,
}


def unequal_rows():
    rows = [[number % 8] * (2 + number % 11) for number in range(75)]
    model = nk.input("ids", (None, None)) >> nk.embedding(8, 4) >> nk.dropout(0.3) >> nk.dense(8)
    return {"model": model, "data": (rows, rows), "validation": 0.2}


# The options of each run that `kills.py` kills.
KILLED = {
    name: lambda name=name: {"data": SOURCES[name]()} for name in ("arrays", "grain", "state_dict")
}
KILLED["rows"] = unequal_rows
