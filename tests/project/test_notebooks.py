"""The notebooks run to their ends. Each asserts that its model has learnt.

They are stored with their outputs, which `python -m tests.project.test_notebooks` makes anew.
"""

import os
import re
import tempfile

import nbclient
import nbformat
import pytest

from tests.support import ROOT

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def marks(path):
    return [pytest.mark.slow] + [pytest.mark.download] * ("from_pretrained(" in path.read_text())


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_as_one_run_left_it(path):
    cells = code_cells(nbformat.read(path, as_version=4))
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any(cell.outputs for cell in cells)
    assert not re.search(r"site-packages|/(tmp|home|root|Users)/\w+/", path.read_text())


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, id=path.stem, marks=marks(path)) for path in NOTEBOOKS],
)
def test_a_notebook(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTHONWARNINGS", "error::UserWarning")
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    for cell in notebook.cells:
        if "raises-exception" in cell.metadata.get("tags", ()):
            assert re.search(r"Layer .*Cell In\[2\]:\d|debug=True", cell.outputs[-1]["evalue"])


def store(path):
    """Run a notebook, and keep its outputs without what tells of the machine."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        nbclient.execute(notebook, cwd=folder, timeout=600, record_timing=False)
    notebook.metadata.pop("widgets", None)
    for cell in code_cells(notebook):
        for output in cell.outputs:
            if output.output_type == "error":
                output.traceback = [f"{output.ename}: {output.evalue}"]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    os.environ |= {"PYTHONPATH": str(ROOT), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    for path in NOTEBOOKS:
        store(path)
