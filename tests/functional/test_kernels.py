"""Each tuned variant equals its kernel's reference, in every kind of derivative."""

import gc
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import nnkit as nk
from nnkit import functional as F
from nnkit.functional import normalization
from nnkit.functional.activations import FLOAT32_GELU
from nnkit.functional.kernels import attention, convolution, cudnn_attention, pooling, winograd
from nnkit.functional.kernels.attention import BLOCKWISE, SLIDING_WINDOW
from nnkit.functional.kernels.convolution import (
    AS_2D,
    BY_GROUP,
    CHANNELS_LAST,
    DEPTHWISE,
    GROUPED_TRANSPOSE,
    PATCH_MATMUL,
    SUBPIXEL,
    THROUGH_ADJOINT,
    TUNED_GRADIENTS,
)
from nnkit.functional.kernels.cudnn_attention import CUDNN
from nnkit.functional.kernels.elementwise import GELU_BY_ERF
from nnkit.functional.kernels.experts import GROUPED_TOKENS
from nnkit.functional.kernels.int4 import FUSED_UNPACKING, INT4_BLOCKS
from nnkit.functional.kernels.matmul import FLOAT32_RESULT, INT8_BLOCKS, NARROWING
from nnkit.functional.kernels.normalization import MASK_AFTER_SUM, ONE_PASS
from nnkit.functional.kernels.pooling import (
    EQUAL_BINS,
    GATHERED_MAXIMA,
    GATHERED_SUMS,
    SEPARABLE_MAXIMA,
    SEPARABLE_SUMS,
    TILED_MAXIMA,
)
from nnkit.functional.kernels.recurrent import DEFERRED_GRADIENT
from nnkit.functional.kernels.variants import (
    Kernel,
    KernelVariant,
    intercept_kernels,
    run_traced_once,
)
from nnkit.functional.kernels.winograd import WINOGRAD
from nnkit.functional.linear import FLOAT32_BIAS, int4_product, int8_product
from tests.functional import cudnn
from tests.support import KEY, close, labels, normal

IMAGES, STEPS = (3, 7, 5, 4), (3, 4, 2)
KEPT = np.array([[1, 1, 0, 0], [1, 1, 1, 1], [0, 1, 0, 1]], bool)
LEVELS = (labels(255, 131, 3) - 127).astype(np.int8)
PACKED = labels(2**31, 4, 2051).astype(np.uint32) * 3, normal(2, 2051) / 200
QUICKLY = {"xla_backend_optimization_level": 0}  # for programs whose machine code is not on trial
KERNELS = [found for found in gc.get_objects() if type(found) is Kernel]
VARIANT_LISTS = [(kernel, name) for kernel in KERNELS for name in ("cpu", "cuda", "default")]
PLATFORMS = {variant: name for kernel, name in VARIANT_LISTS for variant in getattr(kernel, name)}
(FUSED_MOMENTS,) = normalization.MOMENTS.default
(FUSED_RESCALE,) = normalization.RESCALE.default
(FUSED_LAYER_NORM,) = normalization.LAYER_NORM.default


def tied(*shape):
    return np.round(normal(*shape))


def attending(
    variant,
    queries,
    keys,
    mask=None,
    rate=0.0,
    causal=False,
    batch=2,
    groups=2,
    bias=None,
    **options,
):
    mask = mask and labels(2, *mask).astype(bool)
    key = KEY if rate else None
    function = partial(F.attention, mask=mask, causal=causal, dropout=rate, dropout_key=key)
    shapes = [(batch, queries, 4, 8), *[(batch, keys, groups, 8)] * 2, *([bias] if bias else [])]
    return variant, lambda q, k, v, bias=None: function(q, k, v, bias=bias, **options), *shapes


def routed(tokens, experts, top_k):
    stacks = (experts, 4, 3), (experts, 4, 3), (experts, 3, 4)
    return (
        GROUPED_TOKENS,
        lambda *arrays: F.moe(*arrays, top_k=top_k) / 16,
        (tokens, 4),
        (4, experts),
        *stacks,
    )


def recurring(function, gates, *biases, **options):
    return (
        DEFERRED_GRADIENT,
        partial(function, **options),
        STEPS,
        (2, 2 * gates),
        (2, 2 * gates),
        *biases,
    )


def at_default_precision(function):
    def call(*args, **options):
        with jax.default_matmul_precision("default"):
            return function(*args, **options)

    return call


def row(variant, function, *inputs, **options):
    return variant, partial(function, **options), *inputs


# A row is a variant, a public function that takes it, and the inputs: shapes or arrays.
ROWS = {
    "tiles-1d": row(TILED_MAXIMA, F.max_pool, tied(2, 7, 3), window=2),
    "tiles-2d": row(TILED_MAXIMA, F.max_pool, tied(2, 7, 7, 3), window=(2, 3)),
    "tiles-3d": row(TILED_MAXIMA, F.max_pool, tied(2, 7, 2, 5, 3), window=(3, 1, 2)),
    "overlapping": row(
        SEPARABLE_MAXIMA, F.max_pool, tied(*IMAGES), window=2, strides=1, padding=1, dilation=(2, 1)
    ),
    "int8": (INT8_BLOCKS, lambda x: int8_product(False, x, LEVELS) / 1000, (2, 131)),
    "int8-transposed": (INT8_BLOCKS, lambda x: int8_product(True, x, LEVELS) / 100, (2, 3)),
    "int4-few-rows": (FUSED_UNPACKING, lambda x: int4_product(False, x, *PACKED), (2, 32)),
    "int4": (INT4_BLOCKS, lambda x: int4_product(False, x, *PACKED), (4, 32)),
    "even-bins": row(EQUAL_BINS, F.adaptive_avg_pool, (2, 6, 4, 3), size=(2, 4)),
    "depthwise": row(DEPTHWISE, F.conv, IMAGES, (3, 2, 1, 4), groups=4, padding=1),
    "depthwise-strided": row(
        DEPTHWISE,
        F.depthwise_conv,
        (4, 7, 5, 4),
        (2, 2, 1, 8),
        strides=(3, 2),
        padding=[(0, 3), (4, 0)],
        dilation=(2, 1),
    ),
    "depthwise-transposed": row(
        DEPTHWISE, F.conv_transpose, (2, 7, 2), (2, 1, 2), groups=2, padding=2
    ),
    "pointwise": row(
        PATCH_MATMUL, F.conv, IMAGES, (1, 1, 4, 3), strides=(2, 1), padding=[(1, 0), 0]
    ),
    "patches": row(PATCH_MATMUL, F.conv, IMAGES, (3, 1, 4, 3), strides=(3, 2), padding=[(1, 0), 1]),
    "tiles": row(SUBPIXEL, F.conv_transpose, IMAGES, (2, 3, 4, 3), strides=(2, 3)),
    "tiles-overlapping": row(
        SUBPIXEL,
        F.conv_transpose,
        IMAGES,
        (4, 6, 4, 3),
        strides=(2, 3),
        padding=[(1, 4), (7, 0)],
        output_padding=(1, 2),
    ),
    "winograd": row(WINOGRAD, at_default_precision(F.conv), (4, 7, 8, 2), (3, 3, 2, 3), padding=1),
    "winograd-cropping": row(
        WINOGRAD, at_default_precision(F.conv), (1, 6, 9, 3), (3, 3, 3, 2), padding=[(3, 1), 0]
    ),
    "conv-strided": row(
        CHANNELS_LAST, F.conv, IMAGES, (3, 4, 4, 3), strides=(2, 3), padding=[1, 0]
    ),
    "few-groups": row(BY_GROUP, F.conv, IMAGES, (3, 2, 2, 6), groups=2, strides=(2, 1)),
    "many-groups": row(BY_GROUP, F.conv, (2, 4, 18), (2, 2, 9), groups=9),
    "volume-transposed": row(AS_2D, F.conv_transpose, (2, 3, 2, 2, 2), (3, 1, 2, 2, 3), strides=2),
    "volume": row(
        AS_2D,
        F.conv,
        (2, 6, 4, 3, 2),
        (2, 3, 2, 2, 3),
        strides=(2, 1, 2),
        padding=[(2, 1), 1, 0],
        dilation=(2, 1, 1),
    ),
    "conv": row(TUNED_GRADIENTS, F.conv, STEPS, (2, 2, 3)),
    "conv-grouped": row(
        CHANNELS_LAST,
        F.conv,
        IMAGES,
        (3, 2, 2, 6),
        groups=2,
        strides=(2, 3),
        padding=[(2, 1), (0, 1)],
        dilation=(1, 2),
    ),
    "conv-growing": row(
        THROUGH_ADJOINT, F.conv, STEPS, (2, 2, 3), strides=2, padding=[(5, 4)], dilation=2
    ),
    "transposed": row(
        THROUGH_ADJOINT,
        F.conv_transpose,
        IMAGES,
        (3, 2, 2, 6),
        groups=2,
        strides=(2, 3),
        padding=[(3, 0), 1],
        dilation=(1, 2),
        output_padding=1,
    ),
    "transposed-off-cpu": row(
        GROUPED_TRANSPOSE, F.conv_transpose, (2, 3, 4), (3, 2, 6), groups=2, strides=2
    ),
    "nearest": row(GATHERED_SUMS, F.resize, IMAGES, size=(3, 12), method="nearest"),
    "linear": row(GATHERED_SUMS, F.resize, IMAGES, size=(2, 8)),
    "cubic-many-taps": row(
        GATHERED_SUMS, F.resize, (2, 11, 2), size=4, method="cubic", antialias=True
    ),
    "uneven-bins": row(GATHERED_SUMS, F.adaptive_avg_pool, IMAGES, size=(3, 7)),
    "bin-maxima": row(GATHERED_MAXIMA, F.adaptive_max_pool, tied(*IMAGES), size=(3, 7)),
    "window-means": row(
        SEPARABLE_SUMS, F.avg_pool, IMAGES, window=(3, 2), strides=(2, 1), padding=1
    ),
    "gelu": row(GELU_BY_ERF, F.gelu, STEPS, approximate=False),
    "half-gelu": row(FLOAT32_GELU, F.gelu, STEPS),
    "half-bias": row(FLOAT32_BIAS, F.bias, STEPS, (2,)),
    "half-product": row(FLOAT32_RESULT, F.dense, STEPS, (2, 3)),
    "narrowing-product": row(NARROWING, F.dense, (3, 4, 5), (5, 1)),
    "layer-norm": row(FUSED_LAYER_NORM, F.layer_norm, IMAGES, (5, 4), (5, 4), axis=(2, 3)),
    "rms-norm": row(FUSED_LAYER_NORM, F.rms_norm, IMAGES, (4,)),
    "group-norm": row(FUSED_RESCALE, F.group_norm, IMAGES, (4,), (4,), groups=2),
    "moments": (FUSED_MOMENTS, lambda x: F.batch_statistics(x)[:2], STEPS),
    "moments-of-rows": (
        MASK_AFTER_SUM,
        lambda x: F.batch_statistics(x, mask=KEPT[0, :3])[:2],
        STEPS,
    ),
    "statistics": (ONE_PASS, lambda x: F.batch_statistics(x)[:2], (3, 37, 2)),
    "statistics-masked": (ONE_PASS, lambda x: F.batch_statistics(x, mask=KEPT)[:2], STEPS),
    "lstm": recurring(F.lstm, 4, (8,), mask=KEPT),
    "gru": recurring(F.gru, 3, (6,), (6,)),
    "rnn": recurring(F.rnn, 1, (2,)),
    "rnn-relu": recurring(F.rnn, 1, activation="relu"),
    "blocks-loop": attending(BLOCKWISE, 8, 10),
    "blocks-causal": attending(BLOCKWISE, 23, 23, causal=True),
    "blocks-padded": attending(BLOCKWISE, 6, 14, (2, 1, 1, 14), 0.3, causal=True),
    "blocks-few-keys": attending(BLOCKWISE, 7, 2, causal=True),
    "blocks-masked": attending(BLOCKWISE, 9, 7, (1, 4, 9, 7), 0.3),
    "blocks-one": attending(BLOCKWISE, 3, 3),
    "blocks-bias": attending(BLOCKWISE, 10, 10, bias=(1, 4, 10, 10), softcap=1.5, window=3),
    "blocks-bias-of-keys": attending(BLOCKWISE, 9, 11, causal=True, bias=(1, 1, 1, 11)),
    "blocks-window": attending(SLIDING_WINDOW, 14, 14, window=3, softcap=2.0),
    "blocks-window-padded": attending(SLIDING_WINDOW, 13, 19, (2, 1, 1, 19), 0.3, True, window=4),
    "blocks-window-few-keys": attending(SLIDING_WINDOW, 19, 13, causal=True, window=2),
    "experts": routed(9, 4, 2),
    "experts-many-tiles": routed(300, 3, 2),
    "experts-one-token": routed(1, 5, 3),
    "cudnn-causal": attending(CUDNN, 4, 4, causal=True, groups=4),
    "cudnn-cross": attending(CUDNN, 2, 6),
    "cudnn-padded": attending(CUDNN, 6, 6, (1, 1, 1, 6), causal=True, window=3),
}

# The other rows of a variant differ from its first in their indices, not in their derivative rules.
FIRST_ROWS = {variant: name for name, (variant, *_) in reversed(ROWS.items())}.values()
MASKED_BY_ROW = (
    "statistics-masked",
    "moments-of-rows",
    "lstm",
    "blocks-padded",
    "blocks-window-padded",
)


@pytest.fixture(autouse=True)
def _small_programs(monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_SIZE", 4)
    monkeypatch.setattr(pooling, "_MAX_GATHERS", 4)
    monkeypatch.setattr(convolution, "CHUNK_VALUES", 256)
    monkeypatch.setattr(convolution, "MAX_RUN", 4)
    for name in ("CHUNK_VALUES", "MIN_CHANNELS", "MIN_TILES"):
        monkeypatch.setattr(winograd, name, 1)
    run_traced_once.clear_cache()  # a trace holds what was patched when it was made
    yield
    run_traced_once.clear_cache()


@pytest.fixture
def with_cudnn(monkeypatch):
    """cuDNN's variant runs: on a GPU as it is, and elsewhere on a stand-in."""
    if not cudnn_attention.has_device():
        cudnn.simulate(monkeypatch)


@contextmanager
def recording():
    """Gives a set that gets each variant that runs."""
    taken = set()
    run_traced_once.clear_cache()

    def recorded(variant):
        return replace(variant, run=lambda *args: taken.add(variant) or variant.run(*args))

    with pytest.MonkeyPatch.context() as patch:
        for kernel, name in VARIANT_LISTS:
            patch.setattr(kernel, name, [recorded(variant) for variant in getattr(kernel, name)])
        yield taken


def references_only():
    return intercept_kernels(lambda kernel, *arguments: kernel.reference(*arguments))


def first_order(function, args):
    """The outputs, and gradients for a cotangent that varies."""
    outputs, pull = jax.vjp(function, *args)
    return outputs, pull(jax.tree.map(jnp.cos, outputs))


def compiled(derivatives, function, args):
    return jax.jit(lambda args: derivatives(function, args))(args)


def reference_of(function, args):
    """`first_order` without any tuned variant."""
    with references_only():
        lowered = jax.jit(partial(first_order, function)).lower(args)
    program = lowered.compile(QUICKLY)
    return lambda args: jax.device_get(program(args))


def every_order(function, args, halves):
    """Also a plain call, a second derivative, a tangent, a mapped gradient, and half precision."""
    first, second = jax.jvp(partial(first_order, function), (args,), (args,))
    with nk.forward_mode():
        tangent = jax.jvp(function, args, args)[1]
    both_signs = jnp.stack([args[0], -args[0]])
    mapped = jax.vmap(lambda x: first_order(function, (x, *args[1:])))(both_signs)
    in_halves = [first_order(function, half) for half in halves]
    return (function(*args), first, second, tangent, mapped), in_halves


def every_order_from(reference, args):
    """What `every_order` should give. Scaling the arguments keeps their ties."""
    first = reference(args)
    ahead, behind = (reference(tuple(a * factor for a in args)) for factor in (1 + 1e-6, 1 - 1e-6))
    second = jax.tree.map(lambda a, b: (a - b) / 2e-6, ahead, behind)
    mapped = jax.tree.map(lambda *a: np.stack(a), first, reference((-args[0], *args[1:])))
    return first[0], first, second, second[0], mapped


def near(got, wanted, share):
    """Each leaf is within a share of its largest value."""
    for ours, exact in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert ours.shape == exact.shape
        assert np.abs(np.float64(ours) - exact).max() <= share * np.abs(exact).max() + 1e-8


def arrays(inputs, dtype):
    """Values that every floating dtype holds exactly."""
    drawn = [normal(*x, seed=i) if isinstance(x, tuple) else x for i, x in enumerate(inputs)]
    return tuple((np.round(32 * x) / 32).astype(dtype) for x in drawn)


@pytest.fixture
def taking(request):
    """A context that runs as on a variant's platform, and asserts that the variant ran."""

    @contextmanager
    def context(variant):
        def on_platform(*arrays, default, **variants):
            return variants.get(PLATFORMS[variant], default)(*arrays)

        if variant is CUDNN:
            request.getfixturevalue("with_cudnn")
        with pytest.MonkeyPatch.context() as patch, recording() as taken:
            if variant is not CUDNN:
                patch.setattr(jax.lax, "platform_dependent", on_platform)
            yield
        assert variant in taken

    return context


def check_every_order(function, inputs, dtype, reference, context):
    doubles = arrays(inputs, np.float64)
    halves = [arrays(inputs, jnp.bfloat16), arrays(inputs, np.float16)]
    with context:
        got, (brain, half) = jax.jit(partial(every_order, function))(arrays(inputs, dtype), halves)
    wanted = every_order_from(reference, doubles)
    near(got, wanted, 1e-7 if dtype == np.float64 else 0.02)
    near(brain, wanted[1], 0.06)
    near(half, wanted[1], 0.0075)


def test_every_variant_has_a_row():
    from tests.functional.test_matmul import ROWS as PRODUCTS

    assert set(PLATFORMS) == {variant for variant, *_ in (ROWS | PRODUCTS).values()}


@pytest.mark.parametrize(
    ("name", "thorough"),
    [(name, name in FIRST_ROWS) for name in ROWS]
    + [
        pytest.param(name, True, marks=pytest.mark.sweep) for name in ROWS if name not in FIRST_ROWS
    ],
)
def test_a_variant_equals_its_reference(name, thorough, taking, x64):
    variant, function, *inputs = ROWS[name]
    dtype, share = (np.float16, 0.0075) if variant is CUDNN else (np.float64, 1e-9)
    doubles = arrays(inputs, np.float64)
    reference = reference_of(function, doubles)
    if thorough:
        check_every_order(function, inputs, dtype, reference, taking(variant))
        return
    with taking(variant):
        near(compiled(first_order, function, arrays(inputs, dtype)), reference(doubles), share)


@pytest.mark.parametrize("name", [name for name in ROWS if name not in MASKED_BY_ROW])
def test_a_variant_takes_a_symbolic_batch(name):
    _, function, *inputs = ROWS[name]
    (batch,) = jax.export.symbolic_shape("batch")
    shapes = [x.shape for x in arrays(inputs, np.float32)]
    batched = 3 if name.startswith(("blocks", "cudnn")) else 1
    shapes[:batched] = [(batch, *shape[1:]) for shape in shapes[:batched]]
    args = tuple(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
    assert jax.eval_shape(partial(first_order, function), args)[1] == args


def test_variants_give_way_to_symbolic_lengths_and_follow_explicit_sharding():
    def gradient_shape(function, x):
        return jax.eval_shape(jax.grad(lambda x: function(x).sum()), x).shape

    shape = jax.export.symbolic_shape("batch, side, side, side, 2", constraints=["side >= 2"])
    for convolve in (F.conv, partial(F.conv_transpose, strides=2)):
        function = partial(convolve, kernel=normal(2, 2, 2, 2, 3))
        assert gradient_shape(function, jax.ShapeDtypeStruct(shape, np.float32)) == shape
    with jax.set_mesh(Mesh(jax.devices("cpu")[:2], ("data",), axis_types=(AxisType.Explicit,))):
        x = jax.device_put(normal(4, 4, 4, 4), P("data"))
        for function in (
            partial(F.group_norm, groups=2),
            partial(F.resize, size=7),
            partial(F.conv, kernel=normal(3, 3, 1, 4), groups=4),
            partial(F.conv_transpose, kernel=normal(2, 2, 4, 4), strides=2),
        ):
            assert gradient_shape(function, x) == x.shape


@pytest.mark.parametrize(
    ("platform", "positive", "expected"),
    [
        ("cpu", True, "sine"),
        ("cpu", False, "cosine"),
        ("cuda", True, "tanh"),
        ("tpu", True, "cosine"),
    ],
)
def test_lowering_takes_the_platforms_first_variant_that_applies(platform, positive, expected):
    def variant(function, applies=lambda *_: True):
        return KernelVariant(lambda _, x: function(x), applies)

    variants = {
        "cpu": [variant(jnp.exp, lambda *_: False), variant(jnp.sin, lambda option, _: option)],
        "cuda": [variant(jnp.tanh), variant(jnp.exp)],
        "default": [variant(jnp.cos)],
    }
    traced = jax.jit(partial(Kernel(lambda _, x: jnp.exp(x), **variants), positive)).trace(1.0)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    operations = ("sine", "cosine", "tanh", "exponential")
    assert [name for name in operations if f"stablehlo.{name} " in text] == [expected]


def test_a_kernel_is_traced_once_for_a_shape_unless_its_options_hold_a_function():
    calls = []
    kernel = Kernel(lambda options, x: calls.append(options) or 2 * x)
    for options in (1, 1, 2, (1, abs), (1, abs)):
        jax.make_jaxpr(lambda x, options=options: kernel(options, x))(1.0)
    assert calls == [1, 2, (1, abs), (1, abs)]


@pytest.mark.parametrize(
    ("queries", "keys", "size", "dtype", "options"),
    [
        (4, 4, 8, np.float32, {}),
        (2, 4, 8, np.float16, {"window": 9}),
        (4, 4, 12, np.float16, {}),
        (4, 4, 136, np.float16, {}),
        (2, 4, 8, np.float16, {"causal": True}),
        (4, 4, 8, np.float16, {"mask": np.ones((1, 1, 4, 4), bool)}),
        (4, 4, 8, np.float16, {"dropout": 0.5, "dropout_key": KEY}),
    ],
)
def test_cudnn_gets_nothing_that_it_cannot_do(with_cudnn, queries, keys, size, dtype, options):
    query = jax.ShapeDtypeStruct((1, queries, 2, size), dtype)
    key = jax.ShapeDtypeStruct((1, keys, 2, size), dtype)
    with recording() as taken:
        jax.eval_shape(partial(F.attention, **options), query, key, key)
    assert taken == {BLOCKWISE}


@pytest.mark.parametrize("axes", [(0, 0, 0), (0, None, None), (None, 2, 0)], ids=str)
def test_half_precision_attention_maps_over_any_of_its_arrays(with_cudnn, axes):
    inputs = [(2, 2, 2, 8) if axis is None else (2, 2, 2, 2, 8) for axis in axes]

    mapped = jax.vmap(F.attention, axes)
    singles = arrays(inputs, np.float32)
    got = compiled(first_order, mapped, arrays(inputs, np.float16))
    near(got, reference_of(mapped, singles)(singles), 0.0075)


def test_half_precision_attention_maps_with_one_cotangent_for_all(with_cudnn):
    gradients = jax.jit(jax.vmap(jax.grad(lambda x: F.attention(x, x, x).sum())))
    (x,) = arrays([(2, 1, 2, 2, 8)], np.float16)
    got = gradients(x)
    with references_only():
        near(got, gradients(np.float32(x)), 0.0075)


@pytest.mark.parametrize(
    ("batch", "groups", "query_spec", "fused"),
    [
        (4, 4, P("data"), True),
        (4, 4, P(None, "data", "model"), True),
        (6, 4, P("data"), False),
        (4, 1, P("data", None, "model"), False),
    ],
    ids=["by-rows", "by-time-and-heads", "uneven", "grouped"],
)
def test_cudnn_gets_equal_shares_of_rows_or_nothing(monkeypatch, batch, groups, query_spec, fused):
    shardings = cudnn.simulate(monkeypatch)
    devices = np.reshape(jax.devices("cpu")[:4], (2, 2))
    mesh = Mesh(devices, ("data", "model"), axis_types=(AxisType.Auto,) * 2)
    _, function, *inputs = attending(CUDNN, 4, 4, batch=batch, groups=groups)
    specs = tuple(NamedSharding(mesh, spec) for spec in (query_spec, P("data"), P()))
    got = compiled(first_order, function, jax.device_put(arrays(inputs, np.float16), specs))
    assert bool(shardings) == fused
    assert all(sharding.shard_shape(inputs[0]) == (1, 4, 4, 8) for sharding in shardings)
    singles = arrays(inputs, np.float32)
    near(got, reference_of(function, singles)(singles), 0.0075)


def test_attention_takes_memory_linear_in_the_length(monkeypatch):
    monkeypatch.undo()

    def temporary(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 16), np.float32)
        gradient = jax.jit(jax.grad(lambda x: F.attention(x, x, x, causal=True).sum()))
        return gradient.lower(x).compile(QUICKLY).memory_analysis().temp_size_in_bytes

    assert temporary(8192) < 5 * temporary(2048)


def cpu_program(function, *args):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(jax.grad(function, (0, 1))).lower(*args).compile(QUICKLY).as_text()


def test_a_convolutions_gradient_in_a_loop_keeps_the_fast_layout():
    def loss(kernel, xs):
        return F.scan(lambda total, x: (total + F.conv(x, kernel).sum(), None), 0.0, xs)[0]

    text = cpu_program(loss, normal(3, 3, 4, 8), normal(3, 2, 8, 8, 4))
    layouts = {part.split(",")[0].split()[0] for part in text.split("dim_labels=")[1:]}
    assert layouts == {"b01f_01io->b01f"}


def test_a_transposed_convolutions_gradient_reverses_no_window():
    def loss(x, kernel):
        return jnp.square(F.conv_transpose(x, kernel, strides=2, padding="same")).sum()

    text = cpu_program(loss, normal(2, 8, 8, 4), normal(4, 4, 4, 8))
    assert "convolution(" in text
    assert "rhs_reversal" not in text


def test_cross_entropy_of_ids(x64):
    ids = labels(7, 3, 5)
    logits = (normal(3, 5, 7, dtype=np.float64),)

    def plain(x):
        return -jnp.take_along_axis(jax.nn.log_softmax(x), ids[..., None], -1)[..., 0]

    tuned = partial(nk.losses.cross_entropy, targets=ids, reduction="none")
    check_every_order(tuned, logits, np.float64, reference_of(plain, logits), nullcontext())
    loss = jax.jit(jax.value_and_grad(lambda x: nk.losses.cross_entropy(x, jnp.array(1))))
    close(loss(np.array([-np.inf, 0])), (0, np.zeros(2)))
    close(loss(np.array([0, np.inf])), (0, np.zeros(2)))


def test_batch_statistics_around_a_rough_center():
    variance = jax.jit(lambda x: F.batch_statistics(x)[1])
    for first in (10_000, 0):  # a large mean, and a first sixteenth far from the rest
        x = normal(4, 64, 2) + 10_000
        x[:, :4] += first - 10_000
        close(variance(x), np.float64(x).var((0, 1)), 1e-4)
    assert (variance(np.full((3, 37, 2), 0.1 * 7**9, np.float32)) >= 0).all()
