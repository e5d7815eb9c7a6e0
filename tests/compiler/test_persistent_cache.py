"""With JAX's persistent cache, a second process compiles nothing."""

import json

import pytest

from tests.support import python

PROGRAM = """
import collections, json, sys
import jax, numpy as np, optax

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = collections.Counter()
jax.monitoring.register_event_listener(lambda event, **_: events.update([event.split("/")[-1]]))
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: events.update([event.split("/")[-1]])
)

import nnkit as nk

model = nk.input("ids", (None, None)) >> nk.embedding(5, 4) >> nk.repeat(4, nk.gru(4)) >> nk.dense(5)
ids = np.arange(24).reshape(6, 4) % 5
init, predict = nk.build(model)
options = {"loss": "cross_entropy", "optimizer": optax.sgd(0.1), "progress": False}
state = nk.fit(model, (ids, ids), state=init(0), **options).state
results = [predict(state, ids).tolist(), nk.models.generate(model, state, [1, 2], 3).tolist()]
print(json.dumps([events, results]))
"""


@pytest.mark.slow
def test_a_second_process_compiles_nothing(tmp_path):
    first, results = json.loads(python("-c", PROGRAM, tmp_path))
    second, again = json.loads(python("-c", PROGRAM, tmp_path))
    assert first["cache_misses"] >= 5
    assert "cache_misses" not in second
    assert second["cache_hits"] == second["backend_compile_duration"] >= first["cache_misses"]
    assert again == results
