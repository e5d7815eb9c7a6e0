"""Comparing a training step under `optimize=True` with the plain one."""

import re
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit.compiler import caching
from nnkit.compiler.passes import logits, loops
from nnkit.compiler.sharding import Placement
from nnkit.training.objective import fused_head, supervised
from tests.compiler.random_graphs import WIDTH
from tests.support import KEY, close, labels, normal, random_state

X = nk.input("x", (None, 4, WIDTH))
WHOLE = nk.fn(lambda x: x[::-1][::-1])  # keeps a batch from being sliced
IDS = nk.input("x") >> nk.embedding(9, 3) >> WHOLE
DATA = normal(7, 4, WIDTH, dtype=np.float64), labels(WIDTH, 7, 4), labels(3, 7, 4)


@pytest.fixture(autouse=True)
def eager_to_rewrite(monkeypatch, x64):
    """Make every rewrite of a step apply at small sizes, on any platform."""
    monkeypatch.setattr(loops, "FEWEST_ITERATIONS", 2)
    monkeypatch.setattr(supervised, "rows_in_cache", lambda *_: 3)
    monkeypatch.setattr(Placement, "platform", lambda *_: "cpu")
    monkeypatch.setattr(logits, "FEWEST_CLASSES", 2)
    monkeypatch.setattr(fused_head, "CHUNK_LOGITS", {"cpu": 20, "accelerator": 20})
    caching.clear()
    yield
    caching.clear()


def traced_step(model, optimize, data=DATA, state=None, **options):
    options = {"loss": "cross_entropy", "metrics": ["accuracy"], **options}
    init, step = nk.train_step(model, optimizer=optax.sgd(1), optimize=optimize, **options)
    start = state or random_state(model, data[0], dtype=np.float64)
    blank = jax.eval_shape(lambda: init(0, data[0], start=start))
    first = replace(blank, model_state=start, key=KEY, step=np.int32(0), lr_scale=np.float32(1))
    arguments = first, *data
    return jax.jit(step).trace(*arguments), arguments


def added_loops(model, tolerance=1e-9, **options):
    """How many loops the rewrites add to a step. If they change it, it must give the same."""
    (fast, arguments), (plain, _) = (traced_step(model, flag, **options) for flag in (True, False))
    programs = [re.sub("0x[0-9a-f]+", "", str(traced.jaxpr)) for traced in (fast, plain)]
    if programs[0] != programs[1]:
        results = [traced.lower().compile()(*arguments) for traced in (fast, plain)]
        close(*((state.model_state, logs) for state, logs in results), tolerance)
    return programs[0].count(" scan[") - programs[1].count(" scan[")
