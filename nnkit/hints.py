"""Hints for users who reach for a name from Keras or PyTorch: how nnkit spells it.

In the tables, a key is one or more names, separated by spaces.
"""

import difflib
import re
from collections.abc import Collection, Mapping

from nnkit.errors import UnknownNameError

_FIT = "Write run = nk.fit(model, (x, y), loss=..., optimizer=...)."
_PREDICT = "Write nk.compile(model, run.state)(x), or init, predict = nk.build(model)."

# By module. These names are as `_normalized` gives them.
_IN_MODULES = {
    "nk": {
        "sequential": 'Join layers with >>: nk.input("x", (None, 8)) >> nk.dense(4) >> nk.relu().',
        "model": 'A model is its output node, or a dict of them: nk.input("x") >> nk.dense(4).',
        "module": "Write a function from nodes to a node; for weights of your own, use @nk.layer.",
        "nn": "Layers are in nk itself, as nk.dense(128), and functions in nk.functional.",
        "input inputlayer": 'Write nk.input("x", (None, 64)): the shape has the batch axis.',
        "linear lazylinear": "Write nk.dense(units): the input's size is inferred.",
        "conv convolution": "Write nk.conv(features, size): the input gives the rank.",
        "maxpooling": "Write nk.max_pool(window).",
        "averagepooling": "Write nk.avg_pool(window).",
        "globalaveragepooling": "Write nk.global_avg_pool().",
        "globalmaxpooling": "Write nk.global_max_pool().",
        "batchnormalization": "Write nk.batch_norm().",
        "layernormalization": "Write nk.layer_norm().",
        "groupnormalization": "Write nk.group_norm(groups).",
        "unitnormalization": "Write nk.l2_normalize().",
        "normalization normalize rescaling": "Write nk.standardize(mean, scale).",
        "multiheadattention": "Write nk.attention(heads).",
        "simplernn": "Write nk.rnn(units).",
        "upsample upsampling resizing": "Write nk.resize(size).",
        "zeropad zeropadding": "Write nk.pad(padding).",
        "permute": "Write nk.transpose(axes), which count the batch axis.",
        "cat concat": "Write nk.concatenate(a, b).",
        "lambda": "Write nk.fn(function).",
        "activation": "Each activation is a layer, as nk.relu().",
        "timedistributed": "Leave it out: nk.dense acts on the last axis at every step.",
        "randomrotation randomtranslation randomzoom": "Write nk.random_affine(...).",
        "randomhorizontalflip": "Write nk.random_flip().",
        "randomerasing": "Write nk.random_erase().",
        "optim optimizers adam adamw sgd": "Optimizers are optax's: optax.adam(1e-3).",
        "train trainer": _FIT,
        "predict": _PREDICT,
        "loadmodel": "Write model, state = nk.load(path).",
        "nograd": "Leave it out: nothing records gradients.",
        "dataloader dataset": "nk.fit takes arrays, or any iterable of batches.",
    },
    "nk.functional": {
        "linear": "Write nk.functional.dense(x, kernel, bias).",
        "interpolate": "Write nk.functional.resize(x, size).",
        "normalize": "Write nk.functional.l2_normalize(x).",
        "scaleddotproductattention": "Write nk.functional.attention(query, key, value).",
    },
    "nk.losses": {
        "categoricalcrossentropy sparsecategoricalcrossentropy nll": "Write nk.losses.cross_entropy.",
        "bce bcewithlogits": "Write nk.losses.binary_cross_entropy, which takes logits.",
        "meansquarederror": "Write nk.losses.mse.",
        "meanabsoluteerror l1": "Write nk.losses.mae.",
        "smoothl1": "Write nk.losses.huber.",
        "kldiv": "Write nk.losses.kl_divergence.",
        "tripletmargin": "Write nk.losses.triplet.",
        "pinball": "Write nk.losses.quantile.",
    },
    "nk.metrics": {
        "auc auroc": "Write nk.metrics.roc_auc.",
        "binaryaccuracy categoricalaccuracy sparsecategoricalaccuracy": "Write nk.metrics.accuracy.",
        "meaniou jaccard": "Write nk.metrics.iou.",
        "meansquarederror": "Write nk.metrics.mse.",
        "meanabsoluteerror": "Write nk.metrics.mae.",
        "rootmeansquarederror": "Write nk.metrics.rmse.",
    },
}

_OF_MODELS = {
    "fit": _FIT,
    "compile": f"There is no such step. {_FIT}",
    "evaluate": "Write nk.evaluate(model, run.state, (x, y), loss=...).",
    "predict predict_on_batch forward apply": _PREDICT,
    "init build": "Write init, predict = nk.build(model), and state = init(0).",
    "train eval": 'The mode is chosen in nk.build(model, mode="train"), by default inference.',
    "train_on_batch train_step backward zero_grad": "For one step at a time, use nk.train_step.",
    "summary count_params layers modules named_modules children": "Write nk.summary(model).",
    "parameters named_parameters params state_dict weights weight bias kernel get_weights "
    "trainable_weights trainable_variables variables": (
        "A model holds no weights: they are in run.state.params, or init(0).params."
    ),
    "set_weights": "A model holds no weights: write state.replace(params=...).",
    "load_state_dict load_weights": "Write state = nk.load_weights(path, model).",
    "save": "Write nk.save(path, model, state).",
    "save_weights": "Write nk.save_weights(path, state).",
    "export": "Write nk.export(path, model, state).",
    "trainable requires_grad requires_grad_": 'Write state.freeze("layer/*").',
    "get_layer": "Write nk.extract(model, name).",
    "add append": "Write model = model >> layer.",
    "to cuda cpu": "Leave it out: JAX picks the device.",
    "half bfloat16": 'Pass precision="bfloat16" to nk.build or nk.fit.',
}


def _by_name(table: Mapping[str, str]) -> dict[str, str]:
    return {name: hint for names, hint in table.items() for name in names.split()}


_MODEL_HINTS = _by_name(_OF_MODELS)


def _normalized(name: str) -> str:
    """A name in lower case, without underscores, a rank such as "2d", or an ending such as "loss"."""
    return re.sub(r"[123]d|(?<=.)(loss|score)$", "", name.lower().replace("_", ""))


def not_in_module(module: str, name: str, public: Collection[str]) -> UnknownNameError:
    """The error for a name that `nk`, or a module in it, lacks."""
    plain = _normalized(name)
    spellings = {_normalized(known): f"Write {module}.{known}." for known in public}
    hint = (spellings | _by_name(_IN_MODULES[module])).get(plain, "")
    if module == "nk" and name.endswith("Loss"):
        hint = 'Losses are functions in nk.losses, or names such as loss="cross_entropy".'
    elif not hint and (close := difflib.get_close_matches(name.lower(), public, n=1, cutoff=0.75)):
        hint = f"Did you mean {module}.{close[0]}?"
    return UnknownNameError(f"{module} has no {name!r}. {hint}".strip())


def not_of_model(owner: object, name: str) -> UnknownNameError:
    """The error for an attribute that a node or a fragment lacks."""
    message = f"{type(owner).__name__!r} object has no attribute {name!r}."
    return UnknownNameError(f"{message} {_MODEL_HINTS.get(name, '')}".strip())
