"""Rotary positions, with the ways in which models stretch them to longer contexts."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError, listing, suggestion
from nnkit.functional.arrays import floating, wide, wide_dtype

Scaling = Mapping[str, Any]  # with the keys of transformers' `rope_parameters`

_CONTEXT = "original_max_position_embeddings"


class _Waves(NamedTuple):
    frequencies: np.ndarray  # one for each pair of channels that turns
    gain: float = 1.0


def _linear(frequencies: np.ndarray, base: float, scaling: Scaling) -> _Waves:
    return _Waves(frequencies / scaling["factor"])


def _blended(frequencies: np.ndarray, factor: float, slowed: np.ndarray) -> np.ndarray:
    """Each frequency over `factor` where `slowed` is 1 or more, and as it is where 0 or less."""
    share = slowed.clip(0, 1)
    return frequencies * (1 - share + share / factor)


def _llama3(frequencies: np.ndarray, base: float, scaling: Scaling) -> _Waves:
    turns = frequencies * scaling[_CONTEXT] / (2 * math.pi)
    low = scaling["low_freq_factor"]
    high = scaling["high_freq_factor"]
    slowed = (high - turns) / (high - low) if high > low else np.float64(turns < low)
    return _Waves(_blended(frequencies, scaling["factor"], np.asarray(slowed)))


def _yarn_gain(scaling: Scaling) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(scaling["factor"], 1))

    if "attention_factor" in scaling:
        return float(scaling["attention_factor"])
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return gain(scaling["mscale"]) / gain(scaling["mscale_all_dim"])
    return gain(1)


def _yarn(frequencies: np.ndarray, base: float, scaling: Scaling) -> _Waves:
    pairs = len(frequencies)

    def pair_with(turns: float) -> float:
        """The pair that turns so often within the original context."""
        return pairs * math.log(scaling[_CONTEXT] / (2 * math.pi * turns), base)

    first = pair_with(scaling.get("beta_fast", 32))
    last = pair_with(scaling.get("beta_slow", 1))
    if scaling.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * pairs - 1)
    slowed = (np.arange(pairs) - first) / (last - first or 1e-3)
    return _Waves(_blended(frequencies, scaling["factor"], slowed), _yarn_gain(scaling))


class _Type(NamedTuple):
    waves: Callable[[np.ndarray, float, Scaling], _Waves]
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


_TYPES = {
    "default": _Type(lambda frequencies, base, scaling: _Waves(frequencies)),
    "linear": _Type(_linear, ("factor",)),
    "llama3": _Type(_llama3, ("factor", "low_freq_factor", "high_freq_factor", _CONTEXT)),
    "yarn": _Type(
        _yarn,
        ("factor", _CONTEXT),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
}


def _checked_value(key: str, value: object) -> object:
    if key == "truncate":
        checks.flags(truncate=value)
        return bool(value)
    if key == "partial_rotary_factor":
        return checks.number(key, value, 0, 1, "(]")
    return checks.number(key, value, 0, ends="[)" if key.startswith("mscale") else "()")


def checked_scaling(scaling: object) -> dict[str, Any]:
    """`rope_parameters` in one spelling. None counts as left out, and "type" as "rope_type"."""
    if not isinstance(scaling, Mapping):
        raise BadTypeError(f"Expected a dict with the keys of rope_parameters, got {scaling!r}.")
    given = {key: value for key, value in scaling.items() if value is not None}
    older = given.pop("type", "default")
    name = checks.choice("rope_type", given.pop("rope_type", older), _TYPES)
    _, required, optional = _TYPES[name]
    known = ("rope_theta", "partial_rotary_factor", *required, *optional)
    for key in given:
        if key not in known:
            raise BadValueError(f"rope_type {name!r} has no key {key!r}. {suggestion(key, known)}")
    if missing := [key for key in required if key not in given]:
        raise BadValueError(f"rope_type {name!r} needs {listing(missing)}.")
    checked = {key: _checked_value(key, given[key]) for key in known if key in given}
    if given.get("high_freq_factor", 0) < given.get("low_freq_factor", 0):
        raise BadValueError("high_freq_factor must be at least low_freq_factor.")
    return {"rope_type": name, **checked}


def turned_channels(size: int, scaling: Scaling) -> int:
    """How many of a head's channels turn."""
    count = int(size * scaling.get("partial_rotary_factor", 1))
    if count % 2 or (size and not count):
        raise BadValueError(
            f"RoPE turns pairs of channels, so it needs an even head size, or an even part of it "
            f"by partial_rotary_factor; got {count} channels of {size}."
        )
    return count


def _checked_positions(positions: ArrayLike, x: Array) -> Array:
    positions = jnp.asarray(positions)
    if not jnp.issubdtype(positions.dtype, jnp.integer):
        raise BadTypeError(
            f"positions must be integers, got {positions.dtype}. "
            'If they come from a model input, declare it with dtype="int32".'
        )
    if positions.shape not in (x.shape[:2], (1, x.shape[1])):
        raise BadValueError(
            f"Expected positions of shape (batch, time) = {x.shape[:2]}, got {positions.shape}."
        )
    return positions


def rope(
    x: ArrayLike,
    *,
    base: float = 10_000.0,
    offset: ArrayLike = 0,
    positions: ArrayLike | None = None,
    scaling: Scaling | None = None,
) -> Array:
    """Rotary positions for `x` of shape `(batch, time, heads, size)`, starting at `offset`.

    Channel `i` pairs with channel `i + size / 2`, as in transformers' Llama, and the pair turns
    by `position / base ** (2i / size)`. `positions`, `(batch, time)` integers, replace 0, 1, 2, ...

    `scaling` has the keys of transformers' `rope_parameters`. Its `rope_type` is "default",
    "linear", "llama3" or "yarn", and its `rope_theta` replaces `base`. With a
    `partial_rotary_factor`, only that share of the channels turns, the first ones.
    """
    x = floating(x)
    if x.ndim != 4:
        raise BadValueError(f"RoPE needs (batch, time, heads, an even head size), got {x.shape}.")
    scaling = checked_scaling({} if scaling is None else scaling)
    base = scaling.get("rope_theta", checks.positive("base", base))
    count = turned_channels(x.shape[-1], scaling)
    plain = base ** (-np.arange(0, count, 2) / count)
    frequencies, gain = _TYPES[scaling["rope_type"]].waves(plain, base, scaling)

    dtype = wide_dtype(x.dtype)
    if positions is None:
        places = jnp.arange(x.shape[1], dtype=dtype)[None]
    else:
        places = _checked_positions(positions, x).astype(dtype)
    places += jnp.asarray(offset, dtype)
    angles = places[:, :, None, None] * jnp.asarray(frequencies, dtype)[None, None, None]
    cos = jnp.cos(angles) * gain
    sin = jnp.sin(angles) * gain
    first, second, rest = jnp.split(wide(x), [count // 2, count], axis=-1)
    parts = [first * cos - second * sin, second * cos + first * sin, rest]
    return jnp.concatenate([part for part in parts if part.shape[-1]], axis=-1).astype(x.dtype)
