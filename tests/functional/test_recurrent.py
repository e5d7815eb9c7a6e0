"""`scan` takes carries as people write them."""

import jax.numpy as jnp
import numpy as np
import pytest

from nnkit import functional as F
from tests.support import refused, same


def add_five(start):
    return F.scan(lambda total, _: (total + 1.0, None), start, length=5)[0]


@pytest.mark.parametrize("start", [5.0, 5, np.float32(5), np.int64(5), np.array(5.0)], ids=repr)
def test_scan_takes_any_kind_of_scalar(call, start):
    same(call(add_five, start), 10.0)


def test_scan_stacks_outputs_and_runs_backwards():
    total, sums = F.scan(lambda total, x: (total + x,) * 2, 0, np.array([1.0, 2, 3]), reverse=True)
    same(total, 6)
    same(sums, [6, 5, 3])


def test_scan_refuses_a_changing_carry_and_unequal_lengths():
    with refused(r"\(2,\) became \(4,\)"):
        F.scan(lambda c, _: (jnp.tile(c, 2), None), jnp.ones(2), length=3)
    with refused("one length"):
        F.scan(lambda c, _: (c, None), 0, jnp.ones(2), length=3)
