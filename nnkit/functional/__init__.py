"""Pure array functions, which work under `jit`, `vmap`, `grad` and `scan`.

The batch comes first and channels last. In a mask, True means keep. Reductions and statistics
run in at least float32, and the result has the input's floating dtype (float32 for integers).
"""

import typing as _typing

from nnkit.functional.activations import (
    celu,
    elu,
    exp,
    gelu,
    hard_sigmoid,
    hard_silu,
    hard_tanh,
    leaky_relu,
    log_sigmoid,
    log_softmax,
    mish,
    prelu,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    softmax,
    softplus,
    softsign,
    tanh,
)
from nnkit.functional.attention import attention
from nnkit.functional.augmentation import (
    gaussian_noise,
    random_affine,
    random_crop,
    random_erase,
    random_flip,
)
from nnkit.functional.convolution import conv, conv_transpose, depthwise_conv, separable_conv
from nnkit.functional.derivatives import elementwise
from nnkit.functional.dropout import (
    alpha_dropout,
    drop_path,
    dropout,
    feature_alpha_dropout,
    spatial_dropout,
)
from nnkit.functional.experts import moe
from nnkit.functional.linear import bias, bilinear, dense, embedding, scale, swiglu
from nnkit.functional.normalization import (
    batch_norm,
    batch_statistics,
    group_norm,
    instance_norm,
    l2_normalize,
    layer_norm,
    rms_norm,
    standardize,
)
from nnkit.functional.pooling import (
    adaptive_avg_pool,
    adaptive_lp_pool,
    adaptive_max_pool,
    avg_pool,
    blur_pool,
    global_avg_pool,
    global_lp_pool,
    global_max_pool,
    lp_pool,
    max_pool,
)
from nnkit.functional.positions import (
    learned_positions,
    relative_position_bias,
    rope,
    sinusoidal_embedding,
    sinusoidal_positions,
)
from nnkit.functional.recurrent import conv_lstm, gru, lstm, rnn, scan
from nnkit.functional.shapes import flatten, pad, pixel_shuffle, reshape, resize
from nnkit.hints import not_in_module as _not_in_module

__all__ = [
    "adaptive_avg_pool",
    "adaptive_lp_pool",
    "adaptive_max_pool",
    "alpha_dropout",
    "attention",
    "avg_pool",
    "batch_norm",
    "batch_statistics",
    "bias",
    "bilinear",
    "blur_pool",
    "celu",
    "conv",
    "conv_lstm",
    "conv_transpose",
    "dense",
    "depthwise_conv",
    "drop_path",
    "dropout",
    "elementwise",
    "elu",
    "embedding",
    "exp",
    "feature_alpha_dropout",
    "flatten",
    "gaussian_noise",
    "gelu",
    "global_avg_pool",
    "global_lp_pool",
    "global_max_pool",
    "group_norm",
    "gru",
    "hard_sigmoid",
    "hard_silu",
    "hard_tanh",
    "instance_norm",
    "l2_normalize",
    "layer_norm",
    "leaky_relu",
    "learned_positions",
    "log_sigmoid",
    "log_softmax",
    "lp_pool",
    "lstm",
    "max_pool",
    "mish",
    "moe",
    "pad",
    "pixel_shuffle",
    "prelu",
    "random_affine",
    "random_crop",
    "random_erase",
    "random_flip",
    "relative_position_bias",
    "relu",
    "relu6",
    "reshape",
    "resize",
    "rms_norm",
    "rnn",
    "rope",
    "scale",
    "scan",
    "selu",
    "separable_conv",
    "sigmoid",
    "silu",
    "sinusoidal_embedding",
    "sinusoidal_positions",
    "softmax",
    "softplus",
    "softsign",
    "spatial_dropout",
    "standardize",
    "swiglu",
    "tanh",
]

if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        raise _not_in_module("nk.functional", name, __all__)
