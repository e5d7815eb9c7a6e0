"""`python -m tests.training.kills [COUNT]` kills runs with SIGKILL, resumes them, and compares the results.

Every other kill waits until a checkpoint is half written.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import ROOT, same
from tests.training import runs


def start(folder):
    command = [sys.executable, "-m", "tests.training.runs", folder, "--epochs", "60"]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE)


def finish(folder):
    with start(folder) as child:
        child.stdout.read()
    assert child.returncode == 0
    return runs.result(folder)


def kill(folder, rng, while_saving):
    """Whether the kill cut a save short."""
    with start(folder) as child:
        for _ in range(rng.randrange(1, 40)):
            child.stdout.readline()
        time.sleep(rng.uniform(0, 0.01))
        while while_saving and child.poll() is None and not any(folder.glob("*/.nnkit-*")):
            pass
        child.kill()
    assert child.returncode < 0, "the run ended before the kill"
    return any(folder.glob("*/.nnkit-*"))


def check(count, base):
    """How many of `count` kills fell inside a save."""
    rng, expected, inside = random.Random(0), finish(base / "unbroken"), 0
    for index in range(count):
        inside += kill(base / str(index), rng, while_saving=index % 2 == 0)
        same(finish(base / str(index)), expected)
    return inside


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 50
    with tempfile.TemporaryDirectory() as base:
        inside = check(count, Path(base))
    print(f"{count} runs were killed, {inside} inside a save. All resumed to the same bits.")
