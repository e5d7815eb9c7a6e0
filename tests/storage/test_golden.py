"""Files of format 1 open in every version, with the same names and outputs.

`python -m tests.storage.test_golden` adds files for new rows of the layer table. It changes no old one.
"""

import re

import jax
import numpy as np
import pytest
from safetensors import safe_open

import nnkit as nk
from nnkit.graph.definitions import DEFINITIONS
from nnkit.interop.operations import OPERATIONS
from tests.layers.table import HOLD_CODE, TABLE, case
from tests.support import ROOT, close, normal, random_state

FOLDER = ROOT / "tests" / "golden" / "format-1"
SAVED = [name for name in TABLE if name not in HOLD_CODE]


@pytest.mark.parametrize("name", SAVED)
def test_a_golden_file_gives_its_outputs(name):
    model, state = nk.load(FOLDER / f"{name}.safetensors")
    with np.load(FOLDER / f"{name}.npz") as saved:
        x = {key: a for key, a in saved.items() if key.startswith("x")}
        outputs = [a for key, a in saved.items() if key not in x]
    for loaded_or_new in (model, case(name)[0]):
        close(jax.tree.leaves(nk.build(loaded_or_new)[1](state, x)), outputs)


def test_the_golden_files_cover_every_kind():
    paths = [FOLDER / f"{name}.safetensors" for name in SAVED]
    paths += FOLDER.with_name("families").glob("*.safetensors")
    paths.append(FOLDER.with_name("imported.safetensors"))
    covered = set()
    for path in paths:  # a kind is a step, or an option of one, as an activation is
        with safe_open(path, "numpy") as file:
            covered.update(re.findall(r'"kind":"(.+?)"', file.metadata()["nnkit.description"]))
    ours = {kind for kind in DEFINITIONS if kind.startswith("nnkit.")}
    assert ours - covered == {f"nnkit.{name}" for name in (*HOLD_CODE, "hook")}


def test_every_operation_that_an_imported_model_may_name_is_kept():
    assert sorted(OPERATIONS) == FOLDER.with_name("operations.txt").read_text().split()


def test_a_golden_file_of_an_imported_model_gives_what_its_module_did():
    model, state = nk.load(FOLDER.with_name("imported.safetensors"))
    with np.load(FOLDER.with_name("imported.npz")) as saved:
        close(nk.build(model)[1](state, saved["x"]), saved["y"])


def test_a_golden_file_with_lora_and_int8():
    model, state = nk.load(FOLDER / "adapted.safetensors")
    adapter, x = state.params["dense_0"], normal(3, 4)
    frozen, small = state.frozen["dense_0"], state.buffers["dense_1"]
    kernel = frozen["kernel"] + 3 / 2 * adapter["kernel_lora_down"] @ adapter["kernel_lora_up"]
    expected = (x @ kernel) @ (
        np.float32(small["kernel"]) * np.reshape(small["kernel_step"], (1, -1))
    )
    close(nk.build(model)[1](state, x), expected)


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in SAVED:
        if not (FOLDER / f"{name}.npz").exists():
            model, x = case(name)
            state = random_state(model)
            nk.save(FOLDER / f"{name}.safetensors", model, state)
            np.savez(FOLDER / f"{name}.npz", *jax.tree.leaves(nk.build(model)[1](state, x)), **x)
