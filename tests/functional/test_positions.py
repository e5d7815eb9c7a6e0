"""Position encodings on small inputs whose results are known."""

import jax.numpy as jnp
import numpy as np

import nnkit as nk
from nnkit import functional as F
from tests.support import close, normal, refused, run


def test_rope_scores_depend_on_distance_alone():
    q, k = normal(1, 1, 1, 8), normal(1, 1, 1, 8, seed=1)
    scores = [jnp.sum(F.rope(q, offset=at + 3) * F.rope(k, offset=at)) for at in (0, 11)]
    close(*scores)
    turned = F.rope(np.array([1.0, 1, 0, 0]).reshape(1, 1, 1, 4), base=100, offset=2)
    close(turned.ravel(), [np.cos(2), np.cos(0.2), np.sin(2), np.sin(0.2)])


def test_sinusoidal_positions():
    y = F.sinusoidal_positions(np.zeros((1, 3, 4)), base=100)
    close(y[0, 2], [np.sin(2), np.cos(2), np.sin(0.2), np.cos(0.2)])


def test_a_sequence_longer_than_its_positions():
    with refused("only 4 positions"):
        run(nk.input("x") >> nk.learned_positions(4), normal(1, 5, 2))
