"""Weight initializers. Each function returns comparable data, called as `(key, shape, dtype)`.

Any function with that signature, such as those of `jax.nn.initializers`, works in their place.
Fans count the last axis as outputs, the one before as inputs, and the rest as receptive field.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import initializers as jax_initializers
from jax.typing import DTypeLike

from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError, suggestion
from nnkit.functional.arrays import wide_dtype

__all__ = [
    "Initializer",
    "full",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "identity",
    "lecun_normal",
    "lecun_uniform",
    "normal",
    "ones",
    "orthogonal",
    "truncated_normal",
    "uniform",
    "variance_scaling",
    "zeros",
]

Initializer = Callable[[Array, tuple[int, ...], Any], Array]
"""A function `(key, shape, dtype)`, as in `jax.nn.initializers`."""
InitializerLike = Initializer | str

_TRUNCATED_SPREAD = np.float32(0.87962566103423978)  # of the normal distribution, cut at -2 and 2


@dataclass(frozen=True, repr=False)
class Recipe:
    """A built-in initializer as data, which can be compared and saved: its function and arguments."""

    kind: str
    arguments: tuple[float | str, ...]

    def __call__(self, key: Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> Array:
        if self.kind in ("identity", "orthogonal") and len(shape) < 2:
            raise BadValueError(f"{self} needs at least two axes, got shape {tuple(shape)}.")
        if self.kind == "full" or not math.prod(shape):
            return jnp.full(shape, float(self.arguments[0]), dtype)
        return self._sample(key, tuple(shape), wide_dtype(dtype)).astype(dtype)

    def _sample(self, key: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        call: list[Any] = [self.kind, *self.arguments]
        match call:
            case "uniform", low, high:
                return jax.random.uniform(key, _few_axes(shape), dtype, low, high).reshape(shape)
            case "normal", std, mean:
                return mean + std * jax.random.normal(key, _few_axes(shape), dtype).reshape(shape)
            case "truncated_normal", std, mean:
                draw = jax.random.truncated_normal(key, -2, 2, _few_axes(shape), dtype)
                return mean + std * draw.reshape(shape)
            case "variance_scaling", scale, mode, distribution:
                variance, drawn = _scaled_variance(shape, scale, mode)
                sample = jax_initializers.variance_scaling(variance, "fan_in", distribution)
                return sample(key, drawn, dtype).reshape(shape)
            case "identity", gain:
                center = tuple(size // 2 for size in shape[:-2])
                eye = jnp.eye(shape[-2], shape[-1], dtype=dtype)
                return jnp.zeros(shape, dtype).at[center].set(gain * eye)
        _, gain = call
        return jax_initializers.orthogonal(gain)(key, shape, dtype)

    def factored(self, shape: tuple[int, ...]) -> tuple["Recipe", np.float32] | None:
        """A recipe that ignores its shape, and a factor that gives this one's float32 values exactly."""
        call: list[Any] = [self.kind, *self.arguments]
        match call:
            case ("uniform" | "normal" | "truncated_normal", *_):
                return self, np.float32(1)
            # Not for "normal", where XLA may merge the factor with another, and so round otherwise.
            case "variance_scaling", scale, mode, ("uniform" | "truncated_normal") as distribution:
                scaled, (rows, _) = _scaled_variance(shape, scale, mode)
                variance = np.float32(scaled / rows)
                if distribution == "uniform":
                    return Recipe("uniform", (-1, 1)), np.sqrt(3 * variance)
                return Recipe("truncated_normal", (1, 0)), np.sqrt(variance) / _TRUNCATED_SPREAD
        return None

    @property
    def constant(self) -> float | None:
        """The value of all elements, if they have one."""
        return float(self.arguments[0]) if self.kind == "full" else None

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(map(repr, self.arguments))})"


def _few_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape to draw in. The values are the same in any, and few axes compile far sooner."""
    return shape if len(shape) < 3 else (1, math.prod(shape))


def _scaled_variance(
    shape: tuple[int, ...], scale: float, mode: str
) -> tuple[float, tuple[int, ...]]:
    """The variance times the fan-in of the shape to draw in, which JAX divides by; and that shape."""
    *field, inputs, outputs = shape if len(shape) > 1 else (1, math.prod(shape))
    fans = {"fan_in": inputs, "fan_out": outputs, "fan_avg": (inputs + outputs) / 2}
    drawn = _few_axes((*field, inputs, outputs))
    return scale / (math.prod(field) * fans[mode]) * drawn[0], drawn


def full(value: float) -> Initializer:
    """Every element is `value`."""
    return Recipe("full", (checks.number("value", value, ends="[]"),))


def zeros() -> Initializer:
    """Every element is 0."""
    return full(0)


def ones() -> Initializer:
    """Every element is 1."""
    return full(1)


def uniform(low: float = -0.05, high: float = 0.05) -> Initializer:
    """Uniform on `[low, high)`."""
    return Recipe("uniform", (checks.number("low", low), checks.number("high", high, low)))


def normal(stddev: float = 0.02, mean: float = 0.0) -> Initializer:
    """Normal, with this standard deviation and mean."""
    return Recipe("normal", (checks.positive("stddev", stddev), checks.number("mean", mean)))


def truncated_normal(stddev: float = 0.02, mean: float = 0.0) -> Initializer:
    """`normal`, cut at two standard deviations, which leaves 0.88 of its spread."""
    return Recipe(
        "truncated_normal", (checks.positive("stddev", stddev), checks.number("mean", mean))
    )


def variance_scaling(
    scale: float = 1.0, mode: str = "fan_in", distribution: str = "truncated_normal"
) -> Initializer:
    """Zero mean and a variance of `scale / fan`. A vector has a fan-in of one.

    `mode` is "fan_in", "fan_out" or "fan_avg"; `distribution` is "truncated_normal", "normal"
    or "uniform".
    """
    checks.choice("mode", mode, ("fan_in", "fan_out", "fan_avg"))
    checks.choice("distribution", distribution, ("truncated_normal", "normal", "uniform"))
    return Recipe("variance_scaling", (checks.positive("scale", scale), mode, distribution))


def glorot_uniform() -> Initializer:
    """Uniform, with variance `2 / (fan_in + fan_out)`."""
    return variance_scaling(1, "fan_avg", "uniform")


def glorot_normal() -> Initializer:
    """Truncated normal, with variance `2 / (fan_in + fan_out)`."""
    return variance_scaling(1, "fan_avg")


def he_uniform() -> Initializer:
    """Uniform, with variance `2 / fan_in`."""
    return variance_scaling(2, "fan_in", "uniform")


def he_normal() -> Initializer:
    """Truncated normal, with variance `2 / fan_in`."""
    return variance_scaling(2, "fan_in")


def lecun_uniform() -> Initializer:
    """Uniform, with variance `1 / fan_in`."""
    return variance_scaling(1, "fan_in", "uniform")


def lecun_normal() -> Initializer:
    """Truncated normal, with variance `1 / fan_in`."""
    return variance_scaling(1, "fan_in")


def identity(gain: float = 1.0) -> Initializer:
    """`gain` times the identity matrix; for a convolution, at the kernel's centre."""
    return Recipe("identity", (checks.number("gain", gain),))


def orthogonal(gain: float = 1.0) -> Initializer:
    """`gain` times a random matrix with orthonormal columns, or rows where those are fewer."""
    return Recipe("orthogonal", (checks.number("gain", gain),))


FACTORIES: dict[str, Callable[..., Initializer]] = {name: globals()[name] for name in __all__[1:]}


@dataclass(frozen=True)
class _ByGroup:
    """Draws each group of a kernel's outputs on its own."""

    recipe: Recipe
    groups: int

    def __call__(self, key: Array, shape: Sequence[int], dtype: DTypeLike) -> Array:
        one = (*shape[:-1], shape[-1] // self.groups)
        keys = jax.random.split(key, self.groups)
        return jax.vmap(lambda key: self.recipe(key, one, dtype), out_axes=-2)(keys).reshape(shape)


def by_group(initializer: Initializer, groups: int) -> Initializer:
    """An initializer whose fan-out is that of one of a kernel's `groups`. A user's stays as it is."""
    if groups == 1 or not isinstance(initializer, Recipe):
        return initializer
    counts_outputs = initializer.kind in ("identity", "orthogonal") or any(
        mode in initializer.arguments for mode in ("fan_out", "fan_avg")
    )
    return _ByGroup(initializer, groups) if counts_outputs else initializer


def resolve(initializer: InitializerLike) -> Initializer:
    """An initializer from itself, from its name, or from its function left uncalled."""
    if isinstance(initializer, str):
        named = {name: factory for name, factory in FACTORIES.items() if name != "full"}
        if initializer not in named:
            raise BadValueError(
                f"Unknown initializer {initializer!r}. {suggestion(initializer, named)}"
            )
        return named[initializer]()
    if not callable(initializer):
        raise BadTypeError(
            f"Expected an initializer, got {initializer!r}. For a constant, use initializers.full."
        )
    name = getattr(initializer, "__name__", "")
    return resolve(name) if globals().get(name) is initializer else initializer
