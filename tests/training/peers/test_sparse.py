"""`sparse=True` agrees with PyTorch's sparse embeddings."""

import optax
import pytest
import torch

import nnkit as nk
from tests.support import close, labels, normal

# SparseAdam adds its epsilon before the correction of the bias, and optax after. This one is nil.
TINY = 1e-20
OPTIMIZERS = {
    "SparseAdam": (optax.adam(0.1, eps=TINY), lambda p: torch.optim.SparseAdam(p, 0.1, eps=TINY)),
    "SGD": (optax.sgd(0.1), lambda p: torch.optim.SGD(p, 0.1)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_with_repeated_ids_padding_and_accumulation(name):
    ours, theirs = OPTIMIZERS[name]
    x, y, start = labels(30, 24, 3), normal(24, 3, 4), normal(30, 4)
    padding = int(x[0, 0])
    table = nk.embedding(30, 4, sparse=True, padding_id=padding, name="words")
    run = nk.fit(
        nk.input("x", (None, 3), "int32") >> table,
        (x, y),
        loss="mse",
        optimizer=ours,
        state={"words": {"table": start}},
        batch_size=2,
        accumulate=2,
        shuffle=False,
        progress=False,
    )
    peer = torch.nn.Embedding.from_pretrained(torch.tensor(start), False, padding, sparse=True)
    optimizer = theirs(list(peer.parameters()))
    for step in torch.arange(24).reshape(6, 2, 2).numpy():
        optimizer.zero_grad()
        for rows in step:
            loss = torch.nn.functional.mse_loss(peer(torch.tensor(x[rows])), torch.tensor(y[rows]))
            (loss / 2).backward()
        optimizer.step()
    close(run.state.params["words"]["table"], peer.weight.detach().numpy())
