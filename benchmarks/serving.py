"""Serving text from threads, beside llama.cpp and transformers.

python -m benchmarks.serving [callers] [latency] [memory] [--quantize]

A caller brings a new prompt of 32 tokens, has settings of its own, and streams its answer. The time
includes reading the prompts. llama.cpp runs random weights of the same sizes, and samples nothing.
"""

import argparse
import importlib.util
import itertools
import shutil
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import numpy as np

from benchmarks.decoding import SMOL, SMOL_SIZES, race
from benchmarks.texts import prose
from benchmarks.timing import machine, seconds
from nnkit import models

PROMPT = 32  # tokens
SETTINGS = [
    {},
    {"temperature": 0.7},
    {"temperature": 0.8, "top_k": 20},
    {"temperature": 0.6, "top_p": 0.9, "top_k": 0},
    {"temperature": 1.0, "min_p": 0.05},
    {"repetition_penalty": 1.2},
    {"temperature": 0.9, "top_k": 200},
    {"no_repeat_ngram_size": 3, "logprobs": 3},
]
COMPILED = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **details: COMPILED.append(event) if "backend_compile" in event else None
)


def new_texts(tokenizer):
    """A function that gives a text of so many tokens, which starts unlike those before it."""
    ids = tokenizer(" ".join(prose(np.random.default_rng(0), 1000)), verbose=False)["input_ids"]
    starts = itertools.count(0, 37)

    def text(tokens):
        start = next(starts) % (len(ids) - tokens)
        return tokenizer.decode(ids[start : start + tokens])

    return text


def callers(chat, options):
    text, tokens = new_texts(chat.tokenizer), options.tokens

    def call(settings):
        chat(text(PROMPT), max_new_tokens=tokens, eos_token_id=[], stream=len, **settings)

    def from_threads():
        with ThreadPoolExecutor(len(SETTINGS)) as pool:
            list(pool.map(call, SETTINGS))

    def per_token(measure, rows):
        return lambda: measure() / (rows * tokens)

    turns = itertools.cycle(SETTINGS)
    ours = {1: lambda: call(next(turns)), 8: from_threads}
    contestants = {
        f"nnkit, {rows} at once": per_token(partial(seconds, ours[rows]), rows) for rows in (8, 1)
    }
    if not options.quantize and importlib.util.find_spec("torch"):
        import torch
        import transformers

        peer = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
        peer.generation_config.eos_token_id = None
        for rows in (8, 1):
            ids = torch.randint(100, 40000, (rows, PROMPT))
            run = partial(peer.generate, ids, max_new_tokens=tokens, do_sample=False)
            contestants[f"transformers, {rows} rows"] = per_token(partial(seconds, run), rows)
    with tempfile.TemporaryDirectory() as folder:
        if shutil.which("llama-batched-bench"):
            from benchmarks import with_llama_cpp

            kind = "Q8_0" if options.quantize else "F32"
            path = with_llama_cpp.files(Path(folder), **SMOL_SIZES)[kind]
            for rows in (8, 1):
                run = partial(with_llama_cpp.batch_time, path, rows, PROMPT, tokens)
                contestants[f"llama.cpp {kind}, {rows} rows"] = per_token(run, rows)
        race("The time for each new token", contestants, options.rounds)


def latency(chat, options):
    text, rows = new_texts(chat.tokenizer), []
    first_token = partial(chat, max_new_tokens=1)
    for _ in range(options.rounds):
        opening = [{"role": "user", "content": text(1000)}]
        first = seconds(partial(first_token, opening))
        messages = chat(opening, max_new_tokens=8)[0]["generated_text"]
        messages.append({"role": "user", "content": "Thank you. Can you say that more simply?"})
        later = seconds(partial(first_token, messages))

        times, has_begun = [], threading.Event()

        def tick(_, times=times, has_begun=has_begun):
            times.append(time.perf_counter())
            has_begun.set()

        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(
                chat, text(PROMPT), max_new_tokens=24, eos_token_id=[], stream=tick
            )
            has_begun.wait()
            first_token(text(1000))
            running.result()
        rows.append([first, later, np.diff(times).max(), np.median(np.diff(times))])
    names = [
        "the first token, after a prompt of 1,000",
        "the first token of the next turn",
        "a caller's longest wait while such a prompt joins",
        "its usual wait",
    ]
    for name, column in zip(names, zip(*rows, strict=True), strict=True):
        print(f"  {name:<52}{1e3 * statistics.median(column):8.0f} ms")


def memory(chat, options):
    text = new_texts(chat.tokenizer)

    def call(number):
        chat(text(2 + number % 9), max_new_tokens=2, **SETTINGS[number % len(SETTINGS)])

    for part in range(1, 6):
        with ThreadPoolExecutor(12) as pool:
            list(pool.map(call, range(options.requests // 5)))
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * 4096
        arrays = sum(array.nbytes for array in jax.live_arrays())
        done = part * options.requests // 5
        print(
            f"  {done:6} requests: {arrays / 1e6:.0f} MB of arrays, {resident / 1e6:.0f} MB resident"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {"callers": callers, "latency": latency, "memory": memory}
    parser.add_argument("parts", nargs="*", default=["callers", "latency"])
    parser.add_argument("--quantize", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--requests", type=int, default=10_000)
    options = parser.parse_args()
    print(machine())
    chat = models.pipeline(SMOL, quantize=options.quantize)
    print(f"warm_up(2048): {seconds(partial(chat.warm_up, 2048)):.1f} s, {len(COMPILED)} programs")
    COMPILED.clear()
    for part in options.parts:
        parts[part](chat, options)
    print(f"Compilations since: {len(COMPILED)}")
