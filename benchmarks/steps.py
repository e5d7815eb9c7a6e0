"""`make bench`: the training step of each workload, in nnkit and its peers.

Each contestant lives in a process of its own, so that its first step and its memory are its own.
They take turns, and only one runs at a time.
"""

import argparse
import importlib
import importlib.util
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from benchmarks import report
from benchmarks.timing import PAGES_KEPT, Timing, machine, memory, seconds
from benchmarks.workloads import SUITE, WORKLOADS


class Contestant(NamedTuple):
    library: str
    options: tuple = ()  # pairs, for `contestant` in that library's module
    environment: tuple = ()  # pairs
    python: str = sys.executable
    checkout: str | None = None  # of nnkit, if not this one


CPU = {
    "nnkit": Contestant("nnkit"),
    "nnkit fit": Contestant("nnkit", (("fit", True),)),
    "nnkit bfloat16": Contestant("nnkit", (("precision", "bfloat16"),)),
    "Flax": Contestant("flax"),
    "Keras": Contestant("keras"),
    "PyTorch": Contestant("torch"),
    "PyTorch, pages kept": Contestant("torch", environment=tuple(PAGES_KEPT.items())),
}
GPU = {
    "nnkit": Contestant("nnkit"),
    "Flax": Contestant("flax"),
    "Flax, cuDNN": Contestant("flax", (("cudnn", True),)),
    "PyTorch": Contestant("torch"),
    "torch.compile": Contestant("torch", (("compiled", True),)),
}
ON_REQUEST = ("nnkit bfloat16",)


def peak_bytes(workload, library):
    if not workload.half:
        return memory()
    if library == "torch":
        return sys.modules["torch"].cuda.max_memory_allocated()
    return sys.modules["jax"].devices()[0].memory_stats()["peak_bytes_in_use"]


def answers(name, library, options, checkout):
    """In a contestant's process: set up, then time as many steps as each line of input asks for."""
    if checkout is not None:
        sys.path.insert(0, checkout)
        assert Path(importlib.import_module("nnkit").__file__).is_relative_to(checkout)
    module = importlib.import_module(f"benchmarks.with_{library}")
    start = time.perf_counter()
    parameters, take = module.contestant(WORKLOADS[name], **dict(options))
    take(1)
    yield {"parameters": parameters, "first": time.perf_counter() - start}
    while steps := int(input()):
        yield seconds(lambda: take(steps)) / steps
    yield peak_bytes(WORKLOADS[name], library)


def serve():
    out = sys.stdout
    with redirect_stdout(sys.stderr):
        for answer in answers(*json.loads(sys.argv[1])):
            print(json.dumps(answer), file=out, flush=True)


def start(name, contestant):
    arguments = json.dumps([name, contestant.library, contestant.options, contestant.checkout])
    return subprocess.Popen(
        [contestant.python, "-c", "from benchmarks.steps import serve; serve()", arguments],
        env=os.environ | dict(contestant.environment),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def ask(process, steps):
    time.sleep(0.03)  # for the threads of the contestant before to stop spinning
    print(steps, file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def warm_up(process, round_seconds):
    """How many steps make a round. An epoch of a new length may compile, so each runs twice."""
    steps, each = 1, ask(process, 1)
    while steps == 1 or steps * each < round_seconds / 2:
        steps = max(2, round(round_seconds / each))
        each = min(ask(process, steps), ask(process, steps))
    return steps


def race(name, contestants, rounds, round_seconds):
    processes, results, steps = {}, {}, {}
    with ExitStack() as stack:
        for label, contestant in contestants.items():
            process = processes[label] = stack.enter_context(start(name, contestant))
            results[label] = json.loads(process.stdout.readline())
            steps[label] = warm_up(process, round_seconds)
        assert len({result["parameters"] for result in results.values()}) == 1, results
        taken = [{k: ask(processes[k], steps[k]) for k in processes} for _ in range(rounds)]
        for label, result in results.items():
            timing = Timing.of([row[label] for row in taken])
            result.update(timing._asdict(), peak=ask(processes[label], 0))
    return results


def line_up(workload, given):
    contestants = {
        label: contestant
        for label, contestant in (GPU if workload.half else CPU).items()
        if importlib.util.find_spec(contestant.library)
        and label not in workload.without
        and (label in given.only if given.only else label not in ON_REQUEST)
    }
    if given.against:
        contestants["other nnkit"] = Contestant("nnkit", checkout=str(given.against.resolve()))
    for label, contestant in list(contestants.items()):
        if given.python and contestant.library == "nnkit":
            contestants[f"{label}, other JAX"] = contestant._replace(python=given.python)
    return contestants


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"from {', '.join(WORKLOADS)}")
    parser.add_argument("--only", nargs="+", help="the contestants, by default all installed")
    parser.add_argument("--against", type=Path, help="another checkout of nnkit, as a contestant")
    parser.add_argument("--python", help="an interpreter with another JAX, in which nnkit runs too")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="of a contestant's turn")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    given = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # contestants share the GPU
    given.out.mkdir(parents=True, exist_ok=True)
    results = {}
    for name in given.workloads or SUITE:
        results[name] = race(name, line_up(WORKLOADS[name], given), given.rounds, given.seconds)
        print(name, *report.cells(results[name]), sep="  ", flush=True)
        (given.out / "steps.json").write_text(json.dumps(results))
    (given.out / "steps.md").write_text(text := f"{machine()}\n\n{report.tables(results)}")
    print(f"\n{text}")


if __name__ == "__main__":
    main()
