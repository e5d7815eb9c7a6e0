"""Checks of what users pass: keywords, with hints for those of Keras and PyTorch, and functions."""

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.errors import BadTypeError, BadValueError, suggestion
from nnkit.functional.arrays import describe, wide

P = ParamSpec("P")
R = TypeVar("R")

_DATA = "data", "Pass the data as one argument: (x, y)."
_RATE = "optimizer", "The rate is the optimizer's: optimizer=optax.adam(1e-3)."
_CLIPPING = "optimizer", "Write optimizer=optax.chain(optax.clip_by_global_norm(1.0), ...)."
_PREFETCHED = "data", "Leave it out: batches are fetched ahead."
# For each, the parameter that a function must have for the advice to hold, and the advice.
_HINTS = {
    "x": _DATA,
    "y": _DATA,
    "validation_data": ("validation", "Write validation=(x, y)."),
    "validation_split": ("validation", "Write validation=0.2, for a seeded split."),
    "validation_batch_size": (
        "validation",
        "Validation uses batch_size; or pass a list of batches.",
    ),
    "validation_steps": ("validation", "Pass a list of that many batches as validation=."),
    "validation_freq": ("validate_every", "Write validate_every=, in steps."),
    "eval_steps": ("validate_every", "Write validate_every=."),
    "verbose": ("progress", "Write progress=False, or progress=True."),
    "sample_weight": ("loss", "Weights come with the data: (x, y, weights)."),
    "class_weight": (
        "loss",
        "Write loss=functools.partial(nk.losses.cross_entropy, class_weights={0: 1.0, 1: 3.0}).",
    ),
    "criterion": ("loss", "Write loss=."),
    "loss_fn": ("loss", "Write loss=."),
    "weighted_metrics": ("metrics", "Write metrics=: each one gets the data's weights."),
    "return_dict": ("metrics", "Leave it out: logs are always a dict."),
    "initial_epoch": ("resume", "To go on with a run, pass checkpoint_dir= and resume=True."),
    "steps_per_epoch": ("steps", "Write validate_every=, and steps= for the whole run."),
    "max_steps": ("steps", "Write steps=."),
    "save_total_limit": ("keep_checkpoints", "Write keep_checkpoints=."),
    "gradient_checkpointing": ("remat", "Write remat=True."),
    "steps": ("data", "All the data is read: give an iterable of that many batches."),
    "max_epochs": ("epochs", "Write epochs=."),
    "num_epochs": ("epochs", "Write epochs=."),
    "steps_per_execution": ("epochs", "Leave it out: many steps share a compiled call already."),
    "jit_compile": ("data", "Leave it out: steps are always compiled."),
    "run_eagerly": ("debug", "Write debug=True, or work inside jax.disable_jit()."),
    "workers": _PREFETCHED,
    "use_multiprocessing": _PREFETCHED,
    "max_queue_size": _PREFETCHED,
    "lr": _RATE,
    "learning_rate": _RATE,
    "weight_decay": ("optimizer", "Write optimizer=optax.adamw(1e-3, weight_decay=1e-4)."),
    "clipnorm": _CLIPPING,
    "gradient_clip_val": _CLIPPING,
    "use_ema": ("ema", "Write ema=0.999."),
    "gradient_accumulation_steps": ("accumulate", "Write accumulate=."),
    "accumulate_grad_batches": ("accumulate", "Write accumulate=."),
    "random_state": ("seed", "Write seed=."),
    "device": ("sharding", "JAX picks the device; for several, pass sharding=."),
}


def with_hints(function: Callable[P, R]) -> Callable[P, R]:
    """The function, with errors for wrong arguments that say what to write."""
    parameters = inspect.signature(function).parameters
    positional = inspect.getfullargspec(function).args
    required = [name for name, one in parameters.items() if one.default is one.empty]

    @functools.wraps(function)
    def checked(*args: P.args, **options: P.kwargs) -> R:
        name = function.__name__
        for option in options:
            if option not in parameters:
                needed, advice = _HINTS.get(option, ("", ""))
                advice = advice if needed in parameters else suggestion(option, parameters)
                raise BadTypeError(f"{name} has no option {option}=. {advice}")
        if len(args) > len(positional):
            raise BadTypeError(
                f"{name} takes ({', '.join(positional)}), and the rest by keyword; got {len(args)} "
                f"arguments by position. {_DATA[1] if 'data' in parameters else ''}".strip()
            )
        for missing in required[len(args) :]:
            if missing not in options:
                raise BadTypeError(f"{name} needs {missing}=.")
        return function(*args, **options)

    return checked


def checked_function(noun: str, function: object, *parameters: str) -> Callable[..., Any]:
    """A user's function, if it can be called with these parameters."""
    wanted = f"{noun} must be a function of ({', '.join(parameters)})"
    if not callable(function):
        raise BadTypeError(f"{wanted}, got {function!r}.")
    try:
        inspect.signature(function, follow_wrapped=False).bind(*parameters)
    except TypeError as error:
        raise BadTypeError(f"{wanted}, but this one cannot be called so: {error}.") from None
    return function


def is_real(value: object) -> bool:
    """Whether it is a real number or a bool, or an array of them."""
    if isinstance(value, Array | np.ndarray | np.generic):
        is_key = jnp.issubdtype(value.dtype, jax.dtypes.extended)
        return not is_key and jnp.isdtype(value.dtype, ("bool", "integral", "real floating"))
    return isinstance(value, numbers.Real)


def scalar_logs(noun: str, logs: object) -> dict[str, Array]:
    """The logs that a user's step or objective has returned, each in at least float32."""
    if not isinstance(logs, Mapping) or not all(isinstance(name, str) for name in logs):
        raise BadTypeError(
            f"The logs of the {noun} must be a dict of scalars by name, got {describe(logs)}."
        )
    for name, value in logs.items():
        if not is_real(value) or np.ndim(value):
            raise BadValueError(
                f"The log {name!r} of the {noun} must be a scalar, got {describe(value)}. Log its "
                "mean, or each of its values under a name."
            )
    return {name: wide(value) for name, value in logs.items()}
