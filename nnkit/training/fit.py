"""`fit`: the training of a model, as a client of the loop."""

from collections.abc import Sequence
from dataclasses import replace

import optax

from nnkit import checks
from nnkit.callbacks.protocol import Callback, Hook
from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError, listing
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model
from nnkit.paths import StrPath
from nnkit.training.data.batches import is_tuple_of_batches
from nnkit.training.data.trees import is_whole
from nnkit.training.feeding import Feed, Reading
from nnkit.training.hints import spelled
from nnkit.training.objective.base import Scoring
from nnkit.training.objective.batches import Transform
from nnkit.training.objective.net import ObjectiveFunction
from nnkit.training.placement import Placement, Sharding
from nnkit.training.result import Run
from nnkit.training.run.identity import Identity, digests
from nnkit.training.run.loop import run_loop
from nnkit.training.run.options import Resume, checked_options
from nnkit.training.run.snapshots import Snapshot
from nnkit.training.step.engine import Stepping
from nnkit.training.step.engine import engine as find_engine
from nnkit.training.step.identity import identify
from nnkit.training.step.scoring import Scorer
from nnkit.training.step.stepping import half_precision
from nnkit.training.step.task import Training
from nnkit.training.step.train_state import TrainState


@spelled
def fit(
    model: Model,
    data: object,
    *,
    loss: object = None,
    objective: ObjectiveFunction | None = None,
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
    transform: Transform | None = None,
    ema: float | None = None,
    accumulate: int = 1,
    precision: str | None = None,
    sharding: Sharding = None,
    checkpoint_dir: StrPath | None = None,
    checkpoint_every: int | None = None,
    resume: Resume = False,
    progress: bool = True,
    optimize: bool = True,
    debug: bool = False,
) -> Run:
    """Train a model with any optax optimizer.

    Args:
        data: `(x, y)` or `(x, y, weights)` of arrays or dicts of them, which `batch_size` and
            `shuffle` apply to; or a re-iterable of such batches, taken as they come.
            For an objective, any array, tuple or dict is the whole data.
        loss: a name, one of `nk.losses`, a function that returns unreduced values, or a dict of
            these by output. Behind a final softmax or sigmoid, cross-entropy gets the logits.
        objective: in place of `loss`, a function of `(net, batch, key)` that returns a loss, or
            `(loss, logs)`. `net(x, *, output=None, training=None, key=None)` runs the model.
        metrics: names or functions; a dict names them or, for several outputs, gives them by output.
            "learning_rate" and "gradient_norm" log the optimizer's steps.
        validation: data on which each epoch ends, logged as `val_loss` and so on; or the fraction
            of the arrays to hold out for that, chosen by `seed` and stratified by class.
        state: leaves to start from. It is not changed, and missing leaves are made from `seed`.
            If it is in half precision, that is the default `precision`, and what trains is float32.
        callbacks: `nk.callbacks.Callback`s, or functions to call with each epoch's event.
        loss_weights: a factor or an optax schedule, by output or by the name of a layer's loss.
        transform: `transform(batch, key)` changes each training batch, inside the compiled step.
        ema: the decay of a moving average of the weights, which is validated, saved and returned.
        accumulate: how many batches make one step. That equals a step on one large batch, unless a
            layer or the loss mixes rows, as batch norm and contrastive losses do.
        precision: as in `build`. "float16" also scales the loss.
        optimize: as in `build`. It also slices batches on CPU, and fuses a large head with its loss.
        debug: as in `build`. Each step is first tried under watch, so steps are several times slower.
        sharding: "data", "fsdp", or `(mesh, {glob: PartitionSpec})`, whose axis "data" splits batches.
        checkpoint_dir: a folder for checkpoints, written every `checkpoint_every` steps or else
            every epoch. One that holds a run needs `resume=True`.
        resume: True goes on from the newest checkpoint, and raises if that is of a run with other
            data, code or `state`. "anyway" goes on all the same.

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
    optimize = optimize and not debug
    precision = precision or half_precision(state)
    scoring = Scoring(loss, metrics, loss_weights, precision, optimize, objective, transform)
    placement = Placement.of(sharding)
    is_cut = is_whole(data) and not (objective is None and is_tuple_of_batches(data))
    slice_size = batch_size if accumulate > 1 and is_cut else None
    engine = find_engine(model, scoring, Stepping(optimizer, placement, ema, slice_size))
    if validation is None and (on_host := engine.objective.host_metrics):
        raise BadValueError(
            f"The metric {listing(on_host)} runs on the host, so only in validation: pass validation=."
        )

    reading = Reading(options.epochs, batch_size, accumulate, shuffle, options.seed)
    feed = Feed(engine, placement, data, validation, reading)
    start = engine.stepper.init(options.seed, feed.input_shapes(), state)
    feed.prepare(start.model_state)
    scorer = None
    if feed.validation is not None:
        scorer = Scorer(
            engine, feed.validation, options.seed if objective else 0, "validation data"
        )
    task = Training(model, engine, start, validation=scorer, debug=debug)

    def identity(start: TrainState) -> Identity:
        sums = engine.steps.sum_shapes(start, feed.training.first_batch(), start.key)
        known = identify(Graph(model), engine, optimizer, scoring, start, feed.example(), sums)
        settings = {
            **known.settings,
            "accumulate": accumulate,
            "validation": scorer is not None,
            "validation fraction": feed.fraction,
        }
        contents = {**known.contents, **digests(feed.columns.by_place())}
        if feed.validation is not None:
            contents |= feed.validation.sketches("validation data")
        return replace(known, settings=settings, contents=contents)

    def report(run: Snapshot[TrainState], interrupted: bool) -> Run:
        evaluated = task.shown(run.state)
        differs = evaluated is not run.state.model_state
        return Run(run.state, run.history, interrupted, _evaluated=evaluated if differs else None)

    return run_loop(task, start, feed.training, options, identify=identity, report=report)
