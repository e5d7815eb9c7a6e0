"""Whole scripts that use a pipeline, each in a fresh process, beside the same script in its peer.

python -m benchmarks.scripts [classify] [embed] [chat] [--python OTHER] [--against CHECKOUT]

The time runs from the interpreter's start to its exit, with no compilation cache. A first round,
which does not count, fills the hub's cache and Python's bytecode, and compares the answers. All
compute in float32. The peer runs under both of its allocator's settings, and the faster counts.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.texts import prose
from benchmarks.timing import PAGES_KEPT, Timing, machine

QUESTIONS = [
    "Explain in a few sentences why the sky is blue.",
    "Thank you. And why does it turn red in the evening, when the sun is low?",
    "Now write a short poem about that.",
]

CLASSIFY = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EMBED = "sentence-transformers/all-MiniLM-L6-v2"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = """
messages = []
for text in texts:
    messages.append({"role": "user", "content": text})
    messages = chat(messages, max_new_tokens=40, do_sample=False)[0]["generated_text"]
answers = [message["content"] for message in messages]
"""
# For each task, nnkit's script and the peer's. Both go from `texts` to `answers`.
SCRIPTS = {
    "classify": (
        f"""
from nnkit import models
answers = [best["score"] for best in models.pipeline({CLASSIFY!r})(texts)]
""",
        f"""
from transformers import pipeline
classify, ordered = pipeline("text-classification", {CLASSIFY!r}), sorted(texts, key=len)
best = dict(zip(ordered, classify(ordered, batch_size=16)))
answers = [best[text]["score"] for text in texts]
""",
    ),
    "embed": (
        f"""
from nnkit import models
answers = models.pipeline({EMBED!r})(texts)[:, :8].tolist()
""",
        f"""
from sentence_transformers import SentenceTransformer
answers = SentenceTransformer({EMBED!r}).encode(texts)[:, :8].tolist()
""",
    ),
    "chat": (
        f"""
from nnkit import models
chat = models.pipeline({CHAT!r}){TURNS}""",
        f"""
from transformers import pipeline
chat = pipeline("text-generation", {CHAT!r}, dtype="float32"){TURNS}""",
    ),
}


def run(python, script, settings, texts):
    """The seconds that a script takes, its peak bytes and its answers."""
    code = f"import json, sys\ntexts = json.load(sys.stdin){script}print(json.dumps(answers))"
    unset = {*PAGES_KEPT, "JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE"}
    environment = {name: os.environ[name] for name in os.environ.keys() - unset} | settings
    with tempfile.TemporaryDirectory() as folder:
        given, printed, log = (Path(folder, name) for name in ("given", "printed", "log"))
        given.write_text(json.dumps(texts))
        with given.open() as stdin, printed.open("w") as stdout, log.open("w") as stderr:
            streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
            start = time.perf_counter()
            process = subprocess.Popen([python, "-c", code], cwd=folder, env=environment, **streams)
            _, process.returncode, usage = os.wait4(process.pid, 0)
            taken = time.perf_counter() - start
        if process.returncode:
            raise RuntimeError(log.read_text())
        return taken, usage.ru_maxrss * 1024, json.loads(printed.read_text())


def race(task, options):
    ours, theirs = SCRIPTS[task]
    texts = QUESTIONS if task == "chat" else prose(np.random.default_rng(0), options.texts)
    here = {"PYTHONPATH": str(Path(__file__).parent.parent)}
    contestants = {"nnkit": (sys.executable, ours, here)}
    if options.python:
        contestants["nnkit, other Python"] = (options.python, ours, here)
    if options.against:
        other = {"PYTHONPATH": str(options.against.resolve())}
        contestants["other checkout"] = (sys.executable, ours, other)
    peers = {"peer": {}, "peer, pages kept": PAGES_KEPT}
    contestants |= {name: (sys.executable, theirs, settings) for name, settings in peers.items()}

    first, *others = (run(*contestant, texts)[2] for contestant in contestants.values())
    for answers in others:
        if task == "chat":  # so all generate as many tokens
            assert answers == first, (answers, first)
        else:
            np.testing.assert_allclose(answers, first, atol=1e-4)
    results = {name: [] for name in contestants}
    for _ in range(options.rounds):
        for name, contestant in contestants.items():
            results[name].append(run(*contestant, texts))

    timings = {name: Timing.of([row[0] for row in rows]) for name, rows in results.items()}
    best = min(timings[name].median for name in peers)
    print(f"\n{task}, {len(texts)} texts: time, speed over the faster peer, peak memory")
    for name, timing in timings.items():
        peak = statistics.median(row[1] for row in results[name])
        print(f"  {name:<24}{timing!s:>16}  {best / timing.median:6.2f}x{peak / 1e6:8.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"of {', '.join(SCRIPTS)}; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--texts", type=int, default=150, help="to classify or embed")
    parser.add_argument("--python", help="another interpreter to run nnkit in, with another JAX")
    parser.add_argument("--against", type=Path, help="another checkout of nnkit")
    options = parser.parse_args()
    print(machine())
    for task in options.tasks or SCRIPTS:
        race(task, options)
