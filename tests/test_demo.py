"""The demo learns the digits. CI runs this on the wheel."""

import re
import runpy
import sys

import pytest


@pytest.mark.slow
def test_the_demo_reaches_95_percent(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "nnkit.demo", raising=False)  # as under `python -m`
    runpy.run_module("nnkit.demo", run_name="__main__")
    printed = capsys.readouterr().out
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", printed)[1]) >= 95
    assert printed.count("predicted") == 5
