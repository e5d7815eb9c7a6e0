"""Position encodings for sequences, whose time is axis 1: absolute, relative (T5) and rotary."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError, listing, suggestion
from nnkit.functional.arrays import as_ids, as_sequence, checked_weight, floating, wide, wide_dtype

RopeScaling = Mapping[str, Any]  # with the keys of transformers' `rope_parameters`

_CONTEXT = "original_max_position_embeddings"


def _frequencies(base: float, channels: int) -> np.ndarray:
    """`base ** (-2i / channels)` for each pair `i` of channels."""
    return checks.positive("base", base) ** (-np.arange(0, channels, 2) / channels)


def learned_positions(x: ArrayLike, table: ArrayLike) -> Array:
    """Add row `t` of `table`, of shape `(max length, features)`, to step `t` of `x`."""
    x = as_sequence(x)
    table = checked_weight("table", table, (*jnp.shape(table)[:1], x.shape[-1]), x)
    if x.shape[1] > len(table):
        raise BadValueError(
            f"The input has {x.shape[1]} steps, but only {len(table)} positions exist."
        )
    return x + table[None, : x.shape[1]]


def sinusoidal_positions(x: ArrayLike, *, base: float = 10_000.0) -> Array:
    """Add `sin(t / base ** (2i / features))` to channel `2i` of step `t`, the cosine to `2i + 1`."""
    x = as_sequence(x)
    _, time, features = x.shape
    dtype = wide_dtype(x.dtype)
    frequencies = _frequencies(base, features)
    angles = jnp.outer(jnp.arange(time, dtype=dtype), jnp.asarray(frequencies, dtype))
    table = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1).reshape(1, time, -1)
    return x + table[..., :features].astype(x.dtype)


def sinusoidal_embedding(steps: ArrayLike, features: int, *, base: float = 10_000.0) -> Array:
    """A new last axis, with `sin(step / base ** (2i / features))` at `2i` and the cosine at `2i + 1`.

    >>> F.sinusoidal_embedding(jnp.array([0]), 4).tolist()
    [[0.0, 1.0, 0.0, 1.0]]
    """
    steps = floating(steps)
    channels = np.arange(checks.integer("features", features)).reshape(*[1] * steps.ndim, -1)
    frequencies = checks.positive("base", base) ** (-(channels - channels % 2) / features)
    times = wide(steps)[..., None]
    angles = times * jnp.asarray(frequencies, times.dtype)
    return jnp.where(channels % 2 == 0, jnp.sin(angles), jnp.cos(angles)).astype(steps.dtype)


def bucket_table(buckets: int, max_distance: int, causal: bool) -> np.ndarray:
    """T5's bucket of each `key - query`, from `-max_distance` to `max_distance`."""
    checks.flags(causal=causal)
    checks.integer("buckets", buckets, minimum=2 if causal else 4)
    each_way = buckets if causal else buckets // 2
    exact = each_way // 2
    checks.integer("max_distance", max_distance, minimum=exact + 1)
    offsets = np.arange(-max_distance, max_distance + 1)
    distances = np.maximum(-offsets, 0) if causal else np.abs(offsets)
    # Each step rounds to float32, since that decides the edges of trained models' buckets.
    ratios = np.maximum(distances, exact).astype(np.float32) / np.float32(exact)
    logarithms = np.log(ratios, dtype=np.float64).astype(np.float32)
    fractions = logarithms / np.float32(math.log(max_distance / exact))
    far = exact + (fractions * np.float32(each_way - exact)).astype(np.int32)
    chosen = np.where(distances < exact, distances, np.minimum(far, each_way - 1))
    return (chosen if causal else chosen + each_way * (offsets > 0)).astype(np.int32)


def bias_between(table: Array, queries: Array, keys: int, max_distance: int, causal: bool) -> Array:
    """T5's bias `(rows, heads, queries, keys)`, for queries at the positions `(rows, queries)`."""
    by_offset = table[bucket_table(len(table), max_distance, causal)].T
    offsets = jnp.arange(keys, dtype=queries.dtype)[None, None] - queries[:, :, None]
    columns = jnp.clip(offsets, -max_distance, max_distance) + max_distance
    return jnp.take(by_offset, columns, axis=1, mode="clip").swapaxes(0, 1)


def relative_position_bias(
    x: ArrayLike, table: ArrayLike, *, max_distance: int = 128, causal: bool = False
) -> Array:
    """T5's `bias` for attention over a sequence `x`, of shape `(1, heads, time, time)`.

    `table` is `(buckets, heads)`. Half of the buckets serve the keys after the query, unless
    `causal`. Near keys have a bucket each; farther ones share buckets, which widen up to
    `max_distance`. Only the length of `x` counts.

    >>> F.relative_position_bias(jnp.ones((1, 3, 8)), jnp.arange(8)[:, None])[0, 0].tolist()
    [[0.0, 5.0, 6.0], [1.0, 0.0, 5.0], [2.0, 1.0, 0.0]]
    """
    table = floating(table)
    if table.ndim != 2:
        raise BadValueError(f"Expected a table of shape (buckets, heads), got {table.shape}.")
    shape = jnp.asarray(x).shape
    if len(shape) < 2:
        raise BadValueError(f"Expected an input of shape (batch, time, ...), got {shape}.")
    queries = jnp.arange(shape[1], dtype=jnp.int32)[None]
    return bias_between(table, queries, shape[1], max_distance, causal)


def _interpolate(frequencies: np.ndarray, factor: float, ramp: np.ndarray) -> np.ndarray:
    """Divide the frequencies by `factor` where `ramp >= 1`, keep them where `ramp <= 0`."""
    ramp = ramp.clip(0, 1)
    return frequencies * (1 - ramp + ramp / factor)


def _llama3(frequencies: np.ndarray, base: float, scaling: RopeScaling) -> np.ndarray:
    rotations = frequencies * scaling[_CONTEXT] / (2 * math.pi)
    low = scaling["low_freq_factor"]
    high = scaling["high_freq_factor"]
    ramp = (high - rotations) / (high - low) if high > low else np.float64(rotations < low)
    return _interpolate(frequencies, scaling["factor"], np.asarray(ramp))


def _yarn(frequencies: np.ndarray, base: float, scaling: RopeScaling) -> np.ndarray:
    pairs = len(frequencies)

    def pair_with(rotations: float) -> float:
        """The pair of channels that rotates so often within the original context."""
        return pairs * math.log(scaling[_CONTEXT] / (2 * math.pi * rotations), base)

    first = pair_with(scaling.get("beta_fast", 32))
    last = pair_with(scaling.get("beta_slow", 1))
    if scaling.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * pairs - 1)
    ramp = (np.arange(pairs) - first) / (last - first or 1e-3)
    return _interpolate(frequencies, scaling["factor"], ramp)


def _yarn_attention_factor(scaling: RopeScaling) -> float:
    def mscale(coefficient: float) -> float:
        return 1 + 0.1 * coefficient * math.log(max(scaling["factor"], 1))

    if "attention_factor" in scaling:
        return float(scaling["attention_factor"])
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return mscale(scaling["mscale"]) / mscale(scaling["mscale_all_dim"])
    return mscale(1)


class _RopeType(NamedTuple):
    """One `rope_type`: how it stretches the frequencies to a longer context, and its keys."""

    stretch: Callable[[np.ndarray, float, RopeScaling], np.ndarray]
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


_ROPE_TYPES = {
    "default": _RopeType(lambda frequencies, base, scaling: frequencies),
    "linear": _RopeType(
        lambda frequencies, _, scaling: frequencies / scaling["factor"], ("factor",)
    ),
    "llama3": _RopeType(_llama3, ("factor", "low_freq_factor", "high_freq_factor", _CONTEXT)),
    "yarn": _RopeType(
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
    """Check and normalize `rope_parameters`. None counts as absent, and "type" as "rope_type"."""
    if not isinstance(scaling, Mapping):
        raise BadTypeError(f"Expected a dict with the keys of rope_parameters, got {scaling!r}.")
    given = {key: value for key, value in scaling.items() if value is not None}
    older = given.pop("type", "default")
    name = checks.choice("rope_type", given.pop("rope_type", older), _ROPE_TYPES)
    _, required, optional = _ROPE_TYPES[name]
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


def rotary_channels(size: int, scaling: RopeScaling) -> int:
    """How many of a head's `size` channels RoPE rotates."""
    count = int(size * scaling.get("partial_rotary_factor", 1))
    if count % 2 or (size and not count):
        raise BadValueError(
            f"RoPE turns pairs of channels, so it needs an even head size, or an even part of it "
            f"by partial_rotary_factor; got {count} channels of {size}."
        )
    return count


def rope(
    x: ArrayLike,
    *,
    base: float = 10_000.0,
    offset: ArrayLike = 0,
    positions: ArrayLike | None = None,
    scaling: RopeScaling | None = None,
) -> Array:
    """Rotary positions for `x` of shape `(batch, time, heads, size)`, starting at `offset`.

    Channel `i` pairs with channel `i + size / 2`, as in transformers' Llama, and the pair rotates
    by `position / base ** (2i / size)`. `positions`, `(batch, time)` integers, replace 0, 1, 2, ...

    `scaling` has the keys of transformers' `rope_parameters`. Its `rope_type` is "default",
    "linear", "llama3" or "yarn", and its `rope_theta` replaces `base`. With a
    `partial_rotary_factor`, only that share of the channels rotates, the first ones.
    """
    x = floating(x)
    if x.ndim != 4:
        raise BadValueError(f"RoPE needs (batch, time, heads, an even head size), got {x.shape}.")
    scaling = checked_scaling({} if scaling is None else scaling)
    base = scaling.get("rope_theta", checks.positive("base", base))
    count = rotary_channels(x.shape[-1], scaling)
    rope_type = scaling["rope_type"]
    frequencies = _ROPE_TYPES[rope_type].stretch(_frequencies(base, count), base, scaling)
    gain = _yarn_attention_factor(scaling) if rope_type == "yarn" else 1.0

    dtype = wide_dtype(x.dtype)
    if positions is None:
        times = jnp.arange(x.shape[1], dtype=dtype)[None]
    else:
        times = as_ids(positions, "positions").astype(dtype)
    if times.shape not in (x.shape[:2], (1, x.shape[1])):
        raise BadValueError(
            f"Expected positions of shape (batch, time) = {x.shape[:2]}, got {times.shape}."
        )
    times += jnp.asarray(offset, dtype)
    angles = times[:, :, None, None] * jnp.asarray(frequencies, dtype)[None, None, None]
    cos = jnp.cos(angles) * gain
    sin = jnp.sin(angles) * gain
    first, second, rest = jnp.split(wide(x), [count // 2, count], axis=-1)
    parts = [first * cos - second * sin, second * cos + first * sin, rest]
    return jnp.concatenate([part for part in parts if part.shape[-1]], axis=-1).astype(x.dtype)
