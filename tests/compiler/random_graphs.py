"""Random models with nested combinators, each with a plain evaluation of itself.

A `Part` maps `(batch, time, WIDTH)` to the same shape. Its `plain` uses no part of the compiler:
it counts names and threads statistics itself, by the documented rules.
"""

import random
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

import nnkit as nk

WIDTH = 4


@dataclass
class Walk:
    weights: dict
    buffers: dict
    updating: Any  # whether the batch norm of a name uses and keeps the batch's statistics
    prefix: str = ""
    counts: Counter = field(default_factory=Counter)

    def name(self, kind):
        self.counts[self.prefix, kind] += 1
        return f"{self.prefix}{kind}_{self.counts[self.prefix, kind] - 1}"

    def within(self, scope):
        return replace(self, prefix=f"{scope}/")


class Part(NamedTuple):
    fragment: Any
    plain: Any


def _dense(walk, x):
    leaves = walk.weights[walk.name("dense")]
    return x @ leaves["kernel"] + leaves["bias"]


def _batch_norm(walk, x):
    name = walk.name("batch_norm")
    mean, var = walk.buffers[name]["mean"], walk.buffers[name]["var"]
    if walk.updating(name):
        rows = x.reshape(-1, WIDTH)
        new = {
            "mean": 0.9 * mean + 0.1 * rows.mean(0),
            "var": 0.9 * var + 0.1 * rows.var(0, ddof=1),
        }
        walk.buffers[name], mean, var = new, rows.mean(0), rows.var(0)
    return (x - mean) / np.sqrt(var + 1e-5) * walk.weights[name]["scale"] + walk.weights[name][
        "bias"
    ]


DENSE = Part(nk.dense(WIDTH), _dense)
TANH = Part(nk.tanh(), lambda _, x: np.tanh(x))
BATCH_NORM = Part(nk.batch_norm(), _batch_norm)
DROPOUT = Part(nk.dropout(0.3), lambda _, x: x)


def _chain(a, b):
    return Part(lambda x: x >> a.fragment >> b.fragment, lambda w, x: b.plain(w, a.plain(w, x)))


def _product(a, b):
    return Part(
        lambda x: nk.multiply(x >> a.fragment, x >> b.fragment) >> nk.tanh(),
        lambda w, x: np.tanh(a.plain(w, x) * b.plain(w, x)),
    )


def _residual(a, _):
    return Part(nk.residual(a.fragment), lambda w, x: x + a.plain(w, x))


def _block(a, _):
    return Part(nk.block(a.fragment), lambda w, x: a.plain(w.within(w.name("block")), x))


def _remat(a, _):
    return Part(nk.remat(a.fragment), a.plain)


def _repeat(a, _):
    def plain(walk, x):
        name = walk.name("repeat")
        for index in range(2):
            x = a.plain(walk.within(f"{name}/{index}"), x)
        return x

    return Part(nk.repeat(2, a.fragment), plain)


def _shared(a, _):
    def twice(x):
        both = nk.shared(a.fragment)
        return x >> both >> both

    def plain(walk, x):
        again = replace(walk, counts=walk.counts.copy())
        return a.plain(again, a.plain(walk, x))

    return Part(twice, plain)


def _scan(a, _):
    def plain(walk, xs):
        inner, state, states = walk.within(walk.name("scan")), 0, []
        for x in xs.swapaxes(0, 1):
            state = a.plain(replace(inner, counts=Counter()), (state + x)[:, None])[:, 0]
            states.append(state)
        return np.stack(states, 1)

    def cell(state, x):
        return (nk.add(state, x)[:, None] >> a.fragment)[:, 0]

    return Part(nk.scan(cell), plain)


def _cond(a, b):
    return Part(
        nk.cond(nk.constant(False), a.fragment, b.fragment),
        lambda w, x: b.plain(w.within(f"{w.name('cond')}/false"), x),
    )


COMBINATORS = [_chain, _chain, _product, _residual, _block, _remat, _repeat, _shared, _scan, _cond]


def draw(seed, leaves=(DENSE, TANH, BATCH_NORM), depth=3, combinators=COMBINATORS):
    """A model over the input "x", and its plain evaluation."""
    rng = random.Random(seed)

    def part(depth):
        if depth == 0:
            return _chain(DENSE, rng.choice(leaves))
        return rng.choice(combinators)(part(depth - 1), part(rng.randrange(depth)))

    whole = part(depth)
    return nk.input("x", (None, None, WIDTH)) >> whole.fragment, whole.plain
