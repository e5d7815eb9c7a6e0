"""Tables from the results of `benchmarks.steps`."""

import statistics

from benchmarks.timing import Timing
from benchmarks.workloads import GROWTH, HELD_OUT, SUITE, TUNED

MEANS = {"tuned on": TUNED, "held out": HELD_OUT, "all": SUITE}


def _speed(result, row):
    """Over that of PyTorch under its faster setting or, without PyTorch, of the first contestant."""
    peers = [peer for name, peer in row.items() if name.startswith("PyTorch")]
    return min(peer["median"] for peer in peers or list(row.values())[:1]) / result["median"]


def _step(result, row):
    return f"{Timing(result['median'], result['spread'])} ({_speed(result, row):.2f}x)"


def cells(row):
    return [f"{name}: {_step(result, row)}" for name, result in row.items()]


def _table(title, names, rows):
    lines = [[title, *names], ["---"] * (len(names) + 1)]
    lines += [[label, *(row.get(name, "") for name in names)] for label, row in rows.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) if rows else ""


def tables(results):
    names = list(dict.fromkeys(name for row in results.values() for name in row))

    def each(write):
        return {
            label: {name: write(result, row) for name, result in row.items()}
            for label, row in results.items()
        }

    steps, speeds = each(_step), each(_speed)
    for title, labels in MEANS.items():
        if results.keys() >= set(labels):
            steps[f"geometric mean, {title}"] = {
                name: f"{statistics.geometric_mean(speeds[label][name] for label in labels):.2f}x"
                for name in names
                if all(name in speeds[label] for label in labels)
            }
    growth = {
        label: {
            name: f"{result['median'] / results[small][name]['median']:.1f}x"
            for name, result in results[large].items()
        }
        for label, (small, large) in GROWTH.items()
        if small in results and large in results
    }
    parts = {
        "step (speed over the faster PyTorch)": steps,
        "init and first step": each(lambda result, _: f"{result['first']:.1f} s"),
        "peak memory": each(lambda result, _: f"{result['peak'] / 1e6:,.0f} MB"),
        "time at ten times the": growth,
    }
    return "\n".join(_table(title, names, rows) for title, rows in parts.items())
