"""`python -m benchmarks.hotspots WORKLOAD`: the kinds of XLA operation in a whole training step.

`nk.profile` gives the time by layer. This also has the loss, the microbatches and the optimizer.
"""

import re
import sys
import time
from collections import Counter

from benchmarks import with_nnkit
from benchmarks.timing import seconds
from benchmarks.workloads import WORKLOADS
from nnkit.compiler.profiling import events

# XLA's operations, but for those that only hold others.
OPERATION = re.compile(r"(?!while|call|cond|jit_)[a-z][\w.-]*")

if __name__ == "__main__":
    _, take = with_nnkit.contestant(WORKLOADS[sys.argv[1]])
    take(2)
    start, wall = time.process_time(), seconds(lambda: take(10)) / 10
    print(f"{wall * 1e3:.1f} ms a step, {(time.process_time() - start) / 10 / wall:.2f} cores busy")
    kinds = Counter()
    for name, taken in events.wall_times(
        events.record(lambda: take(5), OPERATION.fullmatch)
    ).items():
        kinds[re.sub(r"[._]\d+|\.clone", "", name)[:70]] += taken / 5
    for name, taken in kinds.most_common(20):
        print(f"{taken * 1e3:8.2f} ms  {name}")
