"""`optimize=True` changes the program, and never the answer."""

from functools import partial

import jax
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit.training import microbatch
from nnkit.training.objective import fused_head, make_objective
from nnkit.training.objective.base import ObjectiveOptions
from tests.compiler import random_graphs
from tests.compiler.random_graphs import BATCH_NORM, DROPOUT, TANH, WIDTH, Part, draw
from tests.support import KEY, close, labels, normal, random_like, random_state, swept
from tests.training.rewrites import DATA, IDS, WHOLE, X, added_loops, eager_to_rewrite  # noqa: F401

POOL = Part(
    nk.conv(WIDTH, 2, padding="same") >> nk.relu() >> nk.max_pool(2, strides=1, padding="same"),
    None,
)
ATTENTION = Part(nk.attention(2, causal=True, dropout=0.2), None)


@pytest.mark.parametrize("seed", swept(range(20), kept=[3]))
def test_random_graphs(seed):
    leaves = [TANH, DROPOUT, POOL, ATTENTION, *[BATCH_NORM] * (seed % 2)]
    combinators = [*random_graphs.COMBINATORS, *[random_graphs._repeat] * 3]
    model = draw(seed, leaves, 2, combinators)[0] >> nk.repeat(2, nk.dense(WIDTH))
    assert added_loops(model, 1e-7) > 0
    state = random_state(model, dtype=np.float64)
    fast, plain = (nk.build(model, mode="train", optimize=flag)[1] for flag in (True, False))
    close(fast(state, DATA[0], key=KEY), plain(state, DATA[0], key=KEY), 1e-9)


@nk.layer(rowwise=True)
def declared(noisy=False, *, name=None):
    def forward(ctx, x):
        ctx.add_loss("size", x**2)
        return x + jax.random.normal(ctx.key(), x.shape, x.dtype) if noisy else x

    return forward


@pytest.mark.parametrize(
    ("fragment", "sliced"),
    [
        (nk.dropout(), True),
        (declared(), True),
        (nk.fn(lambda x: x / x.std(-1, keepdims=True)), True),
        (declared(noisy=True), False),
        (nk.batch_norm(), False),
        (nk.fn(lambda x: x / x.std(0, keepdims=True)), False),
    ],
)
def test_a_batch_is_sliced_only_where_rows_are_proved_apart(fragment, sliced):
    assert added_loops(X >> nk.scale() >> fragment) == sliced


def test_slices_are_even_and_only_for_large_batches():
    model = nk.input("x") >> nk.conv(32, 3, padding="same") >> nk.relu() >> nk.global_avg_pool()
    objective = make_objective(model, ObjectiveOptions(loss="mse"))
    x = {"x": normal(1, 32, 32, 3)}
    state = random_state(model, x)
    analysis = objective.analyze_rows(state, x, True)
    small, even, prime = (
        microbatch.rows_in_cache(analysis, state, rows) for rows in (32, 256, 251)
    )
    assert small == 32 and even in (32, 64, 128) and even <= prime < 251


BODY = nk.dense(WIDTH) >> nk.batch_norm() >> nk.dropout() >> declared()


def uneven():
    widths = iter([5, 6, WIDTH])
    return X >> nk.repeat(3, lambda x: x >> nk.dense(next(widths)))


@pytest.mark.parametrize(
    ("model", "frozen", "rolled"),
    [
        (X >> nk.repeat(3, BODY), None, True),
        (X >> nk.repeat(3, nk.repeat(2, nk.remat(BODY))), "*/kernel", True),
        (X >> nk.repeat(3, lambda x: nk.add(x >> BODY, nk.constant(1.0))), None, True),
        (X >> nk.repeat(3, BODY), "repeat_0/1/*", False),
        (X >> nk.repeat(3, nk.shared(BODY)), None, False),
        (X >> nk.dense(3) >> nk.repeat(3, BODY), None, False),
        (X >> nk.repeat(2, nk.tile((2, 1))) >> nk.max_pool(4), None, False),
        (
            nk.tie(X >> nk.repeat(3, BODY), "repeat_0/0/dense_0/bias", "repeat_0/2/dense_0/bias"),
            None,
            False,
        ),
        (uneven(), None, False),
    ],
)
@pytest.mark.slow
def test_a_repeat_is_a_loop_only_where_its_iterations_are_alike(model, frozen, rolled):
    model = model >> nk.scale() >> WHOLE
    state = random_state(model, dtype=np.float64)
    assert (added_loops(model, state=state.freeze(frozen) if frozen else state) > 0) == rolled


def test_a_value_read_from_inside_a_repeat():
    model = X >> nk.repeat(3, nk.dense(WIDTH))
    both = nk.extract(model, ("repeat_0/1", "repeat_0/2"))
    state = random_state(model)
    assert " scan[" in str(jax.make_jaxpr(nk.build(model)[1])(state, DATA[0]))
    close(nk.build(both)[1](state, DATA[0]), nk.build(both, optimize=False)[1](state, DATA[0]))


TIED = nk.tie(
    IDS >> nk.dense(9, use_bias=False), "dense_0/kernel", "embedding_0/table", transpose=True
)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (TIED, {}),
        (TIED, {"adapted": True}),
        (IDS >> nk.dense(9) >> nk.softmax(), {"metrics": ["perplexity", "f1"]}),
        (
            IDS >> nk.dense(9),
            {"loss": partial(nk.losses.focal, label_smoothing=0.1, ignore_index=2)},
        ),
        (TIED, {"precision": "bfloat16", "tolerance": 0.02}),
    ],
)
def test_a_head_fused_with_its_loss(model, options):
    data = labels(9, 7, 4), labels(9, 7, 4, seed=1), DATA[2]
    state = random_state(model, data[0], dtype=np.float64)
    if options.pop("adapted", False):
        model, state = nk.models.lora(*nk.models.quantize(model, state), "*", rank=2)
        state = state.replace(params=random_like(state.params))
    assert added_loops(model, data=data, state=state, **options) >= 1


def test_a_head_fused_with_its_loss_in_evaluation(monkeypatch):
    chunked = []
    fused = fused_head._fused
    monkeypatch.setattr(fused_head, "_fused", lambda *args: chunked.append(1) or fused(*args))
    model, data = TIED, (labels(9, 7, 4), labels(9, 7, 4, seed=1), DATA[2])
    state = random_state(model, data[0])
    fast, plain = (
        nk.evaluate(model, state, data, loss="cross_entropy", optimize=flag)
        for flag in (True, False)
    )
    assert chunked
    close(fast, plain)


def test_a_fused_head_never_holds_the_logits(monkeypatch):
    monkeypatch.setattr(fused_head, "CHUNK_LOGITS", {"cpu": 1 << 18, "accelerator": 1 << 18})
    model, x = nk.input("x") >> WHOLE >> nk.dense(4096), normal(4096, 8)
    init, step = nk.train_step(model, loss="cross_entropy", optimizer=optax.sgd(1))
    program = jax.jit(step).lower(init(0, x), x, labels(4096, 4096)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4096 * 4096 * 4 / 4
