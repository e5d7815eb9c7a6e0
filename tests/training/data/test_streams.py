"""An iterable of batches goes on where it was, or the resume is refused."""

import random

import numpy as np
import optax
import pytest

import nnkit as nk
from tests.support import normal, refused
from tests.training.runs import Crash, assert_same_run, at_step, crash

MODEL = nk.input("x", (None, 2)) >> nk.dense(1)
X, Y = normal(40, 2), normal(40)
ADAM = optax.adam(0.1)


def fit(data, folder=None, crash_at=None, **options):
    options = {"loss": "mse", "optimizer": ADAM, "epochs": 3, "progress": False} | options
    if folder is not None:
        options = {"checkpoint_dir": folder, "resume": True} | options
    if crash_at is None:
        return nk.fit(MODEL, data, **options)
    with pytest.raises(Crash):
        nk.fit(MODEL, data, callbacks=[at_step(crash_at, crash)], **options)


class Long:
    """Each pass gives the next three batches of one long stream."""

    def __init__(self):
        self.place, self.read = 0, 0

    def __iter__(self):
        while True:
            rows = slice(4 * self.place, 4 * self.place + 4)
            self.place, self.read = self.place + 1, self.read + 1
            yield X[rows], Y[rows]
            if self.place % 3 == 0:
                return

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Bookmarked(Long):
    """Each pass starts again, unless a state was loaded, which may be that of the end."""

    start = 0

    def __iter__(self):
        first, self.start = self.start, 0
        for place in range(first, 3):
            self.place, self.read = place + 1, self.read + 1
            yield X[place::3][:4], Y[place::3][:4]

    def load_state_dict(self, state):
        self.start = state["place"]


@pytest.mark.parametrize(
    ("source", "stop"), [(Long, 5), (Long, 7), (Bookmarked, 5), (Bookmarked, 6)]
)
def test_a_source_resumes_by_its_state_dict(tmp_path, source, stop):
    fit(source(), tmp_path, crash_at=stop)
    data = source()
    assert_same_run(fit(data, tmp_path), fit(source()))
    assert data.read == 1 + 9 - stop  # with one look at the first batch


@pytest.mark.parametrize("source", [Long, Bookmarked])
def test_a_source_resumes_between_epochs(tmp_path, source):
    data = source()
    fit(data, tmp_path, epochs=2)
    assert_same_run(fit(data, tmp_path), fit(source()))


def test_a_state_that_no_file_can_hold_is_refused_at_once(tmp_path):
    data = Long()
    data.state_dict = lambda: {"file": object()}
    with refused("cannot keep the state of the data"):
        fit(data, tmp_path)
    assert data.read == 1


class Shuffled:
    def __init__(self, shuffler, y=Y):
        self.shuffler, self.y = shuffler, y

    def __iter__(self):
        order = list(range(12))
        self.shuffler.shuffle(order)
        return ((X[rows], self.y[rows]) for rows in np.reshape(order, (3, 4)))


def seeded(module):
    return lambda seed: module.seed(seed) or module


@pytest.mark.parametrize(
    "shuffler", [np.random.default_rng, random.Random, seeded(np.random), seeded(random)]
)
def test_a_source_that_shuffles_goes_on_in_its_order(tmp_path, shuffler):
    expected = fit(Shuffled(shuffler(0)))
    fit(Shuffled(shuffler(0)), tmp_path / "amid", crash_at=5)
    assert_same_run(fit(Shuffled(shuffler(1)), tmp_path / "amid"), expected)
    fit(Shuffled(shuffler(0)), tmp_path / "between", epochs=1)
    with refused("differs in its data"):
        fit(Shuffled(shuffler(0), -Y[::-1]), tmp_path / "between")
    assert_same_run(fit(Shuffled(shuffler(1)), tmp_path / "between"), expected)


class Unseeded:
    def shuffle(self, order):
        np.random.default_rng().shuffle(order)


def test_an_order_that_cannot_be_had_again_is_refused_in_mid_epoch_only(tmp_path):
    fit(Shuffled(Unseeded()), tmp_path / "between", epochs=1)
    assert fit(Shuffled(Unseeded()), tmp_path / "between").train_state.step == 9

    class Reversing:
        direction = -1

        def __iter__(self):
            self.direction *= -1
            return ((X[at::10], Y[at::10]) for at in range(3)[:: self.direction])

    fit(Reversing(), tmp_path / "amid", crash_at=4)
    with refused('Batch 0 of the data is not the one.*state_dict.*resume="anyway"'):
        fit(Reversing(), tmp_path / "amid")
    assert fit(Reversing(), tmp_path / "amid", resume="anyway").train_state.step == 9


def test_noise_on_the_inputs_is_no_other_order(tmp_path):
    class Augmented:
        def __iter__(self):
            noise = np.random.default_rng().normal(size=X.shape)
            return (((X + noise)[at::10], Y[at::10]) for at in range(3))

    fit(Augmented(), tmp_path, crash_at=5)
    assert fit(Augmented(), tmp_path).train_state.step == 9


@pytest.mark.extras
@pytest.mark.parametrize("stop", [2, 5])
def test_a_shuffling_data_loader_resumes_exactly(tmp_path, stop):
    torch = pytest.importorskip("torch")

    def loaders(seed):
        torch.manual_seed(seed)
        rows = torch.utils.data.TensorDataset(torch.tensor(X[:12]), torch.tensor(Y[:12]))
        loader = torch.utils.data.DataLoader
        return {"data": loader(rows, 4, shuffle=True), "validation": loader(rows, 4)}

    fit(**loaders(0), folder=tmp_path, crash_at=stop)
    assert_same_run(fit(**loaders(1), folder=tmp_path), fit(**loaders(0)))
