"""Saving and loading beside bare safetensors, both flushed to the disk."""

import tempfile
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

import nnkit as nk
from benchmarks.timing import compare, extra_memory, in_turns, machine
from nnkit.compiler.state import flat
from nnkit.storage.container import flush


def measure(folder, layers):
    model = nk.input("x", (None, 2500)) >> nk.repeat(layers, nk.dense(2500))
    state = jax.block_until_ready(nk.build(model)[0](0))
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    ours, bare = folder / "ours", folder / "bare"

    def save_bare():
        safetensors.numpy.save_file(jax.tree.map(np.asarray, flat(state.params)), bare)
        flush(bare)
        flush(folder)

    saving = {"safetensors": save_bare, "nnkit": lambda: nk.save(ours, model, state)}
    loading = {
        "safetensors": lambda: safetensors.numpy.load_file(bare),
        "nnkit": lambda: jax.block_until_ready(nk.load(ours)[1]),
    }
    for action, contestants in (("saving", saving), ("loading", loading)):
        compare(f"{action} {size / 1e6:.0f} MB", in_turns(contestants, rounds=11))
        for name, function in contestants.items():
            print(f"  {name} holds {extra_memory(function) / size:.2f} more copies at its peak")


if __name__ == "__main__":
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        for layers in (4, 40):
            measure(Path(folder), layers)
