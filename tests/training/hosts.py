"""One of two processes that each read their own part of the data. `test_sharding.py` starts them."""

import argparse
import json
import signal
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from jax.experimental.multihost_utils import process_allgather

import nnkit as nk
from tests.training.runs import DATA, MODEL, at_step, sending

IDS, MASK = nk.input("ids", (None, None)), nk.input("mask", (None, None), optional=True)
TAGGER = IDS >> nk.embedding(8, 4) >> nk.attention(1).using(mask=MASK) >> nk.dense(8)
ROWS = [[n % 8] * (2 + n % 5) + [1] for n in range(12)]


def part(start, stop):
    return tuple(a[start:stop] for a in DATA)


# For each, the model, each process's data, and the batches of one process.
CASES = {
    "arrays": (
        MODEL,
        [part(0, 20), part(20, 31)],
        [[(0, 8), (20, 28)], [(8, 16), (28, 31)], [(16, 20)]],
    ),
    "batches": (
        MODEL,
        [[part(0, 3), part(3, 7)], [part(20, 28), part(28, 32), part(32, 37)]],
        [[(0, 3), (20, 28)], [(3, 7), (28, 32)], [(32, 37)]],
    ),
    "rows": (TAGGER, [(ROWS[:8],) * 2, ([ROWS[0]] * 3,) * 2], None),
}


def joined(name):
    if name == "rows":
        return [(ROWS[:8] + [ROWS[0]] * 3,) * 2]
    batches = [[part(*span) for span in spans] for spans in CASES[name][2]]
    return [tuple(map(np.concatenate, zip(*parts, strict=True))) for parts in batches]


def run(name, data, **options):
    return nk.fit(
        CASES[name][0],
        data,
        loss="cross_entropy",
        metrics=["accuracy"],
        optimizer=optax.sgd(0.1, 0.9),
        validation=data,
        batch_size=16,
        shuffle=False,
        progress=False,
        **{"steps": 5} | options,
    )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    for option in ("--port", "--process", "--stop-at"):
        parser.add_argument(option, type=int)
    given = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{given.port}"
    jax.distributed.initialize(address, 2, given.process, coordinator_bind_address=address)
    shared = {"sharding": "fsdp", "per_host": True}
    for name, (_, parts, _) in CASES.items():
        data, options = parts[given.process], dict(shared)
        if name == "batches":
            options |= {"checkpoint_dir": given.folder / f"{name}.run", "resume": True}
            best = nk.callbacks.keep_best(given.folder / "best")
            with suppress(SystemExit):
                run(name, data, callbacks=[best, at_step(4, sending(signal.SIGTERM))], **options)
        result = run(name, data, **options)
        state = process_allgather(result.state, tiled=True)
        if not given.process:
            nk.save_weights(given.folder / name, state)
            (given.folder / f"{name}.json").write_text(json.dumps(result.history))

    # A label out of range in one process ends both.
    x, y = part(0, 3)
    with pytest.raises(nk.NNKitError, match="Label" if given.process else "Process 1 failed"):
        nk.fit(
            MODEL,
            [(x, y), (x, y + 99 * given.process)],
            loss="cross_entropy",
            optimizer=optax.sgd(0.1),
            **shared,
        )
    with pytest.raises(nk.NNKitError, match="spread over several processes"):
        nk.save_weights(given.folder / "half", result.state)


if __name__ == "__main__":
    main()
