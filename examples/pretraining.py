"""A small GPT, pretrained by steps on an endless Grain stream, across all devices.

Its text is the source of Python's own library, a byte to a token. Run it again with the same
--checkpoints, a folder or a URL, and it goes on where it was. For several hosts, pass --hosts.
"""

import argparse
import sysconfig
from pathlib import Path

import grain
import jax
import numpy as np
import optax

import nnkit as nk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--checkpoints", default="pretraining")
parser.add_argument("--hosts", action="store_true", help="this is one process of several")
args = parser.parse_args()
if args.hosts:
    jax.distributed.initialize()

LENGTH, BATCH = 64, 16
files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
text = np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)
windows = text[: len(text) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1).astype(np.int32)
own = windows[jax.process_index() :: jax.process_count()]
held, train = own[::200], np.delete(own, np.s_[::200], axis=0)

# Without repeat(), a Grain data set would come in the same order at every pass.
stream = grain.MapDataset.source(train).shuffle(seed=0).repeat()
stream = stream.batch(BATCH // jax.process_count()).map(lambda rows: (rows[:, :-1], rows[:, 1:]))

model = nk.models.gpt2(
    vocab_size=256,
    max_length=LENGTH,
    width=128,
    depth=2,
    heads=4,
    dropout=0.0,
    attention_dropout=0.0,
)
# The schedule does not depend on --steps, so that a finished run can be made longer.
rate = optax.warmup_constant_schedule(0, 3e-3, 30)
run = nk.fit(
    model,
    stream,
    loss="cross_entropy",
    optimizer=optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate)),
    steps=args.steps,
    validation=(held[:, :-1], held[:, 1:]),
    validate_every=250,
    remat=True,
    sharding="fsdp",
    per_host=True,
    checkpoint_dir=args.checkpoints,
    resume=True,
)
print(f"bits a byte on held-out text: {run.history['val_loss'][-1] / np.log(2):.2f}")
