"""What is proved of rows and of positions is true, and what users commonly write is proved."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit import functional as F
from nnkit.compiler.independence.proof import is_independent
from nnkit.compiler.independence.rows import Rows, analyze_rows
from nnkit.compiler.programs import Program
from nnkit.graph.graph import Graph
from tests.layers.table import TABLE, case
from tests.support import close, normal, random_state

W = normal(4, 4)
IDS = np.array([2, 0])

# Functions of `(batch, time, 4)`, with the axes of the first two that each leaves apart.
FUNCTIONS = {
    "gelu": (jax.nn.gelu, {0, 1}),
    "dense": (lambda x: F.dense(x, W), {0, 1}),
    "einsum": (lambda x: jnp.einsum("btc,btd->btcd", x, x), {0, 1}),
    "softmax": (jax.nn.softmax, {0, 1}),
    "norm": (lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True), {0, 1}),
    "merged": (lambda x: jnp.where(x.reshape(-1, 4) > 0, 1.0, 2.0).reshape(x.shape), {0, 1}),
    "channels": (lambda x: jnp.concatenate([x[..., IDS], x[..., ::-1], x[..., 1:]], -1), {0, 1}),
    "stack": (lambda x: jnp.stack(jnp.split(x, 2, -1), -1), {0, 1}),
    "top": (lambda x: jax.lax.top_k(x, 2)[0] * jnp.sort(x)[..., :2], {0, 1}),
    "one hot": (lambda x: jax.nn.one_hot(x.argmax(-1), 4), {0, 1}),
    "take along": (lambda x: jnp.take_along_axis(x, x.argmax(-1, keepdims=True), -1), {0, 1}),
    "table": (lambda x: jnp.asarray(W)[(x > 0).astype(int)], {0, 1}),
    "set": (lambda x: x.at[..., 0].set(0), {0, 1}),
    "ones": (jnp.ones_like, {0, 1}),
    "loop": (lambda x: jax.lax.fori_loop(0, 3, lambda _, y: jnp.sin(y) + x, x), {0, 1}),
    "fft": (lambda x: jnp.fft.rfft(x).real, {0, 1}),
    "running sum": (lambda x: x.cumsum(1), {0}),
    "flatten": (lambda x: x.reshape(x.shape[0], -1), {0}),
    "first": (lambda x: x - x[:, :1], {0}),
    "conv": (lambda x: F.conv(x, jnp.stack([W, W]), padding="causal"), {0}),
    "shift": (lambda x: jax.lax.pad(x, 0.0, [(0, 0, 0), (1, -1, 0), (0, 0, 0)]), {0}),
    "pool": (lambda x: F.avg_pool(x, 2, strides=1, padding="same"), {0}),
    "scores": (lambda x: jax.nn.softmax(x @ x.mT) @ x, {0}),
    "length": (lambda x: x / x.shape[1], {0}),
    "count": (lambda x: x + jnp.ones_like(x).sum(1, keepdims=True), {0}),
    "positions": (lambda x: x + jnp.arange(x.shape[1], dtype=x.dtype)[None, :, None], {0}),
    "recurrent": (lambda x: F.rnn(x, W, W)[0], {0}),
    "centered": (lambda x: x - x.mean(0, keepdims=True), {1}),
    "reversed": (lambda x: x[::-1], {1}),
    "rolled": (lambda x: jnp.roll(x, 1, 0), {1}),
    "sorted": (lambda x: jnp.sort(x, 0), {1}),
    "first row set": (lambda x: x.at[0].set(0), {1}),
    "picked by value": (lambda x: x[x.argmax((-1), keepdims=True)[:, 0, 0]], set()),
    "scrambled": (lambda x: x.swapaxes(0, 1).reshape(x.shape), set()),
    "two layouts": (
        lambda x: (x.reshape(-1, 4) + x.swapaxes(0, 1).reshape(-1, 4)).reshape(x.shape),
        set(),
    ),
    "size": (lambda x: x / x.size, set()),
    "branch": (lambda x: jax.lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x), set()),
    "noise": (lambda x: x + jax.random.normal(jax.random.key(0), x.shape), set()),
    "callback": (lambda x: jax.debug.callback(lambda _: None, x) or x, set()),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_is_proved_of_a_function(name):
    function, axes = FUNCTIONS[name]
    x = [jax.ShapeDtypeStruct((3, 5, 4), np.float32)]
    assert {axis for axis in (0, 1) if is_independent(function, x, axis)} == axes


def rows_of(model, x, training=True):
    return analyze_rows(Program(Graph(model)), random_state(model, x), x, training).rows


# The rows of the layer table that do not keep a batch's rows apart in training.
NOT_APART = {
    **dict.fromkeys(["batch_norm", "batch_norm-masked", "shared", "remat"], Rows.MASKED),
    **dict.fromkeys(["broadcast_to", "mean", "add", "subtract", "cond"], Rows.MIXED),
}


@pytest.mark.parametrize("name", TABLE)
def test_every_layer_keeps_rows_apart_where_it_can(name):
    _, x = case(name)
    inputs = [nk.input(key, dtype=a.dtype) for key, a in x.items()]
    assert rows_of(TABLE[name][0](*inputs), x) == NOT_APART.get(name, Rows.INDEPENDENT)


def writing(write, **promises):
    @nk.layer(**promises)
    def writer(*, name=None):
        def forward(ctx, x):
            write(ctx, x)
            return x

        return forward

    return writer()


def keep_mean(ctx, x):
    ctx.buffer("mean", (), "zeros")
    ctx.update("mean", x.mean())


def keep_real_mean(ctx, x):
    ctx.buffer("mean", (), "zeros")
    real = jnp.ones(x.shape[0], bool) if ctx.example_mask is None else ctx.example_mask
    ctx.update("mean", x.mean(where=real[:, None]))


def with_rule(decorate):
    @decorate
    def function(x):
        return x

    if decorate is jax.custom_jvp:
        function.defjvps(lambda tangent, *_: tangent - tangent.mean(0, keepdims=True))
    else:
        function.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.abs(g).max(),))
    return nk.fn(function)


X = nk.input("x", (None, 4))
SUM = writing(lambda ctx, x: ctx.add_loss("size", jnp.square(x).sum()), rowwise=True)


@pytest.mark.parametrize(
    ("fragment", "rows"),
    [
        (writing(lambda ctx, x: ctx.add_loss("size", x**2)), Rows.INDEPENDENT),
        (
            writing(lambda ctx, x: ctx.add_loss("size", ctx.param("w", (2,), "ones").sum())),
            Rows.INDEPENDENT,
        ),
        (writing(lambda ctx, x: ctx.add_loss("size", ctx.param("w", (2,), "ones"))), Rows.MIXED),
        (writing(lambda ctx, x: ctx.add_loss("size", x - x.mean())), Rows.MIXED),
        (SUM, Rows.MIXED),
        (writing(lambda ctx, x: ctx.add_loss("size", x.mean()), rowwise=True), Rows.MIXED),
        (writing(lambda ctx, x: ctx.call(SUM, x, name="inner"), rowwise=True), Rows.MIXED),
        (writing(keep_mean, rowwise=True), Rows.MIXED),
        (writing(keep_real_mean, rowwise=True), Rows.MASKED),
        (writing(keep_real_mean), Rows.MIXED),
        (writing(lambda ctx, x: ctx.key(), rowwise=True), Rows.MASKED),
        (writing(lambda ctx, x: jax.debug.print("{}", x), rowwise=True), Rows.INDEPENDENT),
        (writing(lambda ctx, x: jax.debug.print("{}", x)), Rows.MIXED),
        (with_rule(jax.custom_jvp), Rows.MIXED),
        (with_rule(jax.custom_vjp), Rows.MIXED),
        (nk.dense(4, activation=nk.gelu(approximate=False)), Rows.INDEPENDENT),
        (nk.dense(4, activation=nk.softmax(0)), Rows.MIXED),
        (nk.layer_norm(axis=0, use_scale=False, use_bias=False), Rows.MIXED),
        (lambda x: x[:, 0] >> nk.softmax(), Rows.MIXED),
        (lambda x: nk.add(x, x[::-1]), Rows.MIXED),
        (lambda x: nk.add(x, x >> nk.mean(0)), Rows.MIXED),
        (lambda x: nk.add(x, nk.constant(np.ones(4)) >> nk.dropout()), Rows.MIXED),
        (lambda x: nk.hook(x >> nk.relu(), nk.relu, backward=print), Rows.MIXED),
    ],
)
def test_what_a_layer_does_beside_its_output_counts(fragment, rows):
    assert rows_of(X >> fragment, {"x": normal(3, 4)}) == rows


def test_a_rule_for_the_gradient_does_not_matter_in_inference():
    assert rows_of(X >> with_rule(jax.custom_vjp), {"x": normal(3, 4)}, False) == Rows.INDEPENDENT


def test_a_scalar_loss_is_that_of_the_plain_batch(monkeypatch):
    monkeypatch.setattr("nnkit.training.microbatch.SLICE_BYTES", 1)
    model, x = X >> SUM >> nk.scale(), normal(7, 4)
    options = {"loss": "mse", "batch_size": 4}
    run = nk.fit(model, (x, x), optimizer=optax.sgd(0), shuffle=False, progress=False, **options)
    expected = (4 * (x[:4] ** 2).sum() + 3 * (x[4:] ** 2).sum()) / 7
    close(run.history["size"][0], expected)
    close(nk.evaluate(model, run.state, (x, x), **options)["size"], expected)
