"""A long list runs in batches of few shapes, and keeps its order."""

import numpy as np
import pytest

import nnkit as nk
from nnkit import models
from nnkit.pipelines import batching
from nnkit.pipelines.batching import bucket_by_length
from tests.pipelines.checkpoints import TEXTS, VOCABULARY
from tests.support import (
    close,
    compilations,
    labels,
    no_compilation,
)


def mean_of_tokens(folder, text):
    """From the bare model, on one text without padding."""
    model, state = models.from_pretrained(folder)
    ids = [VOCABULARY.index(token) for token in ["[CLS]", *text.split(), "[SEP]"]]
    return nk.build(model)[1](state, np.array([ids]))["hidden"][0].mean(0)


@pytest.mark.slow
def test_a_long_list_keeps_its_order_compiles_little_and_shows_progress(embed, folders, capsys):
    texts = [
        " ".join(VOCABULARY[5 + token] for token in labels(26, n % 60, seed=n)) for n in range(300)
    ]
    before = compilations()
    vectors = embed(texts)
    assert compilations() - before <= 6
    printed = capsys.readouterr()
    assert "300/300 texts" in printed.err and not printed.out
    for place in (0, 17, 299):
        close(vectors[place], mean_of_tokens(folders["sentence-embedding"], texts[place]), 1e-4)
    with no_compilation():
        close(embed(texts[::-1], progress=False), vectors[::-1], 1e-4)
    embed(TEXTS)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("count", [1, 7, 300, 5000])
@pytest.mark.parametrize("batch_size", [None, 3])
def test_batches_hold_each_text_once_in_few_sizes(count, batch_size):
    lengths = (1 + labels(500, count)).tolist()
    batches = bucket_by_length(lengths, 500, 1024, batch_size or 1024)
    assert sorted(place for batch in batches for place in batch.indices) == list(range(count))
    for places, rows, length in batches:
        assert len(places) <= rows <= (batch_size or 1024)
        assert max(lengths[place] for place in places) <= length <= 500
    assert len({batch.length for batch in batches}) <= 24


@pytest.mark.parametrize("count", [0, 1, 40, 150])
@pytest.mark.parametrize("price", [100, 2000, 1e9])
def test_a_price_gives_fewer_shapes_only_where_they_cost_less(count, price):
    lengths = (1 + labels(90, count)).tolist()
    plain, priced = (bucket_by_length(lengths, 90, 1024, 1024, at) for at in (0, price))
    assert sorted(place for batch in priced for place in batch.indices) == list(range(count))
    for places, rows, length in priced:
        assert len(places) <= rows and max(lengths[place] for place in places) <= length <= 90

    def cost(batches):
        shapes = {batch[1:] for batch in batches}
        return sum(rows * length for _, rows, length in batches) + price * len(shapes)

    assert cost(priced) <= cost(plain)
    assert price < 1e9 or len({batch[1:] for batch in priced}) <= 1


def test_a_short_list_compiles_once_until_the_pipeline_has_read_much(embed, monkeypatch):
    monkeypatch.setattr(batching, "_FIRST_BATCHES", 3)
    shapes = []
    call = batching.BatchRunner._output

    def recorded(runner, compiled, inputs):
        shapes.append(inputs["ids"].shape)
        return call(runner, compiled, inputs)

    monkeypatch.setattr(batching.BatchRunner, "_output", recorded)
    embed, texts = embed.replace(), ["a " * 50] * 16 + ["b c"] * 4
    first = embed(texts)
    with no_compilation():
        embed(texts)
    assert len(set(shapes)) == 1
    close(embed(texts), first, 1e-5)
    assert set(shapes[4:]) == {(16, 64), (4, 16)}
