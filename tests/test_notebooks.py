"""The notebooks run to their ends. Each asserts that its model has learnt."""

import re

import nbclient
import nbformat
import pytest

from tests.support import ROOT


def marks(path):
    return [pytest.mark.slow] + [pytest.mark.download] * ("from_pretrained(" in path.read_text())


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=marks(path))
        for path in sorted(ROOT.glob("notebooks/*.ipynb"))
    ],
)
def test_a_notebook(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "Clear the outputs first."
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    for cell in notebook.cells:
        if "raises-exception" in cell.metadata.get("tags", ()):
            assert re.search(r"Layer .*Cell In\[2\]:\d|debug=True", cell.outputs[-1]["evalue"])
