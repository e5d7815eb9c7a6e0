"""Contestants run in turns, and each figure is a median with its spread."""

import os
import platform
import re
import statistics
import time
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("KERAS_BACKEND", "jax")

# With these, glibc keeps the pages that PyTorch frees, which spares it most of its page faults.
PAGES_KEPT = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
}


class Timing(NamedTuple):
    median: float
    spread: float  # half the range of the rounds, as a share of the median

    @staticmethod
    def of(seconds):
        median = statistics.median(seconds)
        return Timing(median, (max(seconds) - min(seconds)) / 2 / median)

    def __str__(self):
        scale, unit = next(
            pair for pair in [(1, "s"), (1e3, "ms"), (1e6, "µs")] if self.median * pair[0] >= 1
        )
        return f"{self.median * scale:.3g} {unit} ±{self.spread:.0%}"


def seconds(function, calls=1):
    """The time of one call. The function must wait for its result."""
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def in_turns(contestants, rounds=7, calls=1):
    """The `Timing` of each function in a dict, after one round to warm up."""
    taken = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, function in contestants.items():
            taken[name].append(seconds(function, calls))
    return {name: Timing.of(times[1:]) for name, times in taken.items()}


def compare(title, timings):
    """Print timings, each also as a multiple of the first."""
    first = next(iter(timings.values())).median
    print(f"\n{title}")
    for name, timing in timings.items():
        print(f"  {name:<24}{timing!s:>16}  {timing.median / first:6.2f}x")


def memory(field="VmHWM"):
    """This process's peak resident bytes or, with "VmRSS", its present ones. Linux only."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def extra_memory(function):
    """By how many bytes a call raises the resident memory at its peak."""
    Path("/proc/self/clear_refs").write_text("5")
    before = memory("VmRSS")
    function()
    return memory() - before


def machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    libraries = ("jax", "flax", "keras", "torch", "transformers", "onnxruntime")
    versions = ", ".join(f"{name} {installed[name]}" for name in libraries if name in installed)
    cores = len(os.sched_getaffinity(0))
    name = processor[1] if processor else platform.machine()
    return f"{name}, {cores} cores; Python {platform.python_version()}, {versions}"
