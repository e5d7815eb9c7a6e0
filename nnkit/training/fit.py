"""`fit`: checking its options, and putting a run together."""

import signal
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax

from nnkit import checks
from nnkit.callbacks import Callback, Hook
from nnkit.compiler.state import ModelState
from nnkit.display import plots
from nnkit.display.progress import Progress
from nnkit.errors import BadValueError
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model
from nnkit.storage.container import StrPath
from nnkit.training.data.sources import source
from nnkit.training.evaluate import prepare
from nnkit.training.loop import Loop
from nnkit.training.placement import Sharding
from nnkit.training.run import snapshots
from nnkit.training.run.checkpoints import Checkpoints
from nnkit.training.run.signals import deferred_signals
from nnkit.training.run.snapshots import Snapshot
from nnkit.training.step.engine import engine as find_engine
from nnkit.training.step.train_state import TrainState

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """What `fit` returns. `history` has one value an epoch for the loss and each metric."""

    train_state: TrainState
    history: dict[str, list[Any]]
    interrupted: bool = False

    @property
    def state(self) -> ModelState:
        """The trained state."""
        return self.train_state.model_state

    def plot(self, *names: str) -> "Figure":
        """The curves of these logs, by default all, each beside its validation curve.

        It needs the `plot` extra.
        """
        return plots.curves(self.history, names)

    def __repr__(self) -> str:
        last = [
            f"{name}={values[-1]:.4g}"
            for name, values in self.history.items()
            if isinstance(values[-1], float)
        ]
        parts = [
            f"epochs={len(self.history.get('loss', ()))}",
            *last,
            *["interrupted"] * self.interrupted,
        ]
        return f"Run({', '.join(parts)})"


class Terminated(SystemExit):
    """Ends the process after SIGTERM, with the usual status. `run` is what had been reached."""

    def __init__(self, run: Run) -> None:
        super().__init__(128 + signal.SIGTERM)
        self.run = run


def fit(
    model: Model,
    data: Any,
    *,
    loss: Any,
    optimizer: Any,
    epochs: int = 1,
    batch_size: int = 32,
    shuffle: bool = True,
    metrics: Any = (),
    validation: Any = None,
    state: ModelState | None = None,
    seed: int = 0,
    callbacks: Sequence[Callback | Hook] = (),
    loss_weights: Any = None,
    accumulate: int = 1,
    precision: str | None = None,
    sharding: Sharding = None,
    checkpoint_dir: StrPath | None = None,
    checkpoint_every: int | None = None,
    resume: bool = False,
    progress: bool = True,
    optimize: bool = True,
    debug: bool = False,
) -> Run:
    """Train a model with any optax optimizer.

    Args:
        data: `(x, y)` or `(x, y, weights)` of arrays or dicts of them, which `batch_size` and
            `shuffle` apply to; or a re-iterable of such batches, taken as they come.
        loss: a name, one of `nk.losses`, a function that returns unreduced values, or a dict of
            these by output. Behind a final softmax or sigmoid, cross-entropy gets the logits.
        metrics: names or functions; a dict names them or, for several outputs, gives them by output.
        validation: data on which each epoch ends, logged as `val_loss` and so on.
        state: leaves to start from. It is not changed, and missing leaves are made from `seed`.
        callbacks: `nk.callbacks.Callback`s, or functions to call with each epoch's event.
        loss_weights: a factor for each output's loss, 1 by default.
        accumulate: how many batches make one step, which equals that on one large batch.
        precision: as in `build`. "float16" also scales the loss.
        optimize: as in `build`. It also slices batches on CPU, and fuses a large head with its loss.
        debug: as in `build`. Each step is first tried under watch, so steps are several times slower.
        sharding: "data", "fsdp", or `(mesh, {glob: PartitionSpec})`, whose axis "data" splits batches.
        checkpoint_dir: a folder for checkpoints, written every `checkpoint_every` steps or else
            every epoch. One that holds a run needs `resume=True`.

    Ctrl-C finishes the step, writes a checkpoint and returns a `Run` marked `interrupted`. SIGTERM
    does the same but raises `SystemExit`, with that run as its `run`.

    >>> model = nk.input("x", (None, 1)) >> nk.dense(1)
    >>> x = np.linspace(-1, 1, 64)[:, None]
    >>> run = nk.fit(model, (x, 2 * x), loss="mse", optimizer=optax.sgd(0.5), epochs=20, progress=False)
    >>> round(run.state.params["dense_0"]["kernel"].item(), 3)
    2.0
    """
    for name, count in {
        "epochs": epochs,
        "batch_size": batch_size,
        "accumulate": accumulate,
    }.items():
        checks.integer(name, count)
    seed = checks.integer("seed", seed, minimum=None)
    checks.flags(shuffle=shuffle, resume=resume, progress=progress, optimize=optimize, debug=debug)
    if checkpoint_every is not None:
        checks.integer("checkpoint_every", checkpoint_every)
    if checkpoint_dir is None and (resume or checkpoint_every):
        raise BadValueError("resume= and checkpoint_every= need a checkpoint_dir.")
    given = callbacks if isinstance(callbacks, Sequence) else [callbacks]
    hooks = [own if isinstance(own, Callback) else Callback(on_epoch=own) for own in given]

    engine = find_engine(
        model, optimizer, sharding, loss, metrics, loss_weights, precision, optimize and not debug
    )
    objective, placement = engine.objective, engine.stepper.placement
    batches = source(
        objective, placement, data, epochs, batch_size, accumulate, seed if shuffle else None
    )
    held_out = (
        None if validation is None else source(objective, placement, validation, epochs, batch_size)
    )
    run = Snapshot(engine.stepper.init(seed, batches.example, state), [{} for _ in hooks])
    prepare(engine, batches, run.state.model_state, training=True)
    if held_out is not None:
        prepare(engine, held_out, run.state.model_state, training=False)

    with ExitStack() as stack:
        first, folder, identity = jax.process_index() == 0, None, {}
        bar = stack.enter_context(closing(Progress(epochs, batches.steps, progress and first)))
        if checkpoint_dir is not None:
            settings = {
                **batches.identity,
                "accumulate": accumulate,
                "seed": seed,
                "precision": objective.program.precision,
                "logs": [
                    head.log_name(own.name) for head in objective.heads for own in head.measures
                ],
                "validation": held_out is not None,
                "callbacks": len(hooks),
            }
            identity = snapshots.identity(Graph(model), optimizer, run.state, settings)
            folder = stack.enter_context(Checkpoints(checkpoint_dir, resume, placement))
            if restored := folder.restore(run.state, identity):
                run = restored
                bar.say(f"resuming after step {run.state.step}")
        signals = stack.enter_context(deferred_signals())
        loop = Loop(
            model,
            engine,
            run,
            batches,
            held_out,
            hooks,
            bar,
            signals,
            folder,
            checkpoint_every,
            identity,
            debug,
        )
        loop.train(epochs)

    result = Run(run.state, run.history, interrupted=bool(loop.signal))
    if loop.signal == signal.SIGTERM:
        raise Terminated(result)
    if loop.signal and first:
        warnings.warn(f"Training was interrupted after step {run.state.step}.", stacklevel=2)
    return result
