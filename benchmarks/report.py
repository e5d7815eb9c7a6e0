"""Tables and a plot from the results of `benchmarks.steps`."""

import importlib.util
import statistics

from benchmarks.timing import Timing
from benchmarks.workloads import GROWTH, MAIN


def _step(result, first):
    ratio = "" if result is first else f" ({result['median'] / first['median']:.2f}x)"
    return f"{Timing(result['median'], result['spread'])}{ratio}"


def cells(row):
    return [f"{name}: {_step(result, next(iter(row.values())))}" for name, result in row.items()]


def _table(title, names, rows):
    lines = [[title, *names], ["---"] * (len(names) + 1)]
    lines += [[label, *(row.get(name, "") for name in names)] for label, row in rows.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) if rows else ""


def tables(results):
    names = list(dict.fromkeys(name for row in results.values() for name in row))

    def each(write):
        return {
            label: {name: write(result, row[names[0]]) for name, result in row.items()}
            for label, row in results.items()
        }

    def ratios(name, pairs):
        return [a[name]["median"] / b["median"] for a, b in pairs if name in a]

    steps = each(_step)
    if results.keys() >= set(MAIN):
        pairs = [(results[label], results[label][names[0]]) for label in MAIN]
        steps[f"geometric mean of the first {len(MAIN)}"] = {
            name: f"{statistics.geometric_mean(slowdowns):.2f}x"
            for name in names[1:]
            if len(slowdowns := ratios(name, pairs)) == len(MAIN)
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
        "step (time over nnkit's)": steps,
        "first step": each(lambda result, _: f"{result['first']:.1f} s"),
        "peak memory": each(lambda result, _: f"{result['peak'] / 1e6:,.0f} MB"),
        "time at ten times the": growth,
    }
    return "\n".join(_table(title, names, rows) for title, rows in parts.items())


def plot(results, path):
    if importlib.util.find_spec("matplotlib") is None:
        return
    from matplotlib.figure import Figure

    shown = [label for label in results if label in MAIN] or list(results)
    columns = min(len(shown), 6)
    rows = -(-len(shown) // columns)
    figure = Figure((1.8 * columns, 2.6 * rows), layout="constrained")
    for place, label in enumerate(shown, start=1):
        axes = figure.add_subplot(rows, columns, place)
        row = {name: result for name, result in results[label].items() if name != "nnkit fit"}
        times = [result["median"] * 1e3 for result in row.values()]
        errors = [result["median"] * result["spread"] * 1e3 for result in row.values()]
        colors = ["tab:blue" if name == "nnkit" else "silver" for name in row]
        axes.bar(list(row), times, yerr=errors, color=colors)
        axes.set_title(label)
        axes.tick_params("x", rotation=45)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("milliseconds a step", size="medium")
    figure.savefig(path, metadata={"Date": None})
