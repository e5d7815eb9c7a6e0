"""`loop`: any pure step, with all that `fit` gives its own."""

from collections.abc import Sequence
from typing import cast

from nnkit import checks
from nnkit.callbacks.protocol import Callback, Hook
from nnkit.errors import BadValueError
from nnkit.paths import StrPath
from nnkit.training.data.frames import Columns
from nnkit.training.data.sources import source
from nnkit.training.data.trees import Trees
from nnkit.training.hints import spelled
from nnkit.training.objective.functions import checked_function
from nnkit.training.placement import Placement
from nnkit.training.result import LoopRun
from nnkit.training.run.identity import Identity, digest, digests, layout
from nnkit.training.run.loop import run_loop
from nnkit.training.run.options import Resume, checked_options
from nnkit.training.run.snapshots import Snapshot
from nnkit.training.run.steps import training_key
from nnkit.training.run.traces import arithmetic, libraries_and_nnkit, operations, traced
from nnkit.training.step.any_step import AnyStep, Step, starting_state
from nnkit.training.step.train_state import TrainState


@spelled
def loop(
    step: Step,
    state: object,
    data: object,
    *,
    epochs: int = 1,
    batch_size: int = 32,
    shuffle: bool = True,
    seed: int = 0,
    callbacks: Sequence[Callback | Hook] = (),
    sharding: str | None = None,
    checkpoint_dir: StrPath | None = None,
    checkpoint_every: int | None = None,
    resume: Resume = False,
    progress: bool = True,
) -> LoopRun:
    """Run any pure step, many to a compiled call, with checkpoints, signals, progress and callbacks.

    Args:
        step: `step(state, batch, key)` returns the next state and a dict of scalars to log.
        state: any pytree of arrays and keys. It is not changed. Each step must keep its structure,
            shapes and dtypes.
        data: an array, or a tuple or dict of arrays of one length, which `batch_size` and `shuffle`
            apply to; or any other re-iterable of batches, taken as they come.
        sharding: "data" splits each batch over the devices, and copies the state to each.

    The other options are those of `fit`. `run.state` is the last state. The run ends with an error
    if a log with the word "loss" in its name is not finite, or if the state gains a NaN, or an
    optimizer's state in it an infinity.

    >>> def step(mean, batch, key):
    ...     return mean + 0.5 * (batch.mean() - mean), {"loss": jnp.mean((batch - mean) ** 2)}
    >>> run = nk.loop(step, 0.0, np.full(64, 3.0), epochs=10, progress=False)
    >>> round(float(run.state), 3)
    3.0
    """
    options = checked_options(
        epochs=epochs,
        seed=seed,
        callbacks=callbacks,
        checkpoint_dir=checkpoint_dir,
        checkpoint_every=checkpoint_every,
        resume=resume,
        progress=progress,
    )
    step = checked_function("step", step, "state", "batch", "key")
    batch_size = checks.integer("batch_size", batch_size)
    checks.flags(shuffle=shuffle)
    if not (sharding is None or (isinstance(sharding, str) and sharding == "data")):
        raise BadValueError(
            f'loop takes sharding=None or "data", got {sharding!r}: it cannot tell which leaves of '
            "a state are weights. To split those, use fit with objective=."
        )
    placement = Placement.of(sharding)
    form = Trees(Columns())
    order_seed = options.seed if shuffle else None
    batches = source(form, placement, data, options.epochs, batch_size, 1, order_seed)
    batches.prepare()
    start = starting_state(state, placement)
    task = AnyStep(step, start, placement)

    def identity(start: object) -> Identity:
        task.pack(start)  # fail now if it cannot be saved
        batch = batches.first_batch()
        key = training_key(options.seed)
        logs = sorted(task.steps.sum_shapes(start, batch, key))
        program = traced(task.step, start, batch, key)
        conditions = f"{libraries_and_nnkit()}, batch {digest(layout(batch))}"
        return Identity(
            settings={"step": "a function", "state": digest(layout(start)), "logs": logs},
            contents={
                f"step | {conditions}": operations(program),
                **digests(form.columns.by_place()),
            },
            adjustable={f"step's rate or other numbers | {conditions}": arithmetic(program)},
        )

    def report(run: Snapshot[object], interrupted: bool) -> LoopRun:
        return LoopRun(cast(TrainState, None), run.history, interrupted, _evaluated=run.state)

    return run_loop(task, start, batches, options, identify=identity, report=report)
