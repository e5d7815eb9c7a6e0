"""Our ONNX files beside PyTorch's own exports of the same checkpoints, in ONNX Runtime on CPU.

Ours is one file with free sizes. PyTorch's is exported twice: with the same sizes free, and for
the very shape that is timed. `python -m benchmarks.onnx_export FOLDER` keeps the files there, and
uses those that it finds.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.timing import compare, in_turns, machine

RESNET = "microsoft/resnet-50"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BATCHES = (1, 8)


def inputs(name, batch):
    rng = np.random.default_rng(0)
    if name == RESNET:
        return {"images": rng.standard_normal((batch, 224, 224, 3), np.float32)}
    lengths = np.linspace(128, 64, batch)[:, None]
    ids = rng.integers(30_000, size=(batch, 128), dtype=np.int32)
    return {"ids": ids, "mask": np.arange(128) < lengths}


def as_pytorch_has_them(x):
    if "images" in x:
        return {"pixel_values": np.ascontiguousarray(np.moveaxis(x["images"], -1, 1))}
    return {"input_ids": np.int64(x["ids"]), "attention_mask": np.int64(x["mask"])}


def export_ours(name, path):
    import nnkit as nk

    model, state = nk.models.from_pretrained(name)
    start = time.perf_counter()
    nk.export(path, model, state, x=inputs(name, 2))
    print(f"{name}: nk.export took {time.perf_counter() - start:.1f} s")


def export_theirs(name, path, batch=None):
    import torch
    import transformers

    kind = (
        transformers.AutoModelForImageClassification if name == RESNET else transformers.AutoModel
    )
    x = as_pytorch_has_them(inputs(name, batch or 2))
    axes = dict.fromkeys((0, 2, 3) if name == RESNET else (0, 1), torch.export.Dim.DYNAMIC)
    torch.onnx.export(
        kind.from_pretrained(name).eval(),
        f=path,
        kwargs={key: torch.from_numpy(array) for key, array in x.items()},
        dynamic_shapes=None if batch else dict.fromkeys(x, axes),
        verbose=False,
    )


def runner(path, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    # A session's idle threads would else take the cores from the next contestant.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, x)


def files(name, folder):
    """The paths of ours, and of PyTorch's by batch size, where None is free."""
    stem = name.partition("/")[2]
    ours = folder / f"{stem}-nnkit.onnx"
    if not ours.exists():
        export_ours(name, ours)
    theirs = {batch: folder / f"{stem}-pytorch-{batch}.onnx" for batch in (None, *BATCHES)}
    for batch, path in theirs.items():
        if not path.exists():
            export_theirs(name, path, batch)
    return ours, theirs


def latency(name, folder):
    ours, theirs = files(name, folder)
    for batch in BATCHES:
        x = inputs(name, batch)
        contestants = {
            "PyTorch, fixed sizes": runner(theirs[batch], as_pytorch_has_them(x)),
            "PyTorch, free sizes": runner(theirs[None], as_pytorch_has_them(x)),
            "nnkit, free sizes": runner(ours, x),
        }
        first, *others = (run()[0] for run in contestants.values())
        for other in others:
            np.testing.assert_allclose(other, first, atol=1e-3)
        compare(f"{name}: a batch of {batch}", in_turns(contestants, 15, calls=8 // batch))


if __name__ == "__main__":
    print(machine())
    with tempfile.TemporaryDirectory() as temporary:
        for name in (RESNET, MINILM):
            latency(name, Path(sys.argv[1] if sys.argv[1:] else temporary))
