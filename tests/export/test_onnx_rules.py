"""The JAX operations that users' layers are made of give in ONNX Runtime what they give in JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

import nnkit as nk
from nnkit import functional as F
from nnkit.export import free_sizes
from nnkit.functional.arrays import lenient
from tests.export.exports import agrees, exported
from tests.support import normal, refused, same

KERNEL = normal(3, 4, 6)
NWC = ("NWC", "WIO", "NWC")


def whole(x, dtype=np.int32):
    return (x * 3).astype(dtype)


def each(names, space=jnp):
    return lambda *args: [getattr(space, name)(*args) for name in names.split()]


def updated(x):
    places = whole(x[:, :, 0])  # with repeats, and some out of range
    rows = jnp.arange(x.shape[0])[:, None]
    at = x.at[rows, places]
    return [at.add(x), at.max(x), at.min(x), at.multiply(x), at.subtract(x), at.add(x, mode="clip")]


def windows(x):
    def pooled(x, start, combine, size, strides, padding, **dilations):
        return lax.reduce_window(x, start, combine, size, strides, padding, **dilations)

    return [
        pooled(x, -jnp.inf, lax.max, (1, 3, 1), (1, 2, 1), "SAME"),
        pooled(x, jnp.inf, lax.min, (1, 2, 2), (1, 1, 2), "SAME"),
        pooled(x, 0.0, lax.add, (1, 2, 1), (1, 1, 1), [(0, 0), (3, 1), (0, 0)]),
        pooled(x, 0.0, lax.add, (1, 2, 1), (1, 1, 1), "SAME", window_dilation=(1, 2, 1)),
        pooled(whole(x), 0, lax.add, (1, 1, 2), (1, 1, 1), "VALID", base_dilation=(1, 1, 2)),
    ]


def convolutions(x):
    convolve = partial(lax.conv_general_dilated, x, KERNEL, dimension_numbers=NWC)
    return [
        convolve((1,), [(-1, 3)]),
        convolve((2,), [(2, 2)], lhs_dilation=(3,)),
        convolve((1,), [(6, 1)], lhs_dilation=(2,), rhs_dilation=(2,)),
        lax.conv(x.swapaxes(1, 2), KERNEL.T, (1,), "SAME"),
    ]


def loops(x):
    def step(total, item):
        return total * 0.5 + item, total

    steps = x.swapaxes(0, 1)
    return [
        lax.scan(step, steps[0], steps, reverse=True),
        lax.scan(lambda h, _: (jnp.sin(h + x), h.sum()), x, length=3),
        lax.fori_loop(0, 3, lambda i, h: h + x[:, :, i, None], x),
        lax.while_loop(lambda h: jnp.abs(h).max() > 0.2, lambda h: h / 2, x),
        lax.while_loop(lambda h: h.sum() > 1e9, lambda h: h + x, x),
        lax.map(lambda row: lax.cond(row.sum() > 0, jnp.sin, lambda row: row, row), x),
    ]


CASES = {
    "waves": each("sin cos tan sinh cosh arctan arcsinh sinc"),
    "inverses": lambda x: each("arcsin arccos arctanh")(jnp.tanh(x) * 0.9),
    "logarithms": lambda x: each("log log2 log10 log1p sqrt arccosh reciprocal")(x * x + 1.1),
    "powers": lambda x: [*each("exp2 expm1 cbrt square")(x), x**3, x**-2, x**5, x**0, 2**x],
    "near zero": lambda x: [jnp.log1p(x * 1e-6) * 1e6, jnp.expm1(x * 1e-6) * 1e6],
    "rounding": lambda x: [
        *each("floor ceil round trunc sign")(jnp.round(x * 4) / 2),
        lax.round(jnp.round(x * 4) / 2),
    ],
    "pairs": lambda x: each(
        "arctan2 hypot logaddexp maximum minimum fmod mod floor_divide heaviside fmax"
    )(x, x[::-1, :, ::-1]),
    "not finite": lambda x: each("isnan isinf isfinite nan_to_num nansum nanmean")(
        jnp.log(jnp.round(x))
    ),
    "special": lambda x: [lax.erf(x), lax.erfc(x), jax.nn.logsumexp(x, 1), lax.clamp(-0.5, x, 1.0)],
    "jax.nn": each("softmax log_softmax gelu glu standardize squareplus sparse_plus", jax.nn),
    "integers": lambda x: each(
        "add multiply floor_divide mod maximum bitwise_and bitwise_or bitwise_xor less not_equal"
    )(whole(x), whole(x)[:, :, ::-1]),
    "shifts": lambda x: [whole(x) << 2, whole(x * 9) >> 1, whole(x * x, np.uint8) >> 1, ~whole(x)],
    "short integers": lambda x: [
        [y * y + y, -y, y.max(1), y // 3, jnp.where(x > 0, y, y + y), jnp.sort(y), y.cumsum(1)]
        for y in (whole(jnp.abs(x) * 9, dtype) for dtype in (np.int8, np.uint8, np.uint32))
    ],
    "bools": lambda x: [
        *each("logical_and logical_or logical_xor equal maximum")(x > 0, x > 1),
        *each("any all sum argmax")(x > 0, 1),
        jnp.where(x > 1, x > 2, x < 0),
        jnp.pad(x > 0, 1),
    ],
    "reductions": lambda x: each("sum prod max min mean var std argmax argmin ptp")(x, 1),
    "norms": lambda x: [jnp.linalg.norm(x, axis=-1), jnp.median(x, -1), x.sum(), x.sum(())],
    "running": lambda x: [
        *each("cumsum cumprod cummax cummin cumlogsumexp", lax)(x, 1),
        *each("cumsum cummax", lax)(x, 2, True),
    ],
    "sorting": lambda x: [
        jnp.sort(x, 1),
        jnp.argsort(whole(x), 1),
        jnp.argsort(whole(x), descending=True),
        lax.top_k(whole(x / 2).astype(x.dtype), 2),
        lax.sort((whole(x / 3), x), num_keys=2),
    ],
    "shapes": lambda x: [
        jnp.stack([x, -x], 2),
        jnp.unstack(x, axis=2),
        jnp.tile(x, (2, 1, 2)),
        jnp.repeat(x, 2, 1),
        jnp.roll(x, 1, 1),
        jnp.flip(x),
        x.T.ravel(),
        x.reshape(x.shape[0], -1, order="F"),
        jnp.broadcast_to(x[:, :1], x.shape).swapaxes(0, 1),
        jnp.diff(x, axis=2),
        jnp.ones_like(x),
    ],
    "padding": lambda x: [
        lax.pad(x, 1.0, [(0, 1, 0), (1, 2, 2), (-1, 0, 1)]),
        jnp.pad(x, ((0, 0), (1, 1), (2, 3)), "edge"),
        jnp.pad(x, ((0, 0), (0, 0), (2, 3)), "wrap"),
    ],
    "triangles": lambda x: [
        jnp.tril(x),
        jnp.eye(x.shape[1]),
        jnp.trace(x @ x.mT, axis1=1, axis2=2),
        jnp.linspace(0, 1, 4) * x,
        jax.nn.one_hot(whole(x), 3),
    ],
    "indices": lambda x: [x[:, 0], x[-1], x[:, 1:], x[:, ::2, ::-1], x[..., [3, 0]], x[:, -1, 2]],
    "gathers": lambda x: [
        jnp.take_along_axis(x, whole(x), 1),
        jnp.take(x, whole(x[0]), 2, mode="clip"),
        x[whole(x[0]), :, whole(x[-1])],
        x.at[:, whole(x[0, 0])].get(mode="fill", fill_value=7),
        jax.vmap(lambda row: lax.dynamic_slice(row, (0, whole(row[0, 0])), (1, 2)))(x),
    ],
    "dynamic slices": lambda x: [
        lax.dynamic_slice_in_dim(x, whole(x[0, 0, 0]), 2, 2),
        lax.dynamic_update_slice(x, x[:1, :1, :2], (1, whole(x[0, 0, 1]), 9)),
    ],
    "updates": updated,
    "assignments": lambda x: [
        x.at[:, 0].set(1),
        x.at[..., 1:3].set(x[..., :2]),
        x.at[0, :, [2, 9]].set(5),
        jax.ops.segment_sum(x, whole(x[:, 0, 0]), 3),
        jnp.bincount(whole(x).ravel(), length=4),
        jax.vmap(lambda row: lax.dynamic_update_slice(row, row[:1, :2], whole(row[0, :2])))(x),
    ],
    "products": lambda x: [
        jnp.einsum("btc,bsc->bst", x, x),
        jnp.einsum("btc,btc->b", x, x),
        jnp.einsum("btc,kcd->dbk", x, KERNEL),
        jnp.outer(x[0, 0], x[:, 0, 0]),
        whole(x) @ whole(KERNEL[0]),
        lax.ragged_dot(x.reshape(-1, 4), KERNEL, jnp.array([2, 0, 3])),
    ],
    "attention": lambda x: jax.nn.dot_product_attention(*[x[:, :, None]] * 3, is_causal=True),
    "images": lambda x: [
        jax.image.resize(x, (*x.shape[:2], 7), method) for method in ("nearest", "linear")
    ],
    "convolutions": convolutions,
    "windows": windows,
    "loops": loops,
    "branches": lambda x: [
        lax.switch(whole(x[0, 0, at]), [jnp.sin, jnp.cos, jnp.zeros_like], x) for at in range(4)
    ],
    "choices": lambda x: [
        lax.select_n(whole(x * x) % 3, x, -x, x * x),
        jnp.select([x < -1, x > 1], [-x, x * x], 3.0),
        lax.platform_dependent(x, cuda=jnp.cos, default=jnp.sin),
    ],
    "transformations": lambda x: [
        jax.vmap(partial(F.softmax, axis=0), 2)(x),
        jax.vmap(F.layer_norm, 1)(x),
        jax.grad(lambda x: (F.softmax(x) * F.layer_norm(x) * F.gelu(x)).sum())(x),
        jax.jacfwd(lambda scale: F.layer_norm(x, scale))(jnp.ones(4)),
        jax.checkpoint(jax.jit(F.softmax))(x),
    ],
    "nested transformations": lambda x: [
        jax.vmap(jax.jit(partial(F.softmax, axis=0)), 2)(x),
        jax.vmap(lambda scale: F.layer_norm(x, scale) + F.gelu(x))(KERNEL[0].T),
        jax.vmap(jax.grad(jax.jit(lambda row: (F.gelu(row) * F.softmax(row)).sum())))(x),
        jax.jvp(jax.vmap(F.gelu), (x,), (x,)),
        jax.grad(lambda x: jax.grad(jax.jit(lambda y: (F.gelu(x) * F.gelu(y)).sum()))(x).sum())(x),
        jax.grad(lambda h: lax.scan(lambda h, _: (h * F.gelu(x), 0), h, length=2)[0].sum())(x),
        jax.jvp(lambda x: F.batch_norm(x, KERNEL[0, :, 0], KERNEL[1, :, 0] ** 2), (x,), (x,)),
    ],
    "standard operations": lambda x: [
        F.softmax(jnp.log(jnp.round(x) ** 2)),
        F.softmax(1 / jnp.round(x), 1),
        F.softmax(x, (1, 2), where=x > 1),
        F.softmax(jnp.full_like(x, np.finfo(np.float32).min), where=x > 0),
        F.layer_norm(x, axis=1),
        F.layer_norm(x[..., None] * KERNEL[0], KERNEL[1, :, 0], KERNEL[2, :, 0], axis=2),
        F.group_norm(x[:, 0], groups=2),
        F.max_pool(F.pad(F.conv(x, KERNEL, padding=1) - 9, 1), 2),
        F.max_pool(F.pad(F.conv(x[:, None], KERNEL[None], padding=1) - 9, 1), 2),
        F.avg_pool(F.pad(x, 1), 3, padding=1),
        F.max_pool(x, 2, dilation=3, padding="same"),
        F.rnn(x, KERNEL[0], normal(6, 6), activation="relu"),
        F.lstm(x, normal(4, 8), normal(2, 8), normal(8), initial_state=(x[:, 0, :2], x[:, 0, 2:])),
    ],
}


@pytest.fixture(autouse=True)
def _without_the_check_for_branches(monkeypatch):
    """It would compile each function four times more, and has tests of its own."""
    monkeypatch.setattr(free_sizes, "_branched_on", lambda *_: set())


def model_of(function):
    @nk.layer
    def custom(*, name=None):
        def forward(ctx, x):
            with lenient():
                return tuple(jax.tree.leaves(function(x)))

        return forward

    return nk.input("x", (None, None, 4)) >> custom()


@pytest.mark.parametrize("name", CASES)
def test_operations_agree_with_free_sizes(name, tmp_path):
    model = model_of(CASES[name])
    run = exported(tmp_path, model, nk.ModelState())
    agrees(run, model, nk.ModelState(), normal(3, 5, 4), nan=True)


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_operations_agree_with_fixed_sizes(name, tmp_path):
    model = model_of(lambda x: CASES[name](x.reshape(2, 7, 4)))
    run = exported(tmp_path, model, nk.ModelState(), normal(2, 7, 4))
    agrees(run, model, nk.ModelState(), normal(2, 7, 4), normal(2, 7, 4, seed=1), nan=True)


def test_a_standard_operation_of_constants_can_be_computed_while_tracing(tmp_path):
    def function(x):
        with jax.ensure_compile_time_eval():
            factors = F.gelu(KERNEL[0, :, 0])
        return x * factors

    model = model_of(function)
    agrees(exported(tmp_path, model, nk.ModelState()), model, nk.ModelState(), normal(3, 5, 4))


TAILS = {
    "log of sigmoid": (lambda x: jnp.log(F.sigmoid(x - 20)), lambda x: special.log_expit(x - 20)),
    "sigmoid": (lambda x: F.sigmoid(x * 8), lambda x: special.expit(x * 8)),
    "silu": (lambda x: F.silu(x * 8), lambda x: x * 8 * special.expit(x * 8)),
    "erfc": (lax.erfc, special.erfc),
    "ndtr": (jax.scipy.special.ndtr, special.ndtr),
    "log_ndtr": (
        lambda x: jax.scipy.special.log_ndtr(-abs(x)),
        lambda x: special.log_ndtr(-abs(x)),
    ),
    "gelu": (partial(jax.nn.gelu, approximate=False), lambda x: x * special.ndtr(x)),
    "saturation": (
        lambda x: (x * 1e9).astype(np.int32),
        lambda x: (x * 1e9).clip(-(2**31), 2**31 - 1),
    ),
    "pixels": (lambda x: (x * 64).astype(np.uint8), lambda x: (x * 64).clip(0, 255)),
}


def test_small_and_large_values_keep_their_digits(tmp_path):
    x = np.arange(-9, 9, 0.125).reshape(1, -1, 4)
    model = model_of(lambda x: [ours(x) for ours, _ in TAILS.values()])
    results = exported(tmp_path, model, nk.ModelState())(np.float32(x))
    for result, (name, (_, exact)) in zip(results, TAILS.items(), strict=True):
        np.testing.assert_allclose(result, exact(x), rtol=2e-4, err_msg=name)


def test_bit_casts_are_exact(tmp_path):
    powers = np.float32(2.0 ** np.arange(-125, 128))
    near = [powers, np.nextafter(powers, np.float32(0)), np.float32([0, np.inf]), normal(64) ** 2]
    x = np.outer(np.concatenate(near), np.float32([1, -1, 1, -1]))[None]
    model = model_of(lambda x: [x.view(np.int32), (x.view(np.uint32) >> 12 << 12).view(np.float32)])
    expected = [x.view(np.int32), (x.view(np.uint32) >> 12 << 12).view(np.float32)]
    same(exported(tmp_path, model, nk.ModelState())(x), expected)


def test_an_extreme_keeps_a_nan(tmp_path):
    x = normal(2, 3, 4)
    x[0, 1, 2] = np.nan
    x[1, :2, 0] = np.inf, -np.inf
    model = model_of(lambda x: [x.max(1), x.min(2), x.argmax(1), x.argmin(2)])
    expected = [x.max(1), x.min(2), x.argmax(1), x.argmin(2)]
    same(exported(tmp_path, model, nk.ModelState())(x), expected, nan=True)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: jnp.fft.fft(x).real, "complex64"),
        (lambda x: jnp.linalg.cholesky(x.mT @ x), "'cholesky'"),
        (lambda x: jax.pure_callback(np.sin, jax.typeof(x), x), "'pure_callback'"),
        (lambda x: x + jax.random.normal(jax.random.key(0), (4,)), "random"),
        (lambda x: lax.scan(lambda h, row: (h, lax.lgamma(row)), 0, x)[1], "'lgamma'"),
        (lambda x: x.at[0].apply(jnp.sin), "applies a function"),
    ],
)
def test_another_operation_is_refused_with_its_layer_and_line(function, named, tmp_path):
    model = model_of(function)[0] >> nk.dense(2)
    with refused(rf"'custom_0' \(custom, .*test_onnx_rules.py:\d+.*{named}.*StableHLO"):
        nk.export(tmp_path / "model.onnx", model, nk.build(model)[0](0))
    assert list(tmp_path.iterdir()) == []
