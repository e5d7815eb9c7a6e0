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


def start(folder, source, bucket):
    command = [sys.executable, "-m", "tests.training.runs", folder, "--epochs", "60"]
    command += ["--source", source] if source else []
    command += ["--checkpoints", f"{bucket}/{folder.name}"] if bucket else []
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE)


def finish(folder, *options):
    with start(folder, *options) as child:
        child.stdout.read()
    assert child.returncode == 0
    return runs.result(folder)


def kill(folder, rng, while_saving, *options):
    """Whether the kill cut a save short."""
    with start(folder, *options) as child:
        for _ in range(rng.randrange(1, 30)):
            child.stdout.readline()
        time.sleep(rng.uniform(0, 0.01))
        while while_saving and child.poll() is None and not any(folder.glob("*/.nnkit-*")):
            pass
        child.kill()
    assert child.returncode < 0, "the run ended before the kill"
    return any(folder.glob("*/.nnkit-*"))


def check(count, base, source=None, bucket=None):
    """How many of `count` kills fell inside a local save. At a URL, a write is most of the time."""
    rng, expected, inside = random.Random(0), finish(base / "unbroken", source, None), 0
    for index in range(count):
        inside += kill(base / str(index), rng, index % 2 == 0 and not bucket, source, bucket)
        same(finish(base / str(index), source, bucket), expected)
    return inside


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 50
    with tempfile.TemporaryDirectory() as base:
        inside = check(count, Path(base))
    print(f"{count} runs were killed, {inside} inside a save. All resumed to the same bits.")
