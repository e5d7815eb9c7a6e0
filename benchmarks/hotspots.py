"""`python -m benchmarks.hotspots WORKLOAD`: where XLA spends the time of nnkit's step."""

import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import jax

from benchmarks import with_nnkit
from benchmarks.timing import seconds
from benchmarks.workloads import WORKLOADS

# Events that only hold others.
ENCLOSING = re.compile(r"(while|call|conditional|jit_|end:|Thunk|Threadpool|Slinky)|.*::")


def operations(take, steps):
    """The seconds a step of each XLA operation, summed over threads."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            take(steps)
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    times = Counter()
    for plane in data.planes:
        for line in plane.lines:
            if line.name.startswith(("tf_XLA", "Stream")):
                for event in line.events:
                    if not ENCLOSING.match(event.name):
                        times[event.name] += event.duration_ns / 1e9 / steps
    return times


if __name__ == "__main__":
    _, take = with_nnkit.contestant(WORKLOADS[sys.argv[1]])
    take(2)
    start, wall = time.process_time(), seconds(lambda: take(10)) / 10
    print(f"{wall * 1e3:.1f} ms a step, {(time.process_time() - start) / 10 / wall:.2f} cores busy")
    kinds = Counter()
    for name, taken in operations(take, 5).items():
        kinds[re.sub(r"[._]\d+|\.clone", "", name)[:70]] += taken
    for name, taken in kinds.most_common(20):
        print(f"{taken * 1e3:8.2f} ms  {name}")
