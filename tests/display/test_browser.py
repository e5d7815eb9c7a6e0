"""In JupyterLab, in both themes, a summary and a diagram render, and layer names stay text."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import nbclient
import nbformat
import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.extras]
NAMES = ["<b>a</b>", "[red]", 'a"]-->b', "=1+1"]
CELLS = [
    f"import nnkit as nk\nmodel = nk.input('x', (None, 4))\nfor name in {NAMES}:\n"
    "    model = model >> nk.dense(50, name=name)\nmodel",
    "nk.summary(model)",
]
QUIET = "gpu quic background-networking component-update sync"


@contextmanager
def jupyterlab(folder):
    """Serves a folder on loopback, and gives a function that opens a notebook in a theme."""
    from playwright.sync_api import sync_playwright

    homes = {f"JUPYTER_{part}_DIR": str(folder / ".home") for part in ("RUNTIME", "CONFIG", "DATA")}
    options = (
        "--no-browser --allow-root --ip=127.0.0.1 --expose-app-in-browser --LabApp.news_url=None "
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate "
        "--LabApp.extension_manager=readonly"
    )
    command = [sys.executable, "-m", "jupyterlab", *options.split()]
    with subprocess.Popen(command, cwd=folder, env=os.environ | homes) as server:
        try:
            while not list(folder.glob(".home/jpserver-*-open.html")):
                assert server.poll() is None
                time.sleep(0.2)
            address = json.loads(next(folder.glob(".home/jpserver-*.json")).read_text())
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(
                    executable_path=shutil.which("chromium"),
                    args=[f"--disable-{feature}" for feature in QUIET.split()],
                )

                def show(name, theme, height=1400):
                    page = browser.new_page(viewport={"width": 1200, "height": height})
                    page.set_default_timeout(120_000)
                    page.goto(f"{address['url']}doc/tree/{name}?token={address['token']}")
                    page.wait_for_selector(".jp-OutputArea-output")
                    page.evaluate(
                        "theme => jupyterapp.commands.execute('apputils:change-theme', {theme})",
                        f"JupyterLab {theme}",
                    )
                    page.wait_for_selector(
                        f"[data-jp-theme-name='JupyterLab {theme}'] .jp-Notebook"
                    )
                    return page

                yield show
        finally:
            server.terminate()


def test_a_summary_and_a_diagram_render(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in CELLS])
    nbformat.write(nbclient.execute(notebook), tmp_path / "model.ipynb")
    with jupyterlab(tmp_path) as show:
        for theme in ("Light", "Dark"):
            page = show("model.ipynb", theme)
            table = page.wait_for_selector(".jp-OutputArea-output table").inner_text()
            picture = page.wait_for_selector(".jp-RenderedMermaid img")
            drawn = picture.evaluate(
                """async image => new DOMParser()
                .parseFromString(await (await fetch(image.src)).text(), "image/svg+xml")
                .documentElement.textContent"""
            )
            assert picture.bounding_box()["height"] > 200
            assert "2,550" in table and "(None, 50)" in drawn
            assert [name for name in NAMES if name not in table or name not in drawn] == []
