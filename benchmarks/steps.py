"""`make bench`: the training step of each workload, in nnkit and its peers.

Each contestant lives in a process of its own, so that its first step and its memory are its own.
They take turns, and only one runs at a time.
"""

import argparse
import importlib
import importlib.util
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

from benchmarks import report
from benchmarks.timing import Timing, machine, memory, seconds
from benchmarks.workloads import WORKLOADS

# Each contestant's library, and the options of `contestant` in that library's module.
CPU = {
    "nnkit": ("nnkit", {}),
    "nnkit fit": ("nnkit", {"fit": True}),
    "nnkit bfloat16": ("nnkit", {"precision": "bfloat16"}),
    "Flax": ("flax", {}),
    "Keras": ("keras", {}),
    "PyTorch": ("torch", {}),
}
GPU = {
    "nnkit": ("nnkit", {}),
    "Flax": ("flax", {}),
    "Flax, cuDNN": ("flax", {"cudnn": True}),
    "PyTorch": ("torch", {}),
    "torch.compile": ("torch", {"compiled": True}),
}
ON_REQUEST = ("nnkit bfloat16",)
ROUND_SECONDS = 1.0


def peak_bytes(workload, library):
    if not workload.half:
        return memory()
    if library == "torch":
        return sys.modules["torch"].cuda.max_memory_allocated()
    return sys.modules["jax"].devices()[0].memory_stats()["peak_bytes_in_use"]


def serve(pipe, workload, library, options, checkout=None):
    """Set a contestant up, then time as many steps as are asked for."""
    if checkout is not None:
        sys.path.insert(0, str(checkout))
        assert Path(importlib.import_module("nnkit").__file__).is_relative_to(checkout)
    module = importlib.import_module(f"benchmarks.with_{library}")
    parameters, take = module.contestant(workload, **options)
    pipe.send((parameters, seconds(lambda: take(1))))
    while steps := pipe.recv():
        pipe.send(seconds(lambda: take(steps)) / steps)
    pipe.send(peak_bytes(workload, library))


def ask(pipe, steps):
    time.sleep(0.1)  # for the threads of the contestant before to stop spinning
    pipe.send(steps)
    return pipe.recv()


def warm(pipe, steps):
    """The second of two timings, since an epoch of a new length compiles."""
    return [ask(pipe, steps) for _ in range(2)][1]


def race(workload, contestants, rounds):
    context, pipes, results, steps = multiprocessing.get_context("spawn"), {}, {}, {}
    for name, entry in contestants.items():
        pipes[name], theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, workload, *entry), daemon=True).start()
        theirs.close()
        parameters, first = pipes[name].recv()
        results[name], steps[name] = {"parameters": parameters, "first": first}, 2
        for _ in range(2 if ask(pipes[name], 1) < ROUND_SECONDS else 0):
            steps[name] = max(2, round(ROUND_SECONDS / warm(pipes[name], steps[name])))
        warm(pipes[name], steps[name])
    assert len({result["parameters"] for result in results.values()}) == 1, results
    taken = [{name: ask(pipes[name], steps[name]) for name in pipes} for _ in range(rounds)]
    for name, result in results.items():
        result.update(Timing.of([row[name] for row in taken])._asdict(), peak=ask(pipes[name], 0))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"from {', '.join(WORKLOADS)}")
    parser.add_argument(
        "--only", nargs="+", help="the contestants, by default all that are installed"
    )
    parser.add_argument("--against", type=Path, help="another checkout of nnkit, as a contestant")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    given = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # contestants share the GPU
    results, hardware = {}, machine()
    for name in given.workloads or [
        name for name, workload in WORKLOADS.items() if not workload.half
    ]:
        workload = WORKLOADS[name]
        contestants = {
            label: entry
            for label, entry in (GPU if workload.half else CPU).items()
            if importlib.util.find_spec(entry[0])
            and (
                label in given.only if given.only else label not in (*workload.without, *ON_REQUEST)
            )
        }
        if given.against:
            contestants["other nnkit"] = ("nnkit", {}, given.against.resolve())
        results[name] = race(workload, contestants, given.rounds)
        print(name, *report.cells(results[name]), sep="  ", flush=True)
    given.out.mkdir(parents=True, exist_ok=True)
    (given.out / "steps.json").write_text(json.dumps({"machine": hardware, "results": results}))
    (given.out / "steps.md").write_text(text := f"{hardware}\n\n{report.tables(results)}")
    report.plot(results, given.out / "steps.svg")
    print(f"\n{text}")


if __name__ == "__main__":
    main()
