"""Rows of unequal length give what each row gives alone."""

import datasets
import jax
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnkit as nk
from nnkit import models
from nnkit.training.data.ragged import few_sizes, next_size
from tests.support import close, compilations, refused, same
from tests.training.runs import Crash, at_step, crash

RNG = np.random.default_rng(0)
LENGTHS = RNG.integers(2, 15, 21)
ROWS = [RNG.integers(1, 11, length).tolist() for length in LENGTHS]
TAGS = [RNG.integers(3, size=length).tolist() for length in LENGTHS]
CLASSES = RNG.integers(3, size=len(ROWS))

IDS, MASK = nk.input("ids", (None, None)), nk.input("mask", (None, None), optional=True)
BOTH_WAYS = IDS >> nk.embedding(11, 4) >> nk.attention(1).using(mask=MASK)
CLASSIFIER = BOTH_WAYS >> nk.global_avg_pool().using(mask=MASK) >> nk.dense(3)
TAGGER = BOTH_WAYS >> nk.dense(3)
CAUSAL = IDS >> nk.embedding(11, 4) >> nk.gru(4) >> nk.dense(3)
LM = models.llama(vocab_size=11, width=8, depth=1, heads=2, hidden=8, max_length=15)
SCORES = {"loss": "cross_entropy", "metrics": ["accuracy"]}
TRAINING = SCORES | {"optimizer": optax.sgd(0.5), "progress": False}


def state_of(model):
    return jax.tree.map(lambda a: 3 * a, nk.build(model)[0](0))


def logits_alone(model, state, x):
    """Each row's, from a run on nothing but that row."""
    predict = nk.build(model)[1]
    return [
        np.asarray(
            predict(state, jax.tree.map(np.array, row, is_leaf=lambda a: isinstance(a, list)))[0]
        )
        for row in x
    ]


def scores(logits, y):
    logits = np.concatenate([np.reshape(row, (-1, row.shape[-1])) for row in logits])
    y = np.concatenate([np.reshape(row, -1) for row in y])
    logits, y = logits[y >= 0], y[y >= 0]
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(y)), y]
    return {"loss": losses.mean(), "accuracy": (logits.argmax(1) == y).mean()}


FEW = [0, 1, 2, 3, 4]  # each length compiles


def some(rows):
    return [rows[n] for n in FEW]


@pytest.mark.parametrize(
    ("model", "y"),
    [(CLASSIFIER, CLASSES), (TAGGER, TAGS), (CAUSAL, TAGS)],
    ids=["row", "token", "causal"],
)
def test_scores_equal_those_of_each_row_alone(model, y):
    state, x, y = state_of(model), some(ROWS), some(y)
    expected = scores(logits_alone(model, state, [[row] for row in x]), y)
    as_arrays = [np.array(row) for row in x]
    in_batches = [(x[:2], y[:2]), (x[2:], y[2:])]
    for data in [(x, y), (as_arrays, y), (pd.Series(x), pd.Series(y)), in_batches]:
        close(nk.evaluate(model, state, data, batch_size=2, **SCORES), expected)


def test_a_step_is_that_of_the_rows_alone_with_their_weights():
    state, x, y, weights = state_of(CAUSAL), some(ROWS), some(TAGS), np.arange(5.0)
    predict = nk.build(CAUSAL)[1]

    def loss(params):
        each = [
            optax.softmax_cross_entropy_with_integer_labels(
                predict(state.replace(params=params), np.array([row]))[0], np.array(tags)
            ).sum()
            for row, tags in zip(x, y, strict=True)
        ]
        return sum(a * w for a, w in zip(each, weights.tolist(), strict=True)) / float(
            weights @ LENGTHS[FEW]
        )

    expected = jax.tree.map(
        lambda a, g: a - 0.5 * g, state.params, jax.jit(jax.grad(loss))(state.params)
    )
    run = nk.fit(CAUSAL, (x, y, weights), state=state, batch_size=2, accumulate=3, **TRAINING)
    close(run.state.params, expected)


def collated(rows, labels):
    size = max(map(len, rows))

    def pad(rows, value):
        return np.array([row + [value] * (size - len(row)) for row in rows])

    mask = pad([[1] * len(row) for row in rows], 0)
    return {"input_ids": pad(rows, 0), "attention_mask": mask, "labels": pad(labels, -100)}


def test_labels_are_shifted_for_a_causal_language_model_and_for_no_other():
    x, state = some(ROWS), state_of(LM)
    labels = [[-100, *row[1:]] if len(row) > 3 else row for row in x]
    expected = scores(
        logits_alone(LM, state, [[row] for row in x]), [[*row[1:], -100] for row in labels]
    )
    table = datasets.Dataset.from_dict({"text": list("abcde"), "input_ids": x, "labels": labels})
    batches = [collated(x[:2], labels[:2]), collated(x[2:], labels[2:])]
    for data in (table, table.with_format("numpy"), batches, collated(x, labels)):
        close(nk.evaluate(LM, state, data, **SCORES), expected)
    init, step = nk.train_step(LM, optimizer=optax.sgd(1), **SCORES)
    close(step(init(0, start=state), collated(x, labels))[1], expected)
    for model in (TAGGER, CAUSAL):
        state = state_of(model)
        expected = nk.evaluate(model, state, (x, some(TAGS)), **SCORES)
        close(nk.evaluate(model, state, [collated(x, some(TAGS))], **SCORES), expected)


def test_an_encoder_decoder_has_a_size_for_each_side():
    model = models.t5(vocab_size=11, width=8, depth=1, heads=2, head_size=4, hidden=8)
    state, source, target = state_of(model), ROWS[:3], ROWS[3:6]
    ids = [[0, *row[:-1]] for row in target]
    alone = [{"source": [a], "ids": [b]} for a, b in zip(source, ids, strict=True)]
    expected = scores(logits_alone(model, state, alone), target)
    close(nk.evaluate(model, state, ({"source": source, "ids": ids}, target), **SCORES), expected)
    batch = {"input_ids": source, "decoder_input_ids": ids, "labels": target}
    close(nk.evaluate(model, state, batch, **SCORES), expected)


@pytest.mark.parametrize("in_batches", [False, True])
def test_many_lengths_compile_few_sizes_and_resume_exactly(tmp_path, in_batches):
    model = IDS >> nk.embedding(11, 2) >> nk.dropout(0.2) >> nk.dense(11)
    rows = [RNG.integers(11, size=length).tolist() for length in RNG.integers(10, 250, 120)]
    data = [([row], [row]) for row in rows[:30]] if in_batches else (rows, rows)
    options = TRAINING | {"batch_size": 4, "epochs": 2, "validation": None if in_batches else 0.1}
    nk.fit(model, (np.ones((4, 5), int),) * 2, **TRAINING)
    before = compilations()
    nk.fit(model, data, **options | {"validation": None})
    assert 1 < compilations() - before <= 9
    expected = nk.fit(model, data, **options)
    options |= {"checkpoint_dir": tmp_path, "resume": True}
    with pytest.raises(Crash):
        nk.fit(model, data, callbacks=[at_step(41, crash)], **options)
    run = nk.fit(model, data, **options)
    same((run.state, run.history), (expected.state, expected.history))


def test_each_row_counts_once_an_epoch():
    model = IDS >> nk.embedding(len(ROWS), 1, table_init="zeros")
    rows = [[number] * length for number, length in enumerate(LENGTHS)]
    means = {"loss": lambda p, t: p[..., 0], "optimizer": optax.sgd(1), "progress": False}
    run = nk.fit(model, (rows, rows), batch_size=4, **means)
    moved = np.asarray(run.state.params["embedding_0"]["table"])[:, 0]
    assert (moved < 0).all()
    close(moved.sum(), -6.0)  # six steps, each of which spreads 1 over its tokens


def test_a_declared_length_is_the_one_size():
    ids, mask = nk.input("ids", (None, 16)), nk.input("mask", (None, 16))
    model = ids >> nk.embedding(11, 4) >> nk.global_avg_pool().using(mask=mask) >> nk.dense(3)
    state = state_of(model)
    free = IDS >> nk.embedding(11, 4) >> nk.global_avg_pool().using(mask=MASK) >> nk.dense(3)
    data = {"ids": ROWS, "mask": [[True] * len(row) for row in ROWS]}, CLASSES
    close(nk.evaluate(model, state, data, **SCORES), nk.evaluate(free, state, data, **SCORES))


UNMASKED = IDS >> nk.embedding(11, 4)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (TAGGER, (ROWS, [*TAGS[:3], [0] * 20, *TAGS[4:]]), "In row 3, y has a length of 20"),
        (CLASSIFIER, ([[1], [], [2, 3]], [0, 1, 2]), "Row 1 of Input 'ids' is empty"),
        (CLASSIFIER, ([[1], [2, 11]], [0, 1]), "11"),
        (TAGGER, ([[1], [2, 3]], [[0], [1, 3]]), "3"),
        (UNMASKED >> nk.attention(1) >> nk.dense(3), (ROWS, TAGS), 'no input "mask".*attention_0'),
        (UNMASKED >> nk.global_avg_pool() >> nk.dense(3), (ROWS, CLASSES), "one target for a row"),
        (
            BOTH_WAYS >> nk.global_avg_pool() >> nk.dense(3),
            (ROWS, CLASSES),
            "changes with the padding",
        ),
        (BOTH_WAYS[:, -1] >> nk.dense(3), (ROWS, CLASSES), "changes with the padding"),
        (UNMASKED >> nk.batch_norm() >> nk.dense(3), (ROWS, TAGS), "batch_norm_0.*statistics"),
        (LM, {"input_ids": ROWS}, 'needs the targets as "labels"'),
        (LM, {"input_ids": ROWS, "labels": ROWS, "position_ids": ROWS}, "'position_ids'"),
        (BOTH_WAYS >> nk.dense(11), {"input_ids": ROWS, "labels": ROWS}, "labels equal the inputs"),
    ],
)
def test_bad_rows(model, data, message):
    with refused(message):
        nk.fit(model, data, **TRAINING)


def test_batches_are_left_alone_where_padding_would_show():
    model = UNMASKED >> nk.global_avg_pool() >> nk.dense(3)
    state, batches = state_of(model), [([ROWS[n]], CLASSES[n : n + 1]) for n in FEW]
    expected = scores(logits_alone(model, state, [x for x, _ in batches]), CLASSES[FEW])
    close(nk.evaluate(model, state, batches, **SCORES), expected)


@given(st.lists(st.integers(1, 5000), min_size=1), st.integers(10, 250))
def test_sizes(lengths, first):
    sizes = few_sizes(np.array(lengths), 8)
    assert len(sizes) <= 8 and sizes[-1] == max(lengths) and (np.diff(sizes) > 0).all()
    assert next_size(first, first) == first
    assert all(
        length <= next_size(length, first) <= max(1.5 * length + 1, 18) for length in lengths
    )
    assert len({next_size(length, first) for length in range(10, 251)}) <= 9
