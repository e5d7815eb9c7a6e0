"""Experts that see only their own tokens."""

from collections.abc import Callable
from typing import Any

from jax import Array

# Trees of weights. An array of three axes has the experts on its first; all experts share the rest.
Stacks = tuple[Any, ...]
Expert = Callable[[Array, Stacks], Array]  # of `(tokens, width)` and one expert's weights


def is_stack(leaf: Array) -> bool:
    return leaf.ndim == 3
