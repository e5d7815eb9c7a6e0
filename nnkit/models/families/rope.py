"""The rotary positions and windows of a config, in each of their spellings."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nnkit import checks
from nnkit.errors import BadFileError, BadValueError
from nnkit.models.families.config import Config

Rope = float | Mapping[str, object]

_KEYS = {
    "default": "",
    "linear": "factor",
    "llama3": "factor low_freq_factor high_freq_factor original_max_position_embeddings",
    "yarn": """
        factor original_max_position_embeddings attention_factor beta_fast beta_slow mscale
        mscale_all_dim truncate
    """,
}
_LAYER_TYPES = ("full_attention", "sliding_attention")


def rope_of(section: Config, base: float, max_length: int) -> Rope:
    """The option `rope=` for a config's section of such parameters, whose default base is given."""
    section.require({"partial_rotary_factor": 1})
    old_form = section.choice("type", list(_KEYS))
    form = section.one_of("rope_type", section.get("rope_type", old_form), _KEYS)
    base = section.get("rope_theta", base)
    if form == "default":
        return base
    rope = section.options({key: key for key in _KEYS[form].split()})
    if form != "linear":
        original = rope.setdefault("original_max_position_embeddings", max_length)
    if form == "yarn":
        rope.setdefault("factor", max_length / original)
    return {"rope_type": form, "rope_theta": base, **rope}


def ropes_of(
    config: Config, bases: tuple[float, float], max_length: int, scales_windows: bool
) -> dict[str, Any]:
    """`rope` and `window_rope`, for a family whose windowed blocks have a base of their own."""
    parameters = config.section("rope_parameters")
    full, sliding = (parameters.section(name) for name in _LAYER_TYPES)
    scaling = config.section("rope_scaling")
    if scales_windows:
        sliding = sliding.updated(scaling)
    return {
        "rope": rope_of(full.updated(scaling), bases[0], max_length),
        "window_rope": rope_of(sliding, bases[1], max_length),
    }


def windowed_blocks(config: Config, default: Sequence[bool]) -> list[bool]:
    """Which blocks have a window."""
    if (names := config.get("layer_types")) is None:
        return list(default)
    if len(names) != len(default):
        raise BadFileError(
            f"In config.json, layer_types has {len(names)} of {len(default)} layers."
        )
    return [config.one_of("layer_types", name, _LAYER_TYPES) != "full_attention" for name in names]


def checked_windowed(
    windowed: Sequence[bool] | None, depth: int, default: Callable[[int], bool]
) -> Sequence[bool]:
    """The option `windowed`, which for None is `default` of each block's number."""
    checks.layer_count("depth", depth, minimum=0)
    if windowed is None:
        return [default(index) for index in range(depth)]
    if len(windowed) != depth or not all(isinstance(flag, bool) for flag in windowed):
        raise BadValueError(
            f"windowed must hold a bool for each of {depth} blocks, got {windowed}."
        )
    return windowed
