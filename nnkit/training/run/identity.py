"""Telling whether a checkpoint is that of this run."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import jax

from nnkit.errors import BadValueError
from nnkit.training.data.sketches import agree, sketch
from nnkit.training.run.tasks import Record

START = "state to start from"
# With another of these, the checkpoint's arrays would mean something else.
_FIXED = ("state", "step", "precision", "ema", "seed")
_WAYS_ON = 'pass resume="anyway" to go on from the checkpoint all the same, or use another folder'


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


def _differences(saved: Mapping[str, object], given: Mapping[str, object]) -> list[str]:
    """What a checkpoint does not mention counts as the same."""
    names = [name for name in given if name in saved and not agree(saved[name], given[name])]
    return list(dict.fromkeys(name.partition(" | ")[0] for name in names))


def other_run(path: Path, names: list[str]) -> BadValueError:
    return BadValueError(
        f"{path} is from a run that differs in its {', and its '.join(names)}. Go back to that, "
        f"{_WAYS_ON}."
    )


@dataclass(frozen=True)
class Identity:
    """JSON values by name. In a name, " | " starts the conditions under which values compare."""

    settings: Mapping[str, object]  # options, which an error can show
    contents: Mapping[str, object] = field(default_factory=dict)  # digests of data and code
    adjustable: Mapping[str, object] = field(default_factory=dict)  # free while steps are left

    def record(self) -> Record:
        return {**self.settings, **self.contents, **self.adjustable}

    def check_settings(self, path: Path, saved: Record, anyway: bool) -> None:
        names = _differences(saved, self.settings)
        fixed = [name for name in names if name in _FIXED]
        said = [
            f"another {name}"
            if name in ("model", "optimizer", "state")
            else f"{name}={saved[name]!r}, not {self.settings[name]!r}"
            for name in (fixed if anyway else names)
        ]
        if said:
            raise BadValueError(
                f"{path} is from a different run, with {'; '.join(said)}. Go back to that, "
                f"{'or use another folder' if fixed else _WAYS_ON}."
            )

    def changed_contents(self, saved: Record, restored: object) -> list[str]:
        """`restored` is the checkpoint's state, which is a fair start too."""
        names = _differences(saved, self.contents)
        if START in names and agree(sketch(restored), self.contents[START]):
            names.remove(START)
        return names

    def adjustments(self, saved: Record) -> list[str]:
        return _differences(saved, self.adjustable)
