"""An epoch of LoRA on chats of unequal length, beside peft with transformers' Trainer.

python -m benchmarks.fine_tuning [--chats 64] [--epochs 3]

Each runs in a process of its own, on the same tokens, in batches of 4 that are grouped by length.
The peer runs under both of its allocator's settings.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.texts import prose
from benchmarks.timing import PAGES_KEPT, machine, memory

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, RANK, DROPOUT, RATE = 4, 8, 0.05, 1e-4


def conversations(count):
    """Of one to three exchanges, each message a sentence."""
    rng, roles = np.random.default_rng(0), ["user", "assistant"]
    chats = [prose(rng, 2 * rng.integers(1, 4)) for _ in range(count)]
    return [
        [{"role": roles[at % 2], "content": it} for at, it in enumerate(chat)] for chat in chats
    ]


def with_nnkit(rows, epochs, tick):
    import optax

    import nnkit as nk

    model, state = nk.models.from_pretrained(NAME)
    model, state = nk.models.lora(model, state, "*/attention", rank=RANK, dropout=DROPOUT)
    x, y, weights = ([np.array(row) for row in part] for part in rows)
    options = {"optimizer": optax.adamw(RATE), "batch_size": BATCH, "progress": False}
    callbacks = [nk.callbacks.Callback(on_epoch=tick)]
    tick()
    data = x, y, weights
    nk.fit(
        model,
        data,
        loss="cross_entropy",
        state=state,
        epochs=epochs,
        callbacks=callbacks,
        **options,
    )


def with_peft(rows, epochs, tick):
    import peft
    import transformers

    class Ticking(transformers.TrainerCallback):
        on_epoch_end = tick

    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    config = peft.LoraConfig(r=RANK, lora_dropout=DROPOUT, target_modules=targets)
    base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    examples = [
        {"input_ids": x[:1] + y, "labels": [-100, *np.where(weights, y, -100).tolist()]}
        for x, y, weights in zip(*rows, strict=True)
    ]
    collator = transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(NAME))
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=epochs,
            learning_rate=RATE,
            per_device_train_batch_size=BATCH,
            train_sampling_strategy="group_by_length",
            max_grad_norm=0,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        model = peft.get_peft_model(base, config)
        trainer = transformers.Trainer(model, arguments, collator, examples, callbacks=[Ticking()])
        tick()
        trainer.train()


def measure(side, path, epochs):
    times = []
    run = {"nnkit": with_nnkit, "peft": with_peft}[side]
    run(json.loads(path.read_text()), epochs, lambda *_, **__: times.append(time.perf_counter()))
    seconds = ", ".join(f"{taken:.1f}" for taken in np.diff(times))
    print(f"epochs of {seconds} s; a peak of {memory() / 1e6:.0f} MB")


def compare(options):
    from nnkit import models

    rows = models.pipeline(NAME).examples(conversations(options.chats))
    lengths = list(map(len, rows[0]))
    print(f"{machine()}\n{len(lengths)} chats of {min(lengths)} to {max(lengths)} tokens")
    runs = {"nnkit": ("nnkit", {}), "peft": ("peft", {}), "peft, pages kept": ("peft", PAGES_KEPT)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.json")
        path.write_text(json.dumps(rows, default=np.ndarray.tolist))
        for name in options.only or runs:
            side, settings = runs[name]
            command = [
                sys.executable,
                "-m",
                "benchmarks.fine_tuning",
                "--side",
                side,
                "--rows",
                path,
            ]
            command += ["--epochs", str(options.epochs)]
            environment = {
                key: os.environ[key] for key in os.environ.keys() - PAGES_KEPT
            } | settings
            done = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE)
            print(f"  {name:<20}{done.stdout.decode().splitlines()[-1]}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--rows", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    measure(options.side, options.rows, options.epochs) if options.side else compare(options)
