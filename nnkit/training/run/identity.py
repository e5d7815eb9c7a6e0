"""Telling whether a checkpoint is that of this run."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import jax
import numpy as np

from nnkit.errors import BadFileError, BadValueError, warn
from nnkit.training.placement import plain, to_host
from nnkit.training.run.tasks import Record

START = "state to start from"
_READ_WHOLE = 1 << 20  # elements
_PIECES = 32
_PIECE = 1 << 12  # elements


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def digests(values: Mapping[str, object]) -> dict[str, str]:
    return {name: digest(value) for name, value in values.items()}


def layout(tree: object) -> list[tuple[str, tuple[int, ...], str]]:
    """The path, shape and dtype of each leaf."""
    return [
        (jax.tree_util.keystr(path, simple=True, separator="/"), leaf.shape, str(leaf.dtype))
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]


def _sampled(array: np.ndarray) -> np.ndarray:
    """All of a small array, and a few stretches of a large one, which may be on a disk."""
    if array.size <= _READ_WHOLE:
        return array.ravel()
    starts = np.linspace(0, array.size - _PIECE, _PIECES).astype(np.int64)
    return np.concatenate([array.flat[start : start + _PIECE] for start in starts])


def sketch(tree: object) -> list[float]:
    """A number for each array, which another value or order changes, and rounding hardly does."""
    numbers = []
    for leaf in jax.tree.leaves(tree):
        with np.errstate(all="ignore"):
            values = _sampled(to_host(plain(leaf))).real.astype(np.float32).astype(np.float64)
        # The logarithm keeps a column of large values from hiding the others.
        values = np.arcsinh(np.nan_to_num(values, nan=0.5))
        waves = np.cos(np.arange(values.size))
        numbers.append(float(np.sum(values * waves)) / math.sqrt(max(values.size, 1)))
    return numbers


def _agree(saved: object, given: object) -> bool:
    if isinstance(saved, list) and isinstance(given, list) and len(saved) == len(given):
        return all(map(_agree, saved, given))
    if isinstance(saved, float) and isinstance(given, float):
        return math.isclose(saved, given, rel_tol=0, abs_tol=1e-6)
    return saved == given


def _differences(saved: Mapping[str, object], given: Mapping[str, object]) -> list[str]:
    """What a checkpoint does not mention counts as the same."""
    names = [name for name in given if name in saved and not _agree(saved[name], given[name])]
    return list(dict.fromkeys(name.partition(" | ")[0] for name in names))


@dataclass(frozen=True)
class Identity:
    """JSON values by name. In a name, " | " starts the conditions under which values compare."""

    required: Mapping[str, object]  # a checkpoint that differs is refused
    expected: Mapping[str, object] = field(default_factory=dict)  # a difference is warned of
    adjustable: Mapping[str, object] = field(default_factory=dict)  # likewise, if no step is left
    # Required too. Those at None are not recorded, as release 1, which lacks them, recorded none.
    options: Mapping[str, object] = field(default_factory=dict)

    @property
    def _chosen(self) -> dict[str, object]:
        return {name: value for name, value in self.options.items() if value is not None}

    def record(self) -> Record:
        identity = {**self.required, "options": self._chosen} if self._chosen else self.required
        return {"identity": identity, "recipe": {**self.expected, **self.adjustable}}

    def require(self, path: Path, description: Record) -> None:
        saved = description.get("identity")
        if not isinstance(saved, dict):
            raise BadFileError(f"{path} is not a checkpoint.")
        options = saved.get("options", {})
        unset = dict.fromkeys([*options, *self._chosen])
        given = {**unset, **self._chosen, **self.required}
        saved = {**unset, **options, **saved}
        said = [
            f"another {name}"
            if name in ("model", "optimizer", "state")
            else f"{name}={saved[name]!r}, not {given[name]!r}"
            for name in _differences(saved, given)
        ]
        if said:
            raise BadValueError(
                f"{path} is from a different run, with {'; '.join(said)}. Go back to that, or use "
                "another folder."
            )

    def review(self, path: Path, description: Record, restored: object, finished: bool) -> None:
        """Warn of what differs. `restored` is the checkpoint's state, which is a fair start too."""
        compared = {**self.expected, **(self.adjustable if finished else {})}
        names = _differences(description.get("recipe", {}), compared)
        if START in names and _agree(sketch(restored), compared[START]):
            names.remove(START)
        if names:
            effect = "is finished, so it is returned" if finished else "goes on"
            warn(
                f"{path} is from a run that differs in its {', and its '.join(names)}. That run "
                f"{effect}, with its own weights and history. For a new run, use another folder."
            )
