"""One row for each public layer and combinator. The generic tests run on every row.

A row is a function of nodes, and its inputs: a shape for random floats, or an array.
A name's part before the first dash is the layer's public name.
"""

import jax.numpy as jnp
import numpy as np

import nnkit as nk
from nnkit.interop.operations import dot_product_attention, operation
from tests.support import labels, normal

VECTORS, STEPS, IMAGES, VIDEO = (3, 4), (3, 5, 4), (2, 6, 5, 4), (2, 3, 4, 3, 2)
MASK = np.array([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1], [0, 0, 0, 0, 0]], bool)
IDS = labels(7, 3, 5)
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 16}

ACTIVATIONS = (
    "celu elu exp gelu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid log_softmax mish "
    "prelu relu relu6 selu sigmoid silu softmax softplus softsign tanh"
).split()
DROPOUTS = "dropout spatial_dropout alpha_dropout feature_alpha_dropout drop_path".split()


def masked(fragment):
    return lambda x, mask: fragment(x, mask=mask)


def _cell(state, x):
    return nk.concatenate(state, x) >> nk.dense(3) >> nk.dropout(0.2) >> nk.tanh()


def _twice(x):
    both = nk.shared(nk.dense(4) >> nk.batch_norm())
    return x >> both >> nk.tanh() >> both


def _optional(x):
    return nk.fallback(nk.input("absent", (None, 4), optional=True) >> nk.dense(4), x)


TABLE = {
    **{name: (getattr(nk, name)(), VECTORS) for name in ACTIVATIONS},
    **{name: (getattr(nk, name)(0.3), STEPS) for name in DROPOUTS},
    "softmax-where": (lambda x, keep: nk.softmax()(x, where=keep), (3, 5), MASK),
    "elementwise": (nk.elementwise(jnp.sin, jnp.cos), VECTORS),
    "fn": (nk.fn(jnp.sin), VECTORS),
    "dense": (nk.dense(3, activation="tanh"), STEPS),
    "bilinear": (nk.bilinear(2), VECTORS, (3, 5)),
    "embedding": (nk.embedding(7, 3), IDS),
    "sinusoidal_embedding": (nk.sinusoidal_embedding(5, base=100), (3,)),
    "parameter": (lambda x: nk.concatenate(nk.parameter((1, 1, 4)), x, axis=1), STEPS),
    "bias": (nk.bias(), VECTORS),
    "scale": (nk.scale(), VECTORS),
    "swiglu": (nk.swiglu(6), STEPS),
    "learned_positions": (nk.learned_positions(8), STEPS),
    "sinusoidal_positions": (nk.sinusoidal_positions(), STEPS),
    "conv": (nk.conv(3, (3, 2), strides=2, padding="same"), IMAGES),
    "conv-causal": (nk.conv(6, 2, padding="causal", dilation=2, groups=2), STEPS),
    "conv-3d": (nk.conv(2, 2, padding=1), VIDEO),
    "conv_transpose": (nk.conv_transpose(2, 3, strides=2, output_padding=1, groups=2), IMAGES),
    "depthwise_conv": (nk.depthwise_conv(3, multiplier=2, padding="same"), IMAGES),
    "separable_conv": (nk.separable_conv(3, 2, strides=2), IMAGES),
    "max_pool": (nk.max_pool(2), IMAGES),
    "max_pool-overlapping": (nk.max_pool(3, strides=2, padding="same"), IMAGES),
    "avg_pool": (nk.avg_pool(2, strides=1, padding="same"), IMAGES),
    "avg_pool-ceil": (nk.avg_pool(3, strides=2, ceil_mode=True), IMAGES),
    "lp_pool": (nk.lp_pool(2, p=3), IMAGES),
    "blur_pool": (nk.blur_pool(), IMAGES),
    "adaptive_avg_pool": (nk.adaptive_avg_pool((4, 2)), IMAGES),
    "adaptive_max_pool": (nk.adaptive_max_pool(2), IMAGES),
    "adaptive_lp_pool": (nk.adaptive_lp_pool(3), STEPS),
    "global_avg_pool": (masked(nk.global_avg_pool()), STEPS, MASK),
    "global_max_pool": (masked(nk.global_max_pool()), STEPS, MASK),
    "global_lp_pool": (nk.global_lp_pool(), IMAGES),
    "batch_norm": (nk.batch_norm(), IMAGES),
    "batch_norm-masked": (masked(nk.batch_norm()), STEPS, MASK),
    "instance_norm": (nk.instance_norm(), IMAGES),
    "layer_norm": (nk.layer_norm(), STEPS),
    "group_norm": (nk.group_norm(2), IMAGES),
    "rms_norm": (nk.rms_norm(), STEPS),
    "l2_normalize": (nk.l2_normalize(), STEPS),
    "standardize": (nk.standardize([1, 0, -1, 2], 2), STEPS),
    "gaussian_noise": (nk.gaussian_noise(0.3), STEPS),
    "random_crop": (nk.random_crop((4, 5), padding=1), IMAGES),
    "random_flip": (nk.random_flip((1, 2)), IMAGES),
    "random_affine": (nk.random_affine(degrees=30, shift=0.2, zoom=0.2), IMAGES),
    "random_erase": (nk.random_erase(0.9), IMAGES),
    "rnn": (nk.rnn(3, return_sequences=False), STEPS),
    "lstm": (masked(nk.lstm(3, return_state=True)), STEPS, MASK),
    "gru": (lambda x, h: nk.gru(4)(x, initial_state=h), STEPS, VECTORS),
    "conv_lstm": (nk.conv_lstm(2, 2), VIDEO),
    "attention": (nk.attention(2, causal=True, kv_heads=1, rope=True, dropout=0.2), STEPS),
    "attention-cross": (
        lambda x, c, mask: nk.attention(2, head_size=3)(x, context=c, mask=mask),
        (3, 2, 6),
        STEPS,
        MASK,
    ),
    "attention-window": (
        nk.attention(2, causal=True, window=2, scale=0.9, softcap=1.5, qk_norm=True, rope=YARN),
        (3, 5, 8),
    ),
    "attention-bias": (
        lambda x, bias, at: nk.attention(2, rope=True, use_bias=("query",), return_weights=True)(
            x, bias=bias, positions=at
        ),
        STEPS,
        (1, 2, 5, 5),
        IDS,
    ),
    "relative_position_bias": (nk.relative_position_bias(2, buckets=4, max_distance=3), STEPS),
    "moe": (masked(nk.moe(4, 6, balance=0)), STEPS, MASK),
    "identity": (nk.identity(), VECTORS),
    "stop_gradient": (nk.stop_gradient(), VECTORS),
    "flatten": (nk.flatten(), IMAGES),
    "reshape": (nk.reshape((-1, 2)), STEPS),
    "transpose": (nk.transpose((0, 2, 1)), STEPS),
    "tile": (nk.tile((2, 3)), STEPS),
    "broadcast_to": (nk.broadcast_to((2, None, 4)), (3, 1)),
    "pad": (nk.pad([(1, 2), 1], mode="reflect"), IMAGES),
    "pad-infinite": (nk.pad(1, value=-np.inf) >> nk.max_pool(2), STEPS),
    "resize": (nk.resize((4, 7)), IMAGES),
    "resize-corners": (nk.resize(7, method="cubic", align_corners=True), STEPS),
    "pixel_shuffle": (nk.pixel_shuffle(2), IMAGES),
    "index": (lambda x: x[..., 1:4:2, None, [0, 0, 3]], STEPS),
    "negative": (nk.negative(), VECTORS),
    "sum": (nk.sum((1, 2)), STEPS),
    "mean": (nk.mean(None, keepdims=True), STEPS),
    "max": (nk.max(1), STEPS),
    "std": (nk.std(ddof=1), STEPS),
    "add": (nk.add, STEPS, (4,), (5, 1)),
    "subtract": (nk.subtract, (4,), VECTORS),
    "multiply": (nk.multiply, VECTORS, VECTORS),
    "dot": (nk.dot, VECTORS, VECTORS),
    "matmul": (lambda a, b: nk.matmul(a, b, transpose_b=True), STEPS, STEPS),
    "concatenate": (nk.concatenate, VECTORS, (3, 2)),
    "split": (lambda x: nk.split(x, (1, 3)), VECTORS),
    "constant": (lambda x: nk.add(x, nk.constant([1.0, 2, 3, 4])), VECTORS),
    "fallback": (_optional, VECTORS),
    "residual": (nk.residual(nk.dense(4)), VECTORS),
    "block": (nk.block(nk.dense(2), name="naïve 層"), VECTORS),
    "repeat": (nk.repeat(3, nk.dense(4) >> nk.dropout(0.2) >> nk.tanh()), VECTORS),
    "shared": (_twice, STEPS),
    "remat": (nk.remat(nk.dense(3) >> nk.batch_norm() >> nk.dropout(0.2)), STEPS),
    "scan": (masked(nk.scan(_cell, state_size=3, return_state=True)), STEPS, MASK),
    "bidirectional": (masked(nk.bidirectional(nk.gru(2))), STEPS, MASK),
    "cond": (
        lambda x, flag: nk.cond(flag, nk.dense(4) >> nk.batch_norm(), nk.tanh())(x),
        STEPS,
        np.array(True),
    ),
    # What `from_torch` makes where no public layer serves.
    "fn-operation": (operation("cumsum", {"axis": 1}), STEPS),
    "attention-imported": (dot_product_attention(causal=True, dropout=0.2), *[(3, 5, 2, 4)] * 3),
    "as_fragment": (nk.as_fragment(nk.input("inner") >> nk.dense(2)), VECTORS),
}

# The rows that stream, with all their inputs. Streams of the others are refused.
STREAMS = (
    ACTIVATIONS
    + DROPOUTS
    + """
    elementwise fn dense bilinear embedding sinusoidal_embedding bias scale swiglu learned_positions
    sinusoidal_positions conv-causal layer_norm rms_norm l2_normalize standardize gaussian_noise
    batch_norm batch_norm-masked random_flip random_affine random_erase lstm conv_lstm attention
    attention-window moe identity stop_gradient negative std multiply dot concatenate split constant
    residual block repeat shared remat scan as_fragment
    """.split()
)

# Rows that hold a Python function, and so cannot be saved whole.
HOLD_CODE = ("fn", "elementwise")


def case(name, dtype=np.float32):
    """A row's model, and data for it."""
    fragment, *inputs = TABLE[name]
    x = {
        f"x{i}": normal(*given, seed=i, dtype=dtype) if isinstance(given, tuple) else given
        for i, given in enumerate(inputs)
    }
    nodes = [
        nk.input(key, a.shape, a.dtype if a.dtype.kind in "bi" else None) for key, a in x.items()
    ]
    return fragment(*nodes), x
