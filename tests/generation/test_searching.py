"""Beams, and what edits logits."""

import itertools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from nnkit.models import generate
from tests.generation.test_generation import PROMPTS, predict_of
from tests.generation.test_generation_inputs import INPUTS, scrambled, seq2seq, started, translator
from tests.support import close, no_compilation, normal, refused, same

BIGRAM = nk.input("ids") >> nk.embedding(4, 4)


def bigram(table):
    return BIGRAM, nk.ModelState({"embedding_0": {"table": np.float32(table)}})


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


@pytest.mark.parametrize("penalty", [0, 1, 2.5, -1])
def test_enough_beams_find_the_best_of_all_rows(penalty):
    table = log_softmax(normal(4, 4, seed=3))

    def score(row):
        return table[row[:-1], row[1:]].sum() / (len(row) - 1) ** penalty

    for first in range(3):
        rows = [[first, *new] for new in itertools.product(range(4), repeat=3)]
        rows = [row[: row.index(3) + 1] if 3 in row else row for row in rows]
        tokens = generate(
            *bigram(table), [first], 3, beams=64, length_penalty=penalty, stop_token=3
        )
        same(tokens, max(rows, key=score))


def test_beams_see_past_a_greedy_choice_and_fill_a_table_with_the_stop():
    shares = [[0, 0.6, 0.4, 0], [0.3, 0.2, 0.2, 0.3], [0, 0, 0, 1], [1, 0, 0, 0]]
    with np.errstate(divide="ignore"):
        model = bigram(np.log(shares))
    same(generate(*model, [0], 2, stop_token=3), [0, 1, 0])
    same(generate(*model, np.array([[0], [2]]), 2, beams=2, stop_token=3), [[0, 2, 3], [2, 3, 3]])
    same(generate(*model, [0, 1], 0, beams=2), [0, 1])


def plain_beams(model, state, prompt, inputs, count, beams):
    kept = [(0.0, list(prompt))]
    for _ in range(count):
        longer = []
        for total, row in kept:
            ids = np.array([row + [0] * (16 - len(row))])
            logits = np.asarray(predict_of(model)(state, {**inputs, "ids": ids}))[0, len(row) - 1]
            scores = np.asarray(scrambled(log_softmax(logits))) - 1
            longer += [(total + score, [*row, token]) for token, score in enumerate(scores)]
        kept = sorted(longer, reverse=True)[:beams]
    return np.array(kept[0][1])


@pytest.mark.filterwarnings("ignore:generate has no cache")
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: translator(4, window=3), id="loop"),
        pytest.param(seq2seq, id="recurrent"),
        pytest.param(translator, id="plain", marks=pytest.mark.sweep),
        pytest.param(
            lambda: translator(inner=nk.fn(lambda x: x.cumsum(1))),
            id="none",
            marks=pytest.mark.sweep,
        ),
    ],
)
def test_caches_follow_their_beams(make):
    model, state = started(make())
    rows = [{name: a[at : at + 1] for name, a in INPUTS.items()} for at in range(3)]
    expected = [plain_beams(model, state, *pair, 6, 3) for pair in zip(PROMPTS, rows, strict=True)]
    same(
        generate(
            model, state, PROMPTS, 6, inputs=INPUTS, beams=3, process=lambda x, *_: scrambled(x) - 1
        ),
        expected,
    )


@pytest.mark.parametrize(
    ("options", "weights"),
    [({"min_p": 0.45}, [4, 3, 2, 0]), ({"min_p": 0.45, "temperature": 0.5}, [16, 9, 0, 0])],
)
def test_min_p_drops_what_is_unlikely_beside_the_best(options, weights):
    model = bigram(np.log([[4, 3, 2, 1]] * 4))
    drawn = generate(*model, np.zeros((500, 1), int), 20, key=1, **options)[:, 1:]
    shares = np.bincount(drawn.ravel(), minlength=4) / drawn.size
    close(shares, np.divide(weights, sum(weights)), 0.015)
    assert (shares > 0).tolist() == [weight > 0 for weight in weights]


@pytest.mark.parametrize("logits", [[4, 3, 2.5, 1], [-2, -3, -3.5, -9]])
def test_a_repetition_penalty_counts_each_token_of_its_row_once(logits):
    tokens = generate(*bigram([logits] * 4), [[3], [1, 0, 0]], 4, repetition_penalty=2)
    same(tokens, [np.array([3, 0, 1, 2, 0]), np.array([1, 0, 0, 2, 0, 0, 0])])


def test_process_sees_each_row_so_far():
    def total(logits, ids, lengths):
        return jax.nn.one_hot((ids.sum(1) + lengths) % 4, 4)

    rows = [[1], [2, 0, 3]]
    tokens = generate(*bigram(np.zeros((4, 4))), rows, 5, process=total)
    for row in rows * 5:
        row.append((sum(row) + len(row)) % 4)
    same(tokens, list(map(np.array, rows)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ban:
    token: int

    def __call__(self, logits, ids, lengths):
        return logits.at[:, self.token].set(-jnp.inf)


def test_process_is_read_anew_and_compiles_only_if_it_has_changed():
    model, banned = bigram([[4, 3, 2, 1]] * 4), [0]

    def ban(logits, ids, lengths):
        return logits.at[:, np.array(banned)].set(-jnp.inf)

    same(generate(*model, [3], 1, process=ban), [3, 1])
    banned.append(1)
    same(generate(*model, [3], 1, process=ban), [3, 2])
    same(generate(*model, [3], 1, process=Ban(0)), [3, 1])
    with no_compilation():
        same(generate(*model, [3], 1, process=lambda *arrays: ban(*arrays)), [3, 2])
        same(generate(*model, [3], 1, process=Ban(1)), [3, 0])


def nothing(logits, ids, lengths):
    return jnp.full_like(logits, -jnp.inf)


@pytest.mark.parametrize(
    ("options", "message", "kind"),
    [
        ({"beams": 2, "top_k": 2, "key": 0}, "does not sample", ValueError),
        ({"beams": 2, "stream": print}, "cannot stream", ValueError),
        ({"beams": 0}, "beams must be", ValueError),
        ({"length_penalty": 2}, "there is one beam", ValueError),
        ({"min_p": 0.1}, "needs a key", ValueError),
        ({"min_p": 2, "key": 0}, "min_p must be", ValueError),
        ({"repetition_penalty": 0}, "repetition_penalty must be", ValueError),
        ({"process": [abs]}, "must be a function", TypeError),
        ({"process": lambda logits, *_: logits[0]}, "must return logits", ValueError),
        ({"process": lambda logits, *_: None}, "must return logits", ValueError),
        ({"process": lambda logits, *_: np.exp(logits)}, "process is traced", TypeError),
        ({"process": nothing}, "ruled out every token", FloatingPointError),
        ({"process": nothing, "beams": 2}, "ruled out every token", FloatingPointError),
    ],
)
def test_bad_options(options, message, kind):
    with refused(message, kind):
        generate(*bigram(np.eye(4)), [0], **options)


def test_beams_say_when_logits_hold_a_nan():
    with refused("new token 2 hold a NaN", FloatingPointError):
        generate(*bigram([[0, 2, 1, 0], [0] * 4, [0, np.nan, 0, 0], [0] * 4]), [0], 2, beams=2)


def test_absurd_sizes_are_refused_before_anything_is_allocated():
    with refused("max_new_tokens can be at most 1,048,576"):
        generate(*bigram(np.eye(4)), [0], 10**12)
    with refused("beams can be at most 4,096"):
        generate(*bigram(np.eye(4)), [0], beams=10**9)
    model = nk.input("ids", (None, None)) >> nk.embedding(4, 64) >> nk.attention(2, causal=True)
    # Keys and values of 64 floats, and an id, for each position of each beam.
    size = 4096 * 2**20 * (2 * 64 * 4 + 4) / 1e9
    with refused(f"4,096 rows of up to 1,048,576 tokens needs {size:,.1f} GB", MemoryError):
        generate(model, nk.build(model)[0](0), [0], 10**6, beams=4096)
