"""Checks of the functions that users give a run, and of the logs that those return."""

import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import describe, wide


def checked_function(noun: str, function: object, *parameters: str) -> Callable[..., Any]:
    """`function`, if it can be called with these parameters."""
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
    """The logs that a step or an objective has returned, each in at least float32."""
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
