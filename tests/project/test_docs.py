"""The examples in the README, the manual and the docstrings run, and print what they show."""

import doctest
import importlib.util
import pkgutil
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit.functional.arrays import lenient
from tests.support import ROOT

# A block of Python and, if one follows at once, the block of text that it prints.
EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
NO_TORCH = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
MARKS = {
    "from_pretrained(": [pytest.mark.download],
    "models.pipeline(": [pytest.mark.download],
    "import torch": [pytest.mark.extras, NO_TORCH],
}
PAGES = [
    pytest.param(path, id=path.name, marks=[m for key in MARKS if key in text for m in MARKS[key]])
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if EXAMPLE.search(text := path.read_text())
]
DOCSTRINGS = [
    test
    for module in pkgutil.walk_packages(nk.__path__, "nnkit.")
    for test in doctest.DocTestFinder().find(importlib.import_module(module.name))
    if test.examples
]
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def _as_a_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with lenient():
        yield


@pytest.mark.parametrize("page", PAGES)
def test_a_page(page, capsys):
    names = {"__name__": "page"}
    for code, shown in EXAMPLE.findall(page.read_text()):
        exec(compile(code, page.name, "exec"), names)
        printed = capsys.readouterr().out
        assert not shown or doctest.OutputChecker().check_output(shown, printed, FLAGS), printed


@pytest.mark.parametrize("test", DOCSTRINGS, ids=lambda test: test.name)
def test_a_docstring(test):
    test.globs = {"nk": nk, "F": nk.functional, "jax": jax, "jnp": jnp, "np": np, "optax": optax}
    assert not doctest.DocTestRunner(optionflags=FLAGS).run(test).failed


def test_the_messages_that_the_manual_quotes_exist():
    source = "".join(path.read_text() for path in ROOT.glob("nnkit/**/*.py"))
    source = re.sub(r'"\n *f?"', "", source)  # a message may go on in the next line
    cells = re.findall(r'^\| (".*?) \|', (ROOT / "docs/errors.md").read_text(), re.MULTILINE)
    quoted = re.findall(r'"(.*?)"', "".join(cells))
    assert quoted and [words for words in quoted if words not in source] == []


def test_the_reference_has_every_public_name():
    text = "".join(path.read_text() for path in ROOT.glob("docs/reference/*.md"))
    assert sorted(re.findall(r"^::: nnkit\.(\w+)$", text, re.MULTILINE)) == sorted(nk.__all__)


def test_the_reference_lists_each_function_that_has_the_name_of_its_file():
    """mkdocstrings takes such a name for the module, and leaves it out of the package's page."""
    for package in (nk.callbacks, nk.functional, nk.initializers, nk.losses, nk.metrics, nk.models):
        page = ROOT / "docs/reference" / f"{package.__name__.removeprefix('nnkit.')}.md"
        for name in package.__all__:
            if f"{package.__name__}.{name}" in sys.modules:
                assert f"::: {getattr(package, name).__module__}.{name}\n" in page.read_text()
