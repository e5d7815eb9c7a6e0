"""Each recipe runs for a few steps, with the public API alone."""

import ast
import gzip
import re
import runpy
import sys

import numpy as np
import pytest

from nnkit.functional.arrays import lenient
from tests.support import ROOT, labels, python

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RECIPES = sorted((ROOT / "examples").glob("*.py"))


def printed(name, capsys, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    with lenient():
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    return capsys.readouterr().out.splitlines()[-1]


def first_figure(line):
    return float(re.search(r": (\d[\d.e+-]*)", line)[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "length", "low", "high"),
    [
        ("contrastive", "--epochs=20", 3, 100),
        ("diffusion", "--epochs=10", 30, 100),
        ("distillation", "--steps=80", 30, 100),
        ("graph_network", "--epochs=2", 30, 100),
        ("physics_informed", "--epochs=30", 0, 1),
        ("pretraining", "--steps=30", 2, 5),
        ("table", "--epochs=10", 80, 100),
        ("vae", "--epochs=5", 15, 35),
    ],
)
def test_a_recipe_starts_to_learn(name, length, low, high, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert low < first_figure(printed(name, capsys, monkeypatch, length)) < high
    assert (tmp_path / "digits.png").exists() == (name == "diffusion")


@pytest.mark.slow
def test_the_image_classifier_tells_dark_from_bright(tmp_path, capsys, monkeypatch):
    classes = labels(2, 256).astype(np.uint8)
    pixels = np.repeat(200 * classes, 28 * 28)
    for part in ("train", "t10k"):
        files = {
            "images-idx3": bytes(16) + pixels.tobytes(),
            "labels-idx1": bytes(8) + classes.tobytes(),
        }
        for kind, content in files.items():
            (tmp_path / f"{part}-{kind}-ubyte.gz").write_bytes(gzip.compress(content))
    line = printed("image_classifier", capsys, monkeypatch, "--epochs", 5, "--data", tmp_path)
    assert first_figure(line) == 100


@pytest.mark.slow
def test_the_gan_resumes_bit_for_bit():
    assert python("-m", "examples.gan", "--epochs", 2).endswith("bit for bit: True\n")


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_is_listed_and_imports_nothing_internal(path):
    assert f"`{path.name}`" in (ROOT / "docs/recipes.md").read_text()
    imports = [
        n
        for n in ast.walk(ast.parse(path.read_text()))
        if isinstance(n, ast.Import | ast.ImportFrom)
    ]
    lines = {line for line in map(ast.unparse, imports) if "nnkit" in line}
    assert lines - {"from nnkit.sklearn import Classifier"} == {"import nnkit as nk"}
