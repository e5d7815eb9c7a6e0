"""A module that comes in from PyTorch goes out as ONNX, and still gives the module's results."""

import jax
import pytest
import torch

import nnkit as nk
from tests.export.exports import exported
from tests.interop.peers.imports import arrays, shaken
from tests.interop.peers.test_rules import CASES
from tests.support import close, normal, swept


@pytest.mark.filterwarnings("ignore:In ONNX no two values share a name")
@pytest.mark.parametrize("name", swept(CASES, ["shared"]))
def test_an_imported_module_exports(name, tmp_path):
    module, *given = CASES[name]
    inputs = [normal(*x, seed=i) if isinstance(x, tuple) else x for i, x in enumerate(given)]
    module = shaken(module).eval()
    model, state = nk.from_torch(module, tuple(map(torch.tensor, inputs)))
    run = exported(tmp_path, model, state)
    names = module.forward.__code__.co_varnames[1:]
    rows = [x[1:] for x in inputs]
    narrow = [x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for x in rows]
    x = {name: array for name, array in zip(names, narrow, strict=False) if name in run.shapes}
    expected = jax.tree.leaves(arrays(module(*map(torch.tensor, rows))))
    close(run(x), expected, 2e-4)
