"""PyTorch's private names are used in `torch_api.py` alone, and its range of versions is stated."""

import ast
import re
import tomllib

import pytest

from tests.support import ROOT

FILES = [p for p in sorted((ROOT / "nnkit" / "interop").rglob("*.py")) if p.name != "torch_api.py"]
PYTHONS = {"_asdict", "_fields", "_replace", "_getframe"}
SUFFIXES = {"_as", "_proj_weight", "_reverse"}  # of public names


def private_names(source):
    """Those among attributes of anything but `self`, among imports, and in strings for `getattr`."""
    paths = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            paths.append(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths += [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
            paths.append(str(node.value))
    parts = {part for path in paths for part in path.split(".")}
    return {part for part in parts if re.match("_[a-zA-Z]", part)} - PYTHONS - SUFFIXES


@pytest.mark.parametrize(
    "source",
    ["torch._C.x", "node.target._schema", "getattr(m, '_u')", "from torch._decomp import table"],
)
def test_a_private_name_is_found(source):
    assert private_names(source)


def test_no_other_file_has_a_private_name():
    assert FILES
    assert {p.name: found for p in FILES if (found := private_names(p.read_text()))} == {}


def test_the_manual_gives_the_range_of_the_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (requirement,) = project["optional-dependencies"]["torch"]
    assert re.fullmatch(r"torch>=[\d.]+,<[\d.]+", requirement)
    assert f"`{requirement}`" in (ROOT / "docs" / "pytorch.md").read_text()
