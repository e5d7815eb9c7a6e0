"""The package installs in other environments than the one it is developed in."""

import ast
import os
import shutil
import subprocess
import sys
import tomllib

import pytest

import nnkit as nk
from tests.support import ROOT

POSIX_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "termios", "tty"}
POSIX_NAMES = {"fork", "getuid", "killpg", "pread", "sched_getaffinity", "SIGALRM", "SIGKILL"}
needs_make = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


def posix_only(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from POSIX_MODULES & {alias.name for alias in node.names}
        if isinstance(node, ast.ImportFrom):
            yield from POSIX_MODULES & {node.module}
        if isinstance(node, ast.Attribute):
            yield from POSIX_NAMES & {node.attr}


def test_no_source_needs_posix():
    assert list(posix_only("def f():\n import fcntl\n os.fork()")) == ["fcntl", "fork"]
    sources = (ROOT / "nnkit").rglob("*.py")
    assert [(path, name) for path in sources for name in posix_only(path.read_text())] == []


def test_the_version_has_one_source():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert settings["tool"]["setuptools"]["dynamic"]["version"] == {"attr": "nnkit.__version__"}
    assert all(part.isdigit() for part in nk.__version__.split("."))


def test_no_extra_is_imported_before_it_is_used():
    extras = "{'onnx', 'sklearn', 'torch', 'transformers'} & set(sys.modules)"
    code = f"import sys, nnkit; print({extras}); nnkit.sklearn.Classifier; print({extras})"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["set()", "{'sklearn'}"]


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def make(folder, *arguments):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    environment = {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(
        ["make", *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )


@needs_make
@pytest.mark.parametrize("place", ["bin/python3", ".venv/bin/python"])
def test_make_refuses_an_old_python(place, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 10, 0)")
    script(tmp_path / place, f'PYTHONPATH={tmp_path} exec {sys.executable} "$@"')
    done = make(tmp_path, "demo")
    assert done.returncode and "needs Python 3.11 or later" in done.stderr
    assert (tmp_path / ".venv").exists() == place.startswith(".venv")


@needs_make
def test_make_leaves_no_half_made_environment(tmp_path):
    script(tmp_path / "bin/python3", 'if [ "$2" = venv ]; then mkdir -p "$3/bin"; exit 1; fi')
    assert make(tmp_path, "test").returncode and not (tmp_path / ".venv").exists()


@needs_make
def test_make_installs_with_uv_where_there_is_no_pip(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / ".venv"], check=True)
    script(tmp_path / "bin/uv", 'echo "$@" > asked')
    assert make(tmp_path, ".venv/.extra-demo").returncode == 0
    asked = (tmp_path / "asked").read_text()
    assert asked == "pip install --python .venv/bin/python --quiet --editable .[demo]\n"
