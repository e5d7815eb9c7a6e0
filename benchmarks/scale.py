"""Training at scale: `python -m benchmarks.scale rows|trainer|checkpoints|loading|memory`."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import optax

import nnkit as nk
from benchmarks.timing import Timing, compare, extra_memory, in_turns, machine

DISTILBERT = "distilbert/distilbert-base-uncased"
RNG = np.random.default_rng(0)
SPREADS = {
    "evenly": lambda count: RNG.integers(10, 251, count),
    "evenly in the logarithm": lambda count: np.geomspace(10, 250, count).astype(int),
}


def texts(lengths):
    return [RNG.integers(1000, 8000, n).tolist() for n in lengths], RNG.integers(
        2, size=len(lengths)
    )


def epoch(model, state, data, batch_size):
    options = {"loss": "cross_entropy", "optimizer": optax.adamw(5e-5), "progress": False}
    return lambda: nk.fit(model, data, state=state, batch_size=batch_size, **options)


def rows():
    """An epoch of a small BERT on rows of 10 to 250 tokens, beside the same rows padded to 250."""
    model = nk.models.bert(vocab_size=8000, width=128, depth=2, heads=2, hidden=512, classes=2)
    state, compiled = nk.build(model)[0](0), []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, taken, **_: (
            event.endswith("backend_compile_duration") and compiled.append(taken)
        )
    )
    for spread, draw in SPREADS.items():
        x, y = texts(lengths := draw(1024))
        mask = np.arange(250) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int32)
        ids[mask] = np.concatenate(x)
        padded = epoch(model, state, ({"ids": ids, "mask": mask}, y), 16)
        padded()
        compiled.clear()
        epoch(model, state, (x, y), 16)()
        title = f"lengths spread {spread}: {len(compiled)} compilations, {sum(compiled):.0f} s"
        compare(
            title, in_turns({"unequal rows": epoch(model, state, (x, y), 16), "padded": padded}, 5)
        )


def trainer():
    """An epoch of DistilBERT, beside transformers' Trainer with rows grouped by length."""
    import transformers

    x, y = texts(SPREADS["evenly"](128))
    peer = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=8,
            train_sampling_strategy="group_by_length",
            max_grad_norm=0,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        examples = [
            {"input_ids": row, "labels": int(label)} for row, label in zip(x, y, strict=True)
        ]
        collator = transformers.DataCollatorWithPadding(tokenizer)
        theirs = transformers.Trainer(peer, arguments, collator, examples)
        ours = epoch(*nk.models.from_pretrained(DISTILBERT, classes=2), (x, y), 8)
        start = time.perf_counter()
        ours()
        title = (
            f"DistilBERT, 128 rows; nnkit's first epoch takes {time.perf_counter() - start:.0f} s"
        )
        compare(title, in_turns({"nnkit": ours, "Trainer": theirs.train}, 3))


def checkpoints():
    """By how much a checkpoint of 1 GB makes a run longer, beside a write that blocks."""
    state = {"big": [jax.numpy.ones(1 << 24) for _ in range(15)], "small": np.ones((512, 512), "f")}

    def step(state, batch, key):
        return state | {"small": jax.numpy.tanh(state["small"] @ state["small"])}, {}

    def stall():
        """The waits at the first and the second checkpoint, and the time that the second costs."""
        times = []
        noting = nk.callbacks.Callback(on_step=lambda _: times.append(time.perf_counter()))
        options = {"steps": 5999, "validate_every": 5999, "callbacks": [noting], "progress": False}
        with tempfile.TemporaryDirectory() as folder:
            options |= {"checkpoint_dir": folder, "checkpoint_every": 2000}
            nk.loop(step, state, np.zeros(6000), batch_size=1, **options)
            start = time.perf_counter()
            nk.save_weights(Path(folder, "blocking"), state)
            blocking = time.perf_counter() - start
        before, first, second = np.split(np.diff(times), [1995, 3995])
        return blocking, first.max(), second.max(), second.sum() - before.mean() * len(second)

    names = "a blocking write", "the first stall", "a later stall", "all time lost to that"
    timings = map(Timing.of, np.abs([stall() for _ in range(5)]).T)
    compare("a checkpoint of 1 GB", dict(zip(names, timings, strict=True)))


def loading():
    """The peak memory of each loader with `sharding=`, on eight virtual devices."""
    if len(sys.argv) > 2:
        loader, source = sys.argv[2:]
        jax.block_until_ready(jax.numpy.ones(8))
        load = nk.load if loader == "load" else nk.models.from_pretrained
        loaded = []
        peak = extra_memory(lambda: loaded.append(load(source, sharding="fsdp")[1]))
        sizes = [leaf.nbytes / 1e6 for leaf in jax.tree.leaves(loaded)]
        print(
            f"{loader}: {peak / 1e6:.0f} MB for {sum(sizes):.0f} MB, the largest of {max(sizes):.0f} MB"
        )
        return
    with tempfile.TemporaryDirectory() as folder:
        nk.save(
            file := f"{folder}/model", *nk.models.from_pretrained(name := "openai-community/gpt2")
        )
        for arguments in (["load", file], ["from_pretrained", name]):
            command = [sys.executable, "-m", "benchmarks.scale", "loading", *arguments]
            subprocess.run(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"}, check=True)


def memory():
    """The bytes on each device in a step of Llama 7B, which is lowered and never run."""
    devices = int(os.environ.get("JAX_NUM_CPU_DEVICES", 1))
    options = {"precision": "bfloat16", "remat": True, "sharding": "fsdp", "donate": True}
    init, step = nk.train_step(
        nk.models.llama(), loss="cross_entropy", optimizer=optax.adamw(1e-4), **options
    )
    state = jax.jit(lambda: init(0)).lower().compile().out_info
    ids = jax.ShapeDtypeStruct((devices, 2048), "int32")
    used = jax.jit(step, donate_argnums=0).lower(state, ids, ids).compile().memory_analysis()
    sizes = used.argument_size_in_bytes / 1e9, used.temp_size_in_bytes / 1e9
    print(
        f"{devices} devices: {sizes[0]:.1f} GB of state and {sizes[1]:.1f} GB of temporaries each"
    )


if __name__ == "__main__":
    print(machine())
    globals()[sys.argv[1]]()
