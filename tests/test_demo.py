"""The demo learns the digits."""

import re

from tests.support import python


def test_the_demo_reaches_95_percent():
    printed = python("-m", "nnkit.demo")
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", printed)[1]) >= 95
    assert printed.count("predicted") == 5
