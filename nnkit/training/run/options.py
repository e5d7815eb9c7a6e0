"""The options of the loop, checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nnkit import checks
from nnkit.callbacks.protocol import Callback, Hook, as_callbacks
from nnkit.errors import BadValueError
from nnkit.paths import StrPath, local_path

Resume = bool | Literal["anyway"]


@dataclass(frozen=True, kw_only=True)
class Options:
    epochs: int
    seed: int
    callbacks: list[Callback]
    folder: Path | None
    checkpoint_every: int | None
    resume: bool
    anyway: bool  # it goes on from the checkpoint of a run with other data or code
    progress: bool


def checked_options(
    *,
    epochs: int = 1,
    seed: int = 0,
    callbacks: Sequence[Callback | Hook] = (),
    checkpoint_dir: StrPath | None = None,
    checkpoint_every: int | None = None,
    resume: Resume = False,
    progress: bool = True,
) -> Options:
    anyway = isinstance(resume, str)
    if anyway and resume != "anyway":
        raise BadValueError(f'resume must be True, False or "anyway", got {resume!r}.')
    checks.flags(resume=anyway or resume, progress=progress)
    if checkpoint_every is not None:
        checkpoint_every = checks.integer("checkpoint_every", checkpoint_every)
    if checkpoint_dir is None and (resume or checkpoint_every):
        raise BadValueError("resume= and checkpoint_every= need a checkpoint_dir.")
    return Options(
        epochs=checks.integer("epochs", epochs),
        seed=checks.integer("seed", seed, minimum=None),
        callbacks=as_callbacks(callbacks),
        folder=None if checkpoint_dir is None else local_path(checkpoint_dir),
        checkpoint_every=checkpoint_every,
        resume=bool(resume),
        anyway=anyway,
        progress=progress,
    )
