"""Release 2 imported a recurrent module with one bias, the sum of PyTorch's two.

Its files of such a model fit a new import. `python -m tests.interop.peers.test_golden_imports` wrote them.
"""

import shutil

import numpy as np
import optax
import torch

import nnkit as nk
from tests.support import ROOT, close, normal

FOLDER = ROOT / "tests" / "golden" / "format-2" / "imported-lstm"
X, Y = normal(4, 5, 3), normal(4, 5, 4)


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(3, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.lstm(x)[0]


def trained(folder, epochs, **options):
    torch.manual_seed(0)
    model, state = nk.from_torch(Tagger(), torch.tensor(X))
    options |= {"loss": "mse", "optimizer": optax.adam(0.05), "progress": False, "resume": True}
    return model, nk.fit(
        model, (X, Y), state=state, epochs=epochs, checkpoint_dir=folder, **options
    )


def test_weights_and_checkpoints_of_an_imported_lstm_open(tmp_path):
    shutil.copy(FOLDER / "step-0000000002.safetensors", tmp_path)
    expected = np.load(FOLDER / "outputs.npy")
    model, run = trained(tmp_path, 2)
    predict = nk.build(model)[1]
    close(predict(run.state, X), expected)
    close(predict(nk.load_weights(FOLDER / "weights", model, x=X), X), expected)
    losses = trained(tmp_path, 3)[1].history["loss"]
    close(losses[2], np.mean((expected - Y) ** 2))


if __name__ == "__main__" and not FOLDER.exists():
    model, run = trained(FOLDER, 2, checkpoint_every=2)
    (FOLDER / ".lock").unlink()
    nk.save_weights(FOLDER / "weights", run.state)
    np.save(FOLDER / "outputs", nk.build(model)[1](run.state, X))
