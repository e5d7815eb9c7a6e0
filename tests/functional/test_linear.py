"""Embeddings never mistake one id for another."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from nnkit import functional as F
from tests.support import normal, refused


@pytest.mark.parametrize("bad", [3, -1, 2**32 + 1])
def test_an_id_out_of_range_never_gives_another_row(bad):
    table, ids = normal(3, 2), np.array([0, bad])
    init, predict = nk.build(nk.input("ids", (None,)) >> nk.embedding(3, 2))
    with refused(f"{bad} at index", IndexError):
        F.embedding(ids, table)
    with refused(f"embedding_0.*{bad} at index", IndexError):
        predict(init(0), ids)
    if bad < 4:
        for y in (jax.jit(F.embedding)(ids, table), predict(init(0), jnp.asarray(ids))):
            assert np.isnan(y).tolist() == [[False, False], [True, True]]
