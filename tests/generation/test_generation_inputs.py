"""Decoding with windows, biases, experts and an encoder equals running the whole model again."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from nnkit.models import generate
from tests.generation.test_generation import EMBEDDED, PROMPTS, predict_of
from tests.support import labels, random_state, refused, same, swept

SOURCE = nk.input("source", (None, None))
SOURCE_MASK = nk.input("source_mask", (None, None), optional=True)
IDS = nk.input("ids", (None, None))
INPUTS = {"source": labels(31, 3, 6), "source_mask": np.arange(6)[None] < [[6], [2], [4]]}
LINEAR = {"rope_type": "linear", "factor": 3, "partial_rotary_factor": 0.5}


def branch(fragment):
    return nk.residual(nk.rms_norm() >> fragment)


def translator(depth=1, window=None, memory_of=lambda x: x, inner=lambda y: y, **cross):
    """A small T5. Its encoder ends in a repeat, and each block reads `memory_of` that."""
    tokens = nk.shared(nk.embedding(31, 16))
    x = SOURCE >> tokens
    encode = nk.attention(2).using(mask=SOURCE_MASK, bias=x >> nk.relative_position_bias(2))
    memory = x >> nk.repeat(depth, branch(encode))
    y = IDS >> tokens
    bias = y >> nk.relative_position_bias(4, buckets=6, max_distance=9, causal=True)
    attend = nk.attention(4, causal=True, kv_heads=2, window=window).using(bias=bias)
    consult = nk.attention(4, kv_heads=2, max_length=6, **cross)

    def block(y):
        context = memory_of(memory)
        return y >> branch(attend) >> branch(consult.using(context=context, mask=SOURCE_MASK))

    return y >> inner >> nk.repeat(depth, block) >> nk.rms_norm() >> nk.dense(31)


def seq2seq():
    read = nk.lstm(8, return_state=True).using(mask=SOURCE_MASK)
    state = (SOURCE >> nk.embedding(31, 8) >> read)[1]
    y = IDS >> nk.embedding(31, 8) >> nk.lstm(8).using(initial_state=state)
    return nk.multiply(y, state[0][:, None]) >> nk.dense(31)


def started(model, inputs=INPUTS):
    return model, random_state(model, {**inputs, "ids": np.zeros((3, 2), int)})


def scrambled(logits, *_):
    """Random models soon repeat one token. With this, every logit's digits decide the tokens."""
    return jnp.sin(20 * logits)


def plain_loop(model, state, prompts, count, inputs=None):
    """The tokens of `process=scrambled`, from the whole model."""
    rows = []
    for place, prompt in enumerate(prompts):
        row = list(prompt)
        for _ in range(count):
            ids = np.array([row + [0] * (16 - len(row))])
            others = {name: a[place : place + 1] for name, a in (inputs or {}).items()}
            logits = predict_of(model)(state, {**others, "ids": ids} if inputs else ids)
            row.append(np.asarray(scrambled(logits))[0, len(row) - 1].argmax())
        rows.append(np.array(row))
    return rows


ODD = nk.extract(EMBEDDED, "tokens") >> nk.fn(lambda ids: ids % 2 == 1)
MASKED = branch(nk.attention(2, causal=True, window=4).using(mask=ODD))
WEIGHED = nk.attention(2, causal=True, return_weights=True)
DECODERS = {
    "window": nk.repeat(2, branch(nk.attention(2, causal=True, window=3, rope=True))),
    "window-loop": nk.repeat(4, branch(nk.attention(4, causal=True, window=4, kv_heads=2))),
    "window-of-one": branch(nk.attention(2, causal=True, window=1)),
    "scores": branch(nk.attention(2, causal=True, scale=2, softcap=1, qk_norm=True, rope=LINEAR)),
    "masked": lambda x: x >> nk.repeat(4, MASKED) >> nk.residual(nk.gru(16).using(mask=ODD)),
    "tuples": lambda x: nk.lstm(8, return_state=True)(WEIGHED(x)[0])[0],
    "experts": nk.repeat(4, branch(nk.attention(2, causal=True)) >> branch(nk.moe(4, 8))),
}


@pytest.mark.parametrize("name", swept(DECODERS, ["window-loop", "scores", "experts", "masked"]))
def test_a_decoder_gives_the_tokens_of_a_plain_loop(name):
    model = EMBEDDED >> DECODERS[name] >> nk.dense(31)
    state = random_state(model, np.zeros((1, 2), int))
    same(
        generate(model, state, PROMPTS, 10, process=scrambled),
        plain_loop(model, state, PROMPTS, 10),
    )


TRANSLATORS = {
    "plain": translator,
    "loop-window": lambda: translator(4, window=3),
    "work-inside-the-loop": lambda: translator(4, memory_of=nk.dense(12)),
    "positions": lambda: translator(inner=nk.learned_positions(16), rope=True, window=5),
    "recurrent": seq2seq,
}


@pytest.mark.parametrize("name", swept(TRANSLATORS, ["loop-window", "recurrent"]))
def test_an_encoder_decoder_gives_the_tokens_of_a_plain_loop(name):
    model, state = started(TRANSLATORS[name]())
    expected = plain_loop(model, state, PROMPTS, 10, INPUTS)
    same(generate(model, state, PROMPTS, 10, inputs=INPUTS, process=scrambled), expected)
    assert len({token for row in expected for token in row[-10:]}) > 2


@pytest.mark.filterwarnings("ignore:generate has no cache")
@pytest.mark.parametrize(
    "inner", [nk.identity(), nk.fn(lambda x: x.cumsum(1))], ids=["cache", "none"]
)
def test_what_depends_on_the_source_alone_runs_once(inner):
    calls = []

    def counted(x):
        return jax.pure_callback(lambda x: calls.append(1) or x, x, x)

    model, state = started(translator(memory_of=nk.fn(counted), inner=inner))
    tokens = generate(
        model, state, [[1], [2], [3]], 3, inputs=INPUTS, process=scrambled, stream=len
    )
    assert len(calls) == 1
    same(tokens, plain_loop(model, state, [[1], [2], [3]], 3, INPUTS))


def test_one_prompt_takes_inputs_without_a_batch_axis():
    model, state = started(seq2seq())
    (expected,) = plain_loop(model, state, [[4]], 5, INPUTS)
    source = INPUTS["source"][0]
    for given in (source.tolist(), jnp.asarray(source), source[None].astype(np.int64)):
        same(
            generate(
                model,
                state,
                [4],
                5,
                inputs={"source": given, "source_mask": None},
                process=scrambled,
            ),
            expected,
        )


@pytest.mark.parametrize(
    ("inputs", "message", "kind"),
    [
        (None, "given in inputs=.*source", ValueError),
        (INPUTS["source"], "must be a dict", TypeError),
        ({"sources": 1}, "Unknown input 'sources'.*source", ValueError),
        ({"source": [[1, 2]]}, "a row for each of the 3 prompts", ValueError),
        ({"source": [[1], [2, 3], [4]]}, "source", ValueError),
        ({"source": [[1], [31], [4]]}, "id 31", IndexError),
        ({"source": labels(9, 3, 7)}, "7 keys, but max_length is 6", ValueError),
        ({**INPUTS, "ids": PROMPTS}, "Leave out the one", ValueError),
    ],
)
def test_bad_inputs(inputs, message, kind):
    model, state = started(translator())
    with refused(message, kind):
        generate(model, state, PROMPTS, inputs=inputs)


def test_a_mask_of_the_prompts_is_refused():
    model = nk.models.gpt2(vocab_size=9, width=8, depth=1, heads=2)
    with refused("list of prompts without padding"):
        generate(model, random_state(model), [[1, 2]], inputs={"mask": [[True, True]]})


@pytest.mark.parametrize(
    ("bias_of", "message"),
    [
        (nk.relative_position_bias(2) >> nk.tanh(), "tanh_0"),
        (nk.fn(lambda x: x[:, None, :, :1]), "fn_0"),
        (lambda x: nk.constant(np.ones((1, 2, 2, 2))), "attention_0.*bias"),
    ],
)
def test_a_bias_that_no_cache_can_follow_is_named(bias_of, message):
    model = nk.attention(2, causal=True)(EMBEDDED, bias=bias_of(EMBEDDED))
    with pytest.warns(UserWarning, match=message):
        generate(model, random_state(model, np.zeros((1, 2), int)), [1, 2], 0)


@pytest.mark.parametrize(
    ("reader", "message"),
    [
        (lambda pair: nk.add(pair[0], pair[1][:, None]), "index_"),
        (nk.fn(lambda pair: pair[0] + pair[1].sum()), "fn_0"),
    ],
)
def test_a_reader_of_the_final_state_is_named(reader, message):
    model = EMBEDDED >> nk.gru(4, return_state=True) >> reader
    with pytest.warns(UserWarning, match=message):
        generate(model, random_state(model, np.zeros((1, 4), int)), [1, 2], 0)
