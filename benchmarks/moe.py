"""The work of `moe` by `top_k` and by the number of experts, and of a window by the length.

python -m benchmarks.moe [experts | window]
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import nnkit as nk
from benchmarks.timing import in_turns, machine

TOKENS, WIDTH, HIDDEN = 4096, 256, 512
HEADS, WINDOW = 4, 256


def passes(model, x, change=lambda params: params):
    """The compiled forward pass and gradient of a model, as functions that wait for their result."""
    init, predict = nk.build(model)
    state = init(0, x)
    state = state.replace(params=change(state.params))
    x = jax.device_put(x)

    def loss(params, x):
        return jnp.square(predict(state.replace(params=params), x)).mean()

    programs = [jax.jit(f).lower(state.params, x).compile() for f in (loss, jax.grad(loss, (0, 1)))]
    calls = [partial(lambda f: jax.block_until_ready(f(state.params, x)), f) for f in programs]
    return calls, programs[1].memory_analysis().temp_size_in_bytes


def report(title, cases, rounds):
    forward, gradient = (
        in_turns({name: calls[which] for name, (calls, _) in cases.items()}, rounds)
        for which in (0, 1)
    )
    print(f"\n{title}\n  {'':<36}{'forward':>16}{'with gradient':>16}{'its memory':>12}")
    for name, (_, memory) in cases.items():
        print(f"  {name:<36}{forward[name]!s:>16}{gradient[name]!s:>16}{memory / 1e6:>9.0f} MB")


def to_the_same_experts(params):
    """A router that rates all experts alike sends every token to the first ones."""
    return {"moe": params["moe"] | {"router_kernel": 0 * params["moe"]["router_kernel"]}}


def experts(rounds):
    x = np.random.default_rng(0).normal(size=(TOKENS, WIDTH)).astype(np.float32)
    source = nk.input("x", (None, WIDTH))

    def mixture(count, top_k):
        return source >> nk.moe(count, HIDDEN, top_k=top_k, name="moe")

    cases = {"one swiglu": passes(source >> nk.swiglu(HIDDEN), x)}
    for count, top_k in [(8, 1), (8, 2), (8, 4), (8, 8), (4, 2), (16, 2), (64, 2)]:
        cases[f"{count} experts, top_k={top_k}"] = passes(mixture(count, top_k), x)
    cases["64 experts, all tokens to two"] = passes(mixture(64, 2), x, to_the_same_experts)
    report(f"moe: {TOKENS} tokens, width {WIDTH}, hidden {HIDDEN}", cases, rounds)

    init, predict = nk.build(mixture(64, 2))
    params = to_the_same_experts(init(0).params)
    kernels = [params["moe"][f"{part}_kernel"] for part in ("gate", "up", "down")]
    first, second = (nk.functional.swiglu(x, *(stack[at] for stack in kernels)) for at in (0, 1))
    error = np.abs(predict(nk.ModelState(params), x) - (first + second) / 2).max()
    print(f"  With all tokens to two experts, the largest error of any token is {error:.1e}.")


def window(rounds):
    source = nk.input("x", (None, None, WIDTH))
    cases = {}
    for size, lengths in [(WINDOW, (2048, 4096, 8192, 16384)), (None, (2048, 4096, 8192))]:
        model = source >> nk.attention(HEADS, causal=True, window=size)
        for length in lengths:
            x = np.random.default_rng(0).normal(size=(1, length, WIDTH)).astype(np.float32)
            cases[f"window={size}, {length} tokens"] = passes(model, x)
    report(f"causal attention: width {WIDTH}, {HEADS} heads", cases, rounds)


if __name__ == "__main__":
    parts = {"experts": experts, "window": window}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(machine())
    for name in [options.part] if options.part else parts:
        parts[name](options.rounds)
