"""`fit`: supervised training, as a client of the loop."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import optax

from nnkit import checks
from nnkit.callbacks.protocol import Callback, History, Hook
from nnkit.compiler.state import ModelState
from nnkit.display import plots
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model
from nnkit.paths import StrPath
from nnkit.training.data.batches import Supervised
from nnkit.training.data.sources import is_arrays, source
from nnkit.training.loop import run_loop
from nnkit.training.placement import Placement, Sharding
from nnkit.training.run.identity import Identity, digest, sketch
from nnkit.training.run.options import checked_options
from nnkit.training.run.snapshots import Snapshot
from nnkit.training.step.engine import Scoring
from nnkit.training.step.engine import engine as find_engine
from nnkit.training.step.identity import identify
from nnkit.training.step.task import Training
from nnkit.training.step.train_state import TrainState

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """What `fit` returns. `history` has one value an epoch for the loss and each metric."""

    train_state: TrainState
    history: History
    interrupted: bool = False
    _evaluated: ModelState | None = field(default=None, kw_only=True)

    @property
    def state(self) -> ModelState:
        """The trained state. Under lookahead or a schedule-free optimizer, the one to evaluate."""
        return self._evaluated or self.train_state.model_state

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
        parts = [f"epochs={len(self.history.get('loss', ()))}", *last]
        if self.interrupted:
            parts.append("interrupted")
        return f"Run({', '.join(parts)})"


def fit(
    model: Model,
    data: object,
    *,
    loss: object,
    optimizer: optax.GradientTransformation,
    epochs: int = 1,
    batch_size: int = 32,
    shuffle: bool = True,
    metrics: object = (),
    validation: object = None,
    state: ModelState | None = None,
    seed: int = 0,
    callbacks: Sequence[Callback | Hook] = (),
    loss_weights: object = None,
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
        accumulate: how many batches make one step. That equals a step on one large batch, unless a
            layer or the loss mixes rows, as batch norm and contrastive losses do.
        precision: as in `build`. "float16" also scales the loss.
        optimize: as in `build`. It also slices batches on CPU, and fuses a large head with its loss.
        debug: as in `build`. Each step is first tried under watch, so steps are several times slower.
        sharding: "data", "fsdp", or `(mesh, {glob: PartitionSpec})`, whose axis "data" splits batches.
        checkpoint_dir: a folder for checkpoints, written every `checkpoint_every` steps or else
            every epoch. One that holds a run needs `resume=True`.

    Ctrl-C finishes the step, writes a checkpoint and returns a `Run` marked `interrupted`. SIGTERM
    does the same but raises `SystemExit`, with that run as its `run`. An error on the way has a
    `run` too, and a checkpoint keeps the steps before it.

    >>> model = nk.input("x", (None, 1)) >> nk.dense(1)
    >>> x = np.linspace(-1, 1, 64)[:, None]
    >>> run = nk.fit(model, (x, 2 * x), loss="mse", optimizer=optax.sgd(0.5), epochs=20, progress=False)
    >>> round(run.state.params["dense_0"]["kernel"].item(), 3)
    2.0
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
    batch_size = checks.integer("batch_size", batch_size)
    accumulate = checks.integer("accumulate", accumulate)
    checks.flags(shuffle=shuffle, optimize=optimize, debug=debug)
    scoring = Scoring(loss, metrics, loss_weights, precision, optimize and not debug)
    placement = Placement.of(sharding)
    slice_size = batch_size if accumulate > 1 and is_arrays(data) else None
    engine = find_engine(model, scoring, optimizer, placement, slice_size)

    form = Supervised(engine.objective)
    order_seed = options.seed if shuffle else None
    batches = source(form, placement, data, epochs, batch_size, accumulate, order_seed)
    held_out = None
    if validation is not None:
        held_out = source(form, placement, validation, epochs, batch_size)
    start = engine.stepper.init(options.seed, form.input_shapes(batches), state)
    form.prepare(batches, start.model_state, training=True)
    if held_out is not None:
        form.prepare(held_out, start.model_state, training=False)
    task = Training(model, engine, start, validation=held_out, debug=debug)

    def identity() -> Identity:
        example = form.narrow(batches.example)
        known = identify(Graph(model), engine, optimizer, scoring, start, example)
        required = {**known.required, "accumulate": accumulate, "validation": held_out is not None}
        expected = dict(known.expected)
        for place, names in form.columns.names.items():
            expected[f"columns of {place}"] = digest(list(map(str, names)))
        if held_out is not None and (sample := held_out.sample()) is not None:
            expected["validation data"] = sketch(sample)
        return replace(known, required=required, expected=expected)

    def report(run: Snapshot[TrainState], interrupted: bool) -> Run:
        evaluated = task.shown(run.state)
        differs = evaluated is not run.state.model_state
        return Run(run.state, run.history, interrupted, _evaluated=evaluated if differs else None)

    return run_loop(task, start, batches, options, identify=identity, report=report)
