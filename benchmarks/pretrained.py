"""Pretrained models on CPU in float32, beside PyTorch and ONNX Runtime: loading and latency."""

import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import torch
import transformers

import nnkit as nk
from benchmarks.timing import compare, extra_memory, in_turns, machine
from nnkit import models

GPT2 = "openai-community/gpt2"
RESNET = "microsoft/resnet-50"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def loading(name):
    loaded = []
    start = time.perf_counter()
    peak = extra_memory(
        lambda: loaded.append(jax.block_until_ready(models.from_pretrained(name)[1]))
    )
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(loaded))
    taken = time.perf_counter() - start
    print(f"\n{name}: {size / 1e6:.0f} MB load in {taken:.1f} s, and peak at {peak / size:.2f}x")


def in_onnx_runtime(peer, x):
    """PyTorch's own export, for this very shape, with all of the runtime's optimizations."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(peer, (x,), path, input_names=["x"], verbose=False)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, options)
    feed = {"x": x.contiguous().numpy()}
    return lambda: session.run(None, feed)


def latency(name, kind, x):
    serve = nk.compile(*models.from_pretrained(name))
    peer = kind.from_pretrained(name).eval()
    theirs = torch.from_numpy(x).movedim(-1, 1)
    exported = in_onnx_runtime(peer, theirs.contiguous())
    peer = peer.to(memory_format=torch.channels_last)
    contestants = {
        "nnkit": lambda: jax.block_until_ready(serve(x)),
        "PyTorch": torch.inference_mode()(lambda: peer(theirs)),
        "ONNX Runtime": exported,
    }
    ours = jax.tree.leaves(serve(x))[0]
    np.testing.assert_allclose(ours, exported()[0], atol=1e-3)
    compare(f"{name}: an input of {x.shape}", in_turns(contestants, calls=10))


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(machine())
    loading(GPT2)
    rng = np.random.default_rng(0)
    for batch in (1, 8):
        images = rng.standard_normal((batch, 224, 224, 3), np.float32)
        latency(RESNET, transformers.AutoModelForImageClassification, images)
        latency(MINILM, transformers.AutoModel, rng.integers(30_000, size=(batch, 128)))
