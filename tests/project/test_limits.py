"""Sizes that no machine could serve are refused at once."""

import jax
import pytest

import nnkit as nk
from nnkit import models
from tests.support import refused

HUGE = nk.input("x", (None, 1024, 1024, 4096)) >> nk.flatten() >> nk.dense(4096)


def test_weights_larger_than_memory_are_refused_with_their_size():
    init = nk.build(HUGE)[0]
    with refused(r"70,368\.7 GB.*'dense_0/kernel', of shape \(4294967296, 4096\)", MemoryError):
        init(0)
    assert jax.eval_shape(lambda: init(0)).params["dense_0"]["kernel"].shape == (2**32, 4096)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nk.repeat(10**9, nk.relu()),
        lambda: nk.input("x") >> nk.repeat(10**4, nk.repeat(10**4, nk.relu())),
        lambda: nk.split(nk.input("x"), 10**9),
        lambda: models.resnet(depths=[10**9] * 4),
        lambda: models.gemma3_text(depth=10**9),
        lambda: models.gpt2(depth=10**9),
    ],
)
def test_the_number_of_layers_has_a_limit(make):
    with refused("100000"):
        make()


def test_a_rank_has_a_limit():
    model = models.mlp(2, [2], 2)
    with refused("rank must be at most 16384"):
        models.lora(model, nk.build(model)[0](0), "*", rank=10**9)
