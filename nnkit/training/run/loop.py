"""The one loop. It runs any `step(state, batch, key) -> (state, logs)` over a source of data.

It owns the order of the data, the keys, checkpoints, signals, progress and callbacks. All that it
knows of the step and the state is in a `Task`.
"""

import signal
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

import jax

from nnkit.display.progress import Progress
from nnkit.errors import warn
from nnkit.storage.values import Encoder
from nnkit.training.data.formats import BatchT
from nnkit.training.data.sketches import sketch
from nnkit.training.data.sources import Source
from nnkit.training.run.checkpoints import Checkpoints
from nnkit.training.run.epochs import Epochs
from nnkit.training.run.identity import START, Identity, other_run
from nnkit.training.run.options import Options
from nnkit.training.run.signals import Signals
from nnkit.training.run.snapshots import Snapshot, Stop, encoded_cursor
from nnkit.training.run.steps import StateT
from nnkit.training.run.tasks import Task

ResultT = TypeVar("ResultT")


class Terminated(SystemExit):
    """Ends the process after SIGTERM, with the usual status. `run` is what had been reached."""

    def __init__(self, run: object) -> None:
        super().__init__(128 + signal.SIGTERM)
        self.run = run


def _completed(
    identify: Callable[[StateT], Identity],
    task: Task[StateT, BatchT],
    data: Source[BatchT],
    options: Options,
    start: StateT,
) -> Identity:
    """A client's identity of a run from `start`, with what the loop knows of that run."""
    identity = identify(start)
    return replace(
        identity,
        settings={**identity.settings, **data.identity, "seed": options.seed},
        contents={START: sketch(task.shown(start)), **data.sketches("data"), **identity.contents},
    )


def _rescue(epochs: Epochs[StateT, BatchT], error: BaseException, step: int) -> None:
    """Write a checkpoint of the finished steps, and say on the error how that went."""
    try:
        epochs.save()
    except Exception as failure:
        if repr(failure) != repr(error):
            error.add_note(f"The steps since the last checkpoint could not be saved: {failure}")
    else:
        error.add_note(f"A checkpoint holds the run up to step {step}: resume=True goes on there.")


def run_loop(
    task: Task[StateT, BatchT],
    state: StateT,
    data: Source[BatchT],
    options: Options,
    *,
    identify: Callable[[StateT], Identity],
    report: Callable[[Snapshot[StateT], bool], ResultT],
) -> ResultT:
    """Train `state`, which is consumed, and return `report(snapshot, interrupted)`.

    Any error from the first callback on gets that report as its `run`. `identify` is called only
    for checkpoints.
    """
    is_first = jax.process_index() == 0
    run = Snapshot(state, [{} for _ in options.callbacks])
    with ExitStack() as stack:
        progress = Progress(options.epochs, data.steps, options.progress and is_first)
        stack.enter_context(closing(progress))
        checkpoints = restored = None
        if options.folder is not None:
            encoded_cursor(Encoder(), data.cursor())  # fail now if it cannot be saved
            completed = partial(_completed, identify, task, data, options)
            checkpoints = Checkpoints(options.folder, options, task, state, completed)
            restored = stack.enter_context(checkpoints).restore(state)
        if restored is not None:
            run = restored.snapshot
            if not data.resume(run.position.cursor, options.anyway):
                raise other_run(restored.path, ["data"])
            jax.tree.map(lambda leaf: leaf.delete(), state)  # or the caller would keep it in memory
            progress.say(f"resuming after step {run.step}")
        signals = Signals()
        epochs = Epochs(
            task, run, data, options, progress=progress, signals=signals, checkpoints=checkpoints
        )
        stack.enter_context(signals)
        try:
            epochs.start()
            if restored is not None:
                finished = run.stop != Stop.NO or run.position.epoch >= options.epochs
                if finished and restored.adjustments:
                    raise other_run(restored.path, restored.adjustments)
                if run.stop and run.position.epoch < options.epochs:
                    progress.say(f"a callback stopped this run in epoch {run.position.epoch}")
            epochs.train()
        except BaseException as error:
            # With several processes a save needs them all, and the error may be this one's alone.
            can_save = checkpoints is not None and jax.process_count() == 1 and not signals.forced
            if can_save and epochs.has_unsaved_work:
                _rescue(epochs, error, run.step)
            with suppress(Exception):  # the error may be immutable, or the state lost with a call
                error.run = report(run, True)  # type: ignore[attr-defined]
            raise

    result = report(run, bool(epochs.signal))
    if epochs.signal == signal.SIGTERM:
        raise Terminated(result)
    if epochs.signal and is_first:
        warn(f"Training was interrupted after step {run.step}.")
    return result
