"""Pure functions on small inputs whose results are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from nnkit import functional as F
from tests.support import KEY, check_gradient, close, normal, refused, run, same


def line(*values):
    """One example of one channel."""
    return np.float32(values).reshape(1, -1, 1)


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


def test_elementwise_uses_its_derivative_everywhere(call):
    function, x = F.elementwise(jnp.square, add_five), jnp.array([[3.0, 4.0]])
    same(call(jax.grad(function), 3.0), 8)
    same(call(jax.grad(lambda x: function(x).sum()), x), [[8, 9]])
    same(call(lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1], x), [[8, 9]])
    _, predict = nk.build(nk.input("x") >> nk.elementwise(jnp.square, add_five))
    same(predict(nk.ModelState(), x), [[9, 16]])
    same(call(jax.grad(lambda x: predict(nk.ModelState(), x).sum()), x), [[8, 9]])


def test_attention_with_every_key_hidden_gives_zero(call):
    def attend(value):
        zeros = jnp.zeros((1, 2, 1, 1))
        return F.attention(zeros[:, :1], zeros, value, mask=np.zeros((1, 2), bool)).sum()

    same(call(jax.value_and_grad(attend), line(10, 30)[..., None]), (0, np.zeros((1, 2, 1, 1))))


def test_causal_attention_aligns_the_last_query_with_the_last_key(call):
    zeros = jnp.zeros((1, 3, 1, 1))
    y = call(
        lambda v: F.attention(zeros[:, :1], zeros, v, causal=True), line(10, 20, 30)[..., None]
    )
    close(y.item(), 20)


def test_attention_ignores_whatever_padding_holds():
    q, k, v = (normal(1, 3, 2, 4, seed=i) for i in range(3))
    spoiled = [np.concatenate([a, np.full_like(a, np.nan)], 1) for a in (k, v)]
    attend = jax.jit(F.attention)
    close(attend(q, *spoiled, mask=np.arange(6)[None] < 3), attend(q, k, v))
    with refused(r"\(batch, keys\)"):
        F.attention(q, k, v, mask=np.ones((1, 3, 3), bool))


def test_rope_scores_depend_on_distance_alone():
    q, k = normal(1, 1, 1, 8), normal(1, 1, 1, 8, seed=1)
    scores = [jnp.sum(F.rope(q, offset=at + 3) * F.rope(k, offset=at)) for at in (0, 11)]
    close(*scores)
    turned = F.rope(np.array([1.0, 1, 0, 0]).reshape(1, 1, 1, 4), base=100, offset=2)
    close(turned.ravel(), [np.cos(2), np.cos(0.2), np.sin(2), np.sin(0.2)])


def test_sinusoidal_positions():
    y = F.sinusoidal_positions(np.zeros((1, 3, 4)), base=100)
    close(y[0, 2], [np.sin(2), np.cos(2), np.sin(0.2), np.cos(0.2)])


@pytest.mark.parametrize("x", [np.float32([10000, 10001, 10002]), np.float16([-400, 0, 400])])
def test_normalization_survives_large_values(call, x):
    expected = [-1.2247, 0, 1.2247]
    close(call(F.layer_norm, x), expected, 1e-3)
    close(call(F.instance_norm, x.reshape(1, 3, 1)).ravel(), expected, 1e-3)
    close(call(lambda x: F.group_norm(x, groups=1), x[None])[0], expected, 1e-3)
    column = x[:, None]
    close(call(lambda x: F.batch_norm(x, *F.batch_statistics(x)[:2]), column)[:, 0], expected, 1e-3)


@pytest.mark.parametrize(
    ("padding", "expected"), [("same", [6, 7]), (1, [3, 9]), ("causal", [1, 6]), ("valid", [6])]
)
def test_convolution_padding(call, padding, expected):
    y = call(lambda x: F.conv(x, jnp.ones((3, 1, 1)), strides=2, padding=padding), line(1, 2, 3, 4))
    same(y.ravel(), expected)


def test_transposed_convolution_does_not_mirror(call):
    kernel = np.array([1.0, 10, 100]).reshape(3, 1, 1)
    y = call(lambda x: F.conv_transpose(x, kernel, strides=2), line(1, 2))
    same(y.ravel(), [1, 10, 102, 20, 200])


@pytest.mark.parametrize("channels", [(2, 3), (3, 3)])
def test_transposed_convolution_is_the_adjoint(channels):
    x, kernel, y = normal(1, 4, channels[0]), normal(3, *channels), normal(1, 8, channels[1])
    there = F.conv_transpose(x, kernel, strides=2, padding="same")
    back = F.conv(y, kernel.swapaxes(1, 2), strides=2, padding="same")
    close(jnp.vdot(there, y), jnp.vdot(x, back))


def test_average_pooling_does_not_count_padding(call):
    y = call(lambda x: F.avg_pool(x, 2, strides=1, padding="same"), line(1, 2))
    same(y.ravel(), [1.5, 2])


@pytest.mark.parametrize("pool", [F.avg_pool, F.max_pool, F.lp_pool])
def test_a_window_longer_than_the_input(pool):
    with refused("does not fit"):
        pool(line(1, 2), 3)


def test_blur_pool_is_a_binomial_filter_with_reflected_borders():
    close(jax.jit(F.blur_pool)(line(0, 4, 8, 20, 0)), line(2, 10, 10))


def test_global_pools_leave_out_what_is_masked():
    x, mask = np.concatenate([line(-3, -4, np.nan)] * 2), np.array([[1, 1, 0], [0, 0, 0]])
    close(jax.jit(F.global_avg_pool)(x, mask=mask), [[-3.5], [0]])
    close(jax.jit(F.global_max_pool)(x, mask=mask), [[-3], [0]])
    close(jax.jit(F.global_lp_pool)(x, mask=mask), [[5], [0]])
    close(jax.jit(lambda x: F.adaptive_lp_pool(x, 2))(line(3, 4, 5, 12)), line(5, 13))


def test_an_image_without_its_channel_axis():
    with refused("conv_0.*channel axis may be missing"):
        run(nk.input("x") >> nk.conv(8, (3, 3)), normal(8, 5, 5))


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


def test_a_sequence_longer_than_its_positions():
    with refused("only 4 positions"):
        run(nk.input("x") >> nk.learned_positions(4), normal(1, 5, 2))


A, B, V = (normal(*shape, dtype=np.float64) for shape in [(3, 3), (1, 3, 3), (3,)])
IMAGE = normal(2, 5, 6, 2, dtype=np.float64)
UNARY = {
    "index": (lambda x: x[[0, 0, 2]], lambda a: a[[0, 0, 2]], A),
    "slice": (lambda x: x[:, ::-2], lambda a: a[:, ::-2], A),
    "negative": (nk.negative(), np.negative, A),
    "transpose": (nk.transpose(), np.transpose, A),
    "tile": (nk.tile((2, 1, 2)), lambda a: np.tile(a, (2, 1, 2)), A),
    "reshape": (nk.reshape((6, -1)), lambda a: a.reshape(2, 6, 10), IMAGE),
    "sum": (nk.sum(0), lambda a: a.sum(0), A),
    "mean": (nk.mean(None), np.mean, A),
    "max": (nk.max(keepdims=True), lambda a: a.max(-1, keepdims=True), A),
    "std": (nk.std(0, ddof=1), lambda a: a.std(0, ddof=1), A),
    "broadcast": (nk.broadcast_to((2, 3)), lambda a: np.broadcast_to(a, (2, 3)), V),
}
BINARY = {
    "add": (nk.add, np.add, B, V),
    "subtract": (nk.subtract, np.subtract, V, A),
    "multiply": (nk.multiply, np.multiply, A, B),
    "concatenate": (lambda *n: nk.concatenate(n, axis=0), lambda *a: np.vstack(a), A, A * 2),
    "dot": (nk.dot, np.dot, V, V * 2),
    "matrix-matrix": (nk.matmul, np.matmul, B, A),
    "matrix-vector": (nk.matmul, np.matmul, A, V),
    "left-turned": (lambda a, b: nk.matmul(a, b, transpose_a=True), lambda a, b: a.T @ b, A, V),
    "right-turned": (lambda a, b: nk.matmul(a, b, transpose_b=True), lambda a, b: a @ b.T, V, A),
    "both-turned": (
        lambda a, b: nk.matmul(a, b, transpose_a=True, transpose_b=True),
        lambda a, b: a.mT @ b.mT,
        B,
        A,
    ),
}


@pytest.mark.parametrize("name", UNARY | BINARY)
def test_arithmetic_in_a_pipeline_with_each_side_constant(name, x64):
    fragment, reference, *arrays = (UNARY | BINARY)[name]
    for live, x in enumerate(arrays):
        nodes = [nk.constant(array) for array in arrays]
        nodes[live] = nk.input("x", x.shape)  # a fixed shape, as there is no batch axis
        _, predict = nk.build(fragment(*nodes))
        close(predict(nk.ModelState(), x), reference(*arrays), 1e-12)
        check_gradient(lambda x, predict=predict: predict(nk.ModelState(), x), x)


def test_arithmetic_refuses_what_numpy_would_grow_or_jax_would_clamp():
    x = {"a": normal(3, 1), "b": normal(3)}
    with refused("broadcast_to"):
        run(nk.add(nk.input("a", (3, 1)), nk.input("b", (3,))), x)
    with refused("index_0.*out of bounds", IndexError):
        run(nk.input("a")[:, 1], x["a"])


def test_stop_gradient():
    x = nk.input("x")
    _, predict = nk.build(nk.multiply(x, x >> nk.stop_gradient()))
    same(jax.grad(lambda x: predict(nk.ModelState(), x))(jnp.float32(3)), 3)


@pytest.mark.parametrize(
    ("name", "variance"),
    [
        ("glorot_uniform", 2 / 1080),
        ("glorot_normal", 2 / 1080),
        ("he_uniform", 2 / 360),
        ("he_normal", 2 / 360),
        ("lecun_uniform", 1 / 360),
        ("lecun_normal", 1 / 360),
        ("normal", 0.02**2),
        ("truncated_normal", 0.7737 * 0.02**2),
        ("uniform", 0.1**2 / 12),
    ],
)
def test_initializers_have_their_variance(name, variance):
    key = jax.random.key(0, impl="rbg")  # threefry takes seconds to compile for four axes
    values = np.asarray(getattr(nk.initializers, name)()(key, (3, 3, 40, 80), jnp.float32))
    assert abs(values.var() / variance - 1) < 0.04
    assert abs(values.mean()) < 0.03 * variance**0.5


def test_structured_initializers():
    matrix = np.asarray(nk.initializers.orthogonal(2.0)(KEY, (6, 4), jnp.float32))
    close(matrix.T @ matrix, 4 * np.eye(4))
    x = normal(1, 5, 5, 3)
    close(run(nk.input("x") >> nk.conv(3, 3, padding="same", kernel_init="identity"), x), x)
    same(nk.initializers.full(3)(KEY, (2,), jnp.bfloat16), [3, 3])
    assert nk.initializers.he_normal() == nk.initializers.variance_scaling(2)
