"""Decoding in each form of nnkit's weights, beside transformers, llama.cpp and PyTorch.

A token's time is the difference between a long and a short greedy continuation, so it leaves the
prompt out. First calls and memory are measured in a fresh process each.
"""

import argparse
import importlib.util
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card

import jax
import jax.numpy as jnp
import numpy as np

import nnkit as nk
from benchmarks.timing import Timing, compare, extra_memory, machine, seconds
from nnkit import models
from nnkit.models.hub.pretrained import load
from nnkit.models.hub.repository import Repository
from nnkit.storage.container import open_safetensors

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
SMOL_SIZES = {
    "vocab_size": 49152,
    "width": 576,
    "depth": 30,
    "heads": 9,
    "kv_heads": 3,
    "hidden": 1536,
}
BILLION = {
    "vocab_size": 128256,
    "width": 2048,
    "depth": 16,
    "heads": 32,
    "kv_heads": 8,
    "hidden": 8192,
}
PROMPT = [504, 3575, 282, 4649, 314]  # "The capital of France is"
FORMS = {
    "float32": lambda model, state: (model, state),
    "bfloat16": lambda model, state: (model, jax.tree.map(lambda a: a.astype(jnp.bfloat16), state)),
    "int8": models.quantize,
    "int8, activations": partial(models.quantize, activations=True),
    "int4": partial(models.quantize, bits=4),
}


def per_token(generate, tokens):
    """A function that measures one token's time. `generate(count)` must wait for its result."""
    return lambda: (seconds(partial(generate, 1 + tokens)) - seconds(partial(generate, 1))) / tokens


def race(title, contestants, rounds):
    taken = {name: [] for name in contestants}
    for _ in range(1 + rounds):
        for name, measure in contestants.items():
            taken[name].append(measure())
    compare(title, {name: Timing.of(times[1:]) for name, times in taken.items()})


def with_transformers(tokens):
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    peer = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()
    peer.generation_config.eos_token_id = None
    ids = torch.tensor([PROMPT])
    generate = partial(peer.generate, ids, do_sample=False)
    return {"transformers float32": per_token(lambda count: generate(max_new_tokens=count), tokens)}


def pretrained(options):
    base = models.from_pretrained(SMOL)
    contestants = {}
    for name in options.forms:
        generate = partial(models.generate, *FORMS[name](*base), PROMPT)
        contestants[f"nnkit {name}"] = per_token(generate, options.tokens)
    if importlib.util.find_spec("transformers"):
        contestants |= with_transformers(options.tokens)
    with tempfile.TemporaryDirectory() as folder:
        if shutil.which("llama-bench") and importlib.util.find_spec("gguf"):
            from benchmarks import with_llama_cpp

            contestants |= with_llama_cpp.contestants(Path(folder), options.tokens, **SMOL_SIZES)
        race(f"{SMOL}: a token at batch 1", contestants, options.rounds)


def rows(options):
    """nnkit's forms alone: steps of several rows, and the reading of a prompt."""
    base = models.from_pretrained(SMOL)
    forms = {name: partial(models.generate, *FORMS[name](*base)) for name in options.forms}
    for batch in options.batches:
        ids = np.tile(PROMPT, (batch, 1))
        steps = {name: per_token(partial(run, ids), options.tokens) for name, run in forms.items()}
        race(f"{SMOL}: a step at batch {batch}", steps, options.rounds)
    if options.prompt:
        prompt = np.resize(PROMPT, options.prompt)
        reads = {name: partial(seconds, partial(run, prompt, 1)) for name, run in forms.items()}
        race(f"{SMOL}: the first token after a prompt of {len(prompt)}", reads, options.rounds)


def billion(options):
    from benchmarks import torch_llama

    sizes = BILLION | {"depth": options.depth}
    model = models.llama(tied=True, **sizes)
    base = FORMS["bfloat16"](model, nk.build(model)[0](0))
    forms = {name: form(*base) for name, form in FORMS.items() if name != "float32"}
    count = sum(leaf.size for leaf in jax.tree.leaves(base[1]))
    peer = torch_llama.Llama(**sizes)
    assert sum(weight.numel() for weight in peer.parameters()) == count
    for batch in options.batches:
        ids = np.tile(PROMPT, (batch, 1))
        functions = {
            f"nnkit {name}": partial(models.generate, *form, ids) for name, form in forms.items()
        }
        functions |= torch_llama.generators(peer, ids, len(PROMPT) + 1 + options.tokens)
        contestants = {name: per_token(run, options.tokens) for name, run in functions.items()}
        title = f"Llama of {count / 1e9:.2f} billion random weights: a step at batch {batch}"
        race(f"{title}, on {jax.devices()[0].device_kind}", contestants, options.rounds)


def first_call(form):
    """Print, as JSON, what the first call takes in this process."""
    model, state = FORMS[form](*models.from_pretrained(SMOL))
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(jax.block_until_ready(state)))
    generate = partial(models.generate, model, state, PROMPT, 2)
    taken = []
    peak = extra_memory(lambda: taken.append(seconds(generate)))
    print(json.dumps([*taken, size, peak]))


def load_once(name, quantize):
    """Print, as JSON, what loading takes in this process."""
    repository, loaded = Repository(name, None), []
    repository.weight_files()  # which downloads them
    jax.block_until_ready(jnp.ones(2) + 1)  # starts the compiler, as any use of a model does

    def call():
        loaded.extend(jax.block_until_ready(load(repository, "float32", quantize=quantize)))

    taken = []
    peak = extra_memory(lambda: taken.append(seconds(call)))
    print(json.dumps([*taken, sum(leaf.nbytes for leaf in jax.tree.leaves(loaded[1])), peak]))


def loading(options):
    for name in options.models:
        largest = 0
        for path in Repository(name, None).weight_files():
            with open_safetensors(path) as file:
                largest = max(largest, *(4 * math.prod(e["shape"]) for e in file.entries.values()))
        print(f"\n{name}, whose largest tensor is {largest / 1e6:.0f} MB in float32")
        print(f"  {'quantize=':<12}{'time':>14}   MB: weights, peak, 1.3 x weights + that tensor")
        for quantize in (False, "int8", "int4"):
            call = f"load_once({name!r}, {quantize!r})"
            runs = [in_a_fresh_process(None, call) for _ in range(options.rounds)]
            times, (size, *_), peaks = zip(*runs, strict=True)
            sizes = (size, statistics.median(peaks), 1.3 * size + largest)
            cells = "".join(f"{each / 1e6:8.0f}" for each in sizes)
            print(f"  {quantize!s:<12}{Timing.of(times)!s:>14}       {cells}")


def in_a_fresh_process(checkout, call):
    ours = Path(__file__).parent.parent
    code = (
        f"import sys; sys.path[:0] = [{str(checkout or ours)!r}]; import nnkit; "
        f"sys.path[0] = {str(ours)!r}; from benchmarks import decoding; decoding.{call}"
    )
    done = subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


def first_calls(options):
    runs = {form: (None, form) for form in options.forms}
    if options.against:
        runs |= {f"other {form}": (options.against, form) for form in options.forms[:1]}
    results = {name: [] for name in runs}
    for _ in range(options.rounds):
        for name, (checkout, form) in runs.items():
            results[name].append(in_a_fresh_process(checkout, f"first_call({form!r})"))
    timings = {name: Timing.of([row[0] for row in rows]) for name, rows in results.items()}
    compare(f"{SMOL}: the first call of generate, for two tokens", timings)
    print("\nMegabytes of weights, and by which that call, with its compilation, raises the peak")
    for name, rows in results.items():
        peak = statistics.median(row[2] for row in rows)
        print(f"  {name:<24}{rows[0][1] / 1e6:8.0f}{peak / 1e6:8.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {"tokens": pretrained, "rows": rows, "first": first_calls, "billion": billion}
    parts |= {"loading": loading}
    parser.add_argument("part", nargs="?", choices=parts, default="tokens")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--prompt", type=int, default=256, help="for rows: its length, or 0")
    parser.add_argument("--models", nargs="+", default=[SMOL, GPT2], help="for loading")
    parser.add_argument("--against", help="for first: another checkout, run in the first form")
    parser.add_argument("--depth", type=int, default=BILLION["depth"], help="for billion")
    parser.add_argument(
        "--batches", type=int, nargs="+", default=[1, 32], help="for billion and rows"
    )
    options = parser.parse_args()
    print(machine())
    parts[options.part](options)
