"""Samples follow their distribution, however many candidates it takes to find them."""

import jax
import numpy as np
import pytest

from nnkit.generation import sampling
from nnkit.generation.params import sampling_params
from tests.support import no_compilation, normal


def shares_of(logits, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits)
    shares = np.exp((logits[order] - logits.max()) / temperature)[:top_k].astype(float)
    shares = shares[np.cumsum(shares) - shares < top_p * shares.sum()]
    shares = shares[shares >= min_p]
    return order[: len(shares)], shares / shares.sum()


def test_any_settings_share_one_program_and_give_their_distribution(monkeypatch):
    monkeypatch.setattr(sampling, "_CANDIDATES", (3, 9))
    logits, count = 2 * normal(40), 4000
    choose = jax.jit(jax.vmap(sampling.choose, (None, None, 0)))
    steps = np.arange(count, dtype=np.int32)
    choose(logits[None], sampling_params(temperature=1, key=0), steps)
    cases = [{"top_k": k} for k in (1, 3, 4, 9, 20, 40, 10**12)]
    cases += [{"top_p": p} for p in (0.01, 0.5, 0.9, 0.99, 1)] + [{"min_p": p} for p in (0.5, 0.02)]
    cases += [{"temperature": t} for t in (0.3, 3)] + [
        {"temperature": 3, "top_k": 20, "top_p": 0.3}
    ]
    for options in cases:
        with no_compilation():
            drawn = np.asarray(choose(logits[None], sampling_params(key=1, **options), steps))[:, 0]
        tokens, shares = shares_of(logits, **options)
        counts = np.bincount(drawn, minlength=40)[tokens]
        assert counts.sum() == count, options
        assert np.cumsum(counts) / count == pytest.approx(np.cumsum(shares), abs=0.025), options
        assert (counts[shares > 0.004] > 0).all(), options
