"""2,000 sentences of mixed lengths, embedded on CPU in float32 beside sentence-transformers.

python -m benchmarks.embedding [prose] [words]
"""

import sys

import numpy as np
import transformers
from sentence_transformers import SentenceTransformer

from benchmarks.texts import prose, words
from benchmarks.timing import Timing, compare, machine, seconds
from nnkit import models

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
COUNT = 2000


def measure(title, texts):
    embed = models.pipeline(MINILM)
    peer = SentenceTransformer(MINILM, device="cpu")
    vectors = {}
    contestants = {
        "nnkit": lambda: vectors.update(ours=embed(texts, progress=False)),
        "sentence-transformers": lambda: vectors.update(theirs=peer.encode(texts)),
    }
    lengths = embed.encode(texts)["mask"].sum(1)
    print(f"\n{title}: {lengths.min()} to {lengths.max()} tokens, {lengths.mean():.0f} on average")
    for name, function in contestants.items():
        print(f"  {name}'s first call: {seconds(function):.1f} s")
    np.testing.assert_allclose(vectors["ours"], vectors["theirs"], atol=1e-5)
    rounds = [[seconds(function) for function in contestants.values()] for _ in range(5)]
    timings = map(Timing.of, zip(*rounds, strict=True))
    compare("after that", dict(zip(contestants, timings, strict=True)))


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    print(machine())
    # Run one alone for its true first call: the second finds the first one's programs compiled.
    for workload in [prose, words]:
        if workload.__name__ in sys.argv[1:] or not sys.argv[1:]:
            measure(workload.__name__, workload(np.random.default_rng(0), COUNT))
