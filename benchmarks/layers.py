"""`python -m benchmarks.layers [PATTERN]`: each layer's forward and backward pass, beside PyTorch's.

nnkit runs it alone, and inside a loop, where XLA rewrites less. The worst ratios come first.
"""

import argparse
import re
import statistics
import time

import jax
import numpy as np
import torch

import nnkit as nk
from benchmarks.layer_grid import grid
from benchmarks.timing import Timing, machine, seconds

ROUND_SECONDS = 0.04
PASSES = 4
COUNTED_FROM = 1e-3  # PyTorch's seconds: below, a call's fixed cost decides


def example(case):
    rng = np.random.default_rng(0)
    if case.vocabulary:
        return rng.integers(case.vocabulary, size=case.shape, dtype=np.int32)
    return rng.standard_normal(case.shape, np.float32)


def ours(case):
    """A call that takes the pass alone, and one that takes it several times in a loop."""
    x = jax.numpy.asarray(example(case), None if case.vocabulary else case.dtype)
    model = case.layer(nk.input("x"))
    init, predict = nk.build(model, mode="train", precision=case.dtype)
    state = init(0, x)

    def forward(params, x):
        return predict(state.replace(params=params), x, key=0)[0].astype(case.dtype)

    def both(params, x, cotangent):
        y, pull = jax.vjp(forward, params, x)
        return y, pull(cotangent)[: 1 if case.vocabulary else 2]

    def looped(passes, *arguments):
        def again(index, _):  # the barrier ties the work to the index, which keeps it in the loop
            return both(*jax.lax.optimization_barrier((arguments, index))[0])

        zeros = jax.tree.map(jax.numpy.zeros_like, jax.eval_shape(both, *arguments))
        return jax.lax.fori_loop(0, passes, again, zeros)

    shape = jax.eval_shape(forward, state.params, x)
    cotangent = jax.device_put(
        np.random.default_rng(1).normal(size=shape.shape).astype(shape.dtype)
    )
    alone, often = jax.jit(both), jax.jit(looped)
    return (
        lambda: jax.block_until_ready(alone(state.params, x, cotangent)),
        lambda: jax.block_until_ready(often(PASSES, state.params, x, cotangent)),
    )


def theirs(case):
    dtype = getattr(torch, case.dtype)
    module = case.twin().to(dtype)
    x = torch.from_numpy(example(case))
    if case.channels_first:
        x = x.movedim(-1, 1)
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        module = module.to(memory_format=formats[x.ndim]) if x.ndim in formats else module
        x = x if x.ndim in formats else x.contiguous()
    sources = list(module.parameters())
    if not case.vocabulary:
        x = x.to(dtype).requires_grad_()
        sources.append(x)
    cotangent = torch.randn_like(module(x))
    return lambda: torch.autograd.grad(module(x), sources, cotangent)


def race(case, rounds):
    """The timings of PyTorch, of nnkit alone, and of one pass of nnkit's loop."""
    functions = (theirs(case), *ours(case))
    for function in functions:
        function()
    calls = [max(1, round(ROUND_SECONDS / seconds(function))) for function in functions]
    taken = [[], [], []]
    for _ in range(rounds):
        entries = zip(taken, functions, calls, (1, 1, PASSES), strict=True)
        for times, function, count, passes in entries:
            time.sleep(0.01)  # for the threads of the one before to stop spinning
            times.append(seconds(function, count) / passes)
    return [Timing.of(times) for times in taken]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for labels")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    cases = {label: case for label, case in grid().items() if re.search(given.pattern, label)}
    rows = []
    for label, case in cases.items():
        twin, alone, looped = race(case, given.rounds)
        rows.append((alone.median / twin.median, looped.median / twin.median, twin, label))
        jax.clear_caches()
    rows.sort(key=lambda row: -max(row[:2]))
    print(f"{machine()}\n\nnnkit's time over PyTorch's\n  alone  in a loop        PyTorch  layer")
    for alone, looped, twin, label in rows:
        print(f"{alone:7.2f}{looped:11.2f}{twin!s:>15}  {label}")
    counted = [row for row in rows if row[2].median > COUNTED_FROM]
    for column, name in enumerate(("alone", "in a loop")):
        if ratios := [row[column] for row in counted]:
            over = {limit: sum(ratio > limit for ratio in ratios) for limit in (2, 3)}
            print(
                f"{name}, of {len(ratios)} that take PyTorch over 1 ms: geometric mean "
                f"{statistics.geometric_mean(ratios):.2f}, {over[2]} over 2, {over[3]} over 3"
            )


if __name__ == "__main__":
    main()
