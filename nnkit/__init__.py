"""Neural networks on JAX: pure layers, a pipeline builder, and a compiled training loop."""

import importlib as _importlib
import typing as _typing

from nnkit import callbacks, functional, initializers, losses, metrics, transforms
from nnkit.compiler.build import build
from nnkit.compiler.debug.activations import activation_gradients, activations
from nnkit.compiler.serving import compile
from nnkit.compiler.state import ModelState, by_path
from nnkit.compiler.stream import stream
from nnkit.compiler.stream_program import Cache
from nnkit.display import notebook as _notebook  # noqa: F401
from nnkit.display.plots import plot_confusion_matrix
from nnkit.display.profiles import profile
from nnkit.display.summaries import diagram, summary
from nnkit.errors import NNKitError
from nnkit.export.export import export
from nnkit.functional.derivatives import forward_mode
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.graph.nodes import Fragment, Layer, Node
from nnkit.graph.primitives import constant, index, input
from nnkit.graph.surgery import as_fragment, extract, insert, remove, replace, tie
from nnkit.graph.weights import Weight
from nnkit.hints import not_in_module as _not_in_module
from nnkit.interop.from_torch import from_torch
from nnkit.layers.activations import (
    celu,
    elementwise,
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
from nnkit.layers.arithmetic import (
    add,
    concatenate,
    dot,
    fallback,
    matmul,
    multiply,
    negative,
    split,
    subtract,
)
from nnkit.layers.attention import attention
from nnkit.layers.augmentation import (
    gaussian_noise,
    random_affine,
    random_crop,
    random_erase,
    random_flip,
)
from nnkit.layers.combinators import block, remat, repeat, residual, shared
from nnkit.layers.control import bidirectional, cond, scan
from nnkit.layers.convolution import conv, conv_transpose, depthwise_conv, separable_conv
from nnkit.layers.dropout import (
    alpha_dropout,
    drop_path,
    dropout,
    feature_alpha_dropout,
    spatial_dropout,
)
from nnkit.layers.experts import moe
from nnkit.layers.hooks import hook
from nnkit.layers.linear import (
    bias,
    bilinear,
    dense,
    embedding,
    parameter,
    scale,
    swiglu,
)
from nnkit.layers.normalization import (
    batch_norm,
    group_norm,
    instance_norm,
    l2_normalize,
    layer_norm,
    rms_norm,
    standardize,
)
from nnkit.layers.pooling import (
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
from nnkit.layers.positions import (
    learned_positions,
    relative_position_bias,
    sinusoidal_embedding,
    sinusoidal_positions,
)
from nnkit.layers.recurrent import conv_lstm, gru, lstm, rnn
from nnkit.layers.reductions import max, mean, std, sum
from nnkit.layers.shapes import (
    broadcast_to,
    flatten,
    fn,
    identity,
    pad,
    pixel_shuffle,
    reshape,
    resize,
    stop_gradient,
    tile,
    transpose,
)
from nnkit.storage.files import load, load_weights, save, save_weights
from nnkit.training.evaluate import evaluate
from nnkit.training.fit import fit
from nnkit.training.loop import loop
from nnkit.training.run import Run
from nnkit.training.state import TrainState
from nnkit.training.train_step import train_step

from nnkit import models  # isort: skip (it is written with the names above)

__version__ = "0.3.0"

__all__ = [
    "Cache",
    "Context",
    "Forward",
    "Fragment",
    "Layer",
    "ModelState",
    "NNKitError",
    "Node",
    "Run",
    "TrainState",
    "Weight",
    "activation_gradients",
    "activations",
    "adaptive_avg_pool",
    "adaptive_lp_pool",
    "adaptive_max_pool",
    "add",
    "alpha_dropout",
    "as_fragment",
    "attention",
    "avg_pool",
    "batch_norm",
    "bias",
    "bidirectional",
    "bilinear",
    "block",
    "blur_pool",
    "broadcast_to",
    "build",
    "by_path",
    "callbacks",
    "celu",
    "compile",
    "concatenate",
    "cond",
    "constant",
    "conv",
    "conv_lstm",
    "conv_transpose",
    "dense",
    "depthwise_conv",
    "diagram",
    "dot",
    "drop_path",
    "dropout",
    "elementwise",
    "elu",
    "embedding",
    "evaluate",
    "exp",
    "export",
    "extract",
    "fallback",
    "feature_alpha_dropout",
    "fit",
    "flatten",
    "fn",
    "forward_mode",
    "from_torch",
    "functional",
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
    "hook",
    "identity",
    "index",
    "initializers",
    "input",
    "insert",
    "instance_norm",
    "l2_normalize",
    "layer",
    "layer_norm",
    "leaky_relu",
    "learned_positions",
    "load",
    "load_weights",
    "log_sigmoid",
    "log_softmax",
    "loop",
    "losses",
    "lp_pool",
    "lstm",
    "matmul",
    "max",
    "max_pool",
    "mean",
    "metrics",
    "mish",
    "models",
    "moe",
    "multiply",
    "negative",
    "pad",
    "parameter",
    "pixel_shuffle",
    "plot_confusion_matrix",
    "prelu",
    "profile",
    "random_affine",
    "random_crop",
    "random_erase",
    "random_flip",
    "relative_position_bias",
    "relu",
    "relu6",
    "remat",
    "remove",
    "repeat",
    "replace",
    "reshape",
    "residual",
    "resize",
    "rms_norm",
    "rnn",
    "save",
    "save_weights",
    "scale",
    "scan",
    "selu",
    "separable_conv",
    "shared",
    "sigmoid",
    "silu",
    "sinusoidal_embedding",
    "sinusoidal_positions",
    "softmax",
    "softplus",
    "softsign",
    "spatial_dropout",
    "split",
    "standardize",
    "std",
    "stop_gradient",
    "stream",
    "subtract",
    "sum",
    "summary",
    "swiglu",
    "tanh",
    "tie",
    "tile",
    "train_step",
    "transforms",
    "transpose",
]

if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name == "sklearn":  # imported on use, as it needs an extra
            return _importlib.import_module("nnkit.sklearn")
        raise _not_in_module("nk", name, __all__)
