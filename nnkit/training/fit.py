"""`fit`: make an objective, batches and a step of its arguments, and hand them to the loop."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import optax

from nnkit import checks
from nnkit.callbacks.protocol import Callback, Hook, Logs, LogShapes, check_reads
from nnkit.compiler.passes.remat import Remat
from nnkit.compiler.sharding import Placement, Sharding
from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError, listing
from nnkit.graph.nodes import Model
from nnkit.paths import StrPath
from nnkit.training.arguments import with_hints
from nnkit.training.data.batches import Batching
from nnkit.training.data.sources import Source, make_sources
from nnkit.training.evaluate import Evaluator
from nnkit.training.identity import fit_identity
from nnkit.training.loop import Loop
from nnkit.training.nonfinite import watch_train_state
from nnkit.training.objective import make_objective
from nnkit.training.objective.base import ObjectiveOptions, Transform
from nnkit.training.objective.custom import ObjectiveFunction
from nnkit.training.run import LoopOptions, Resume, Run
from nnkit.training.state import TrainState, as_model_state, half_precision, visible_state
from nnkit.training.step import StepOptions, TrainingStep, make_step
from nnkit.training.sums import Sums


@with_hints
def fit(
    model: Model,
    data: object,
    *,
    loss: object = None,
    objective: ObjectiveFunction | None = None,
    optimizer: optax.GradientTransformation,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int = 32,
    shuffle: bool = True,
    metrics: object = (),
    validation: object = None,
    validate_every: int | None = None,
    state: ModelState | None = None,
    seed: int = 0,
    callbacks: Sequence[Callback | Hook] = (),
    loss_weights: object = None,
    transform: Transform | None = None,
    ema: float | None = None,
    accumulate: int = 1,
    precision: str | None = None,
    remat: Remat = False,
    sharding: Sharding = None,
    per_host: bool = False,
    checkpoint_dir: StrPath | None = None,
    checkpoint_every: int | None = None,
    keep_checkpoints: int = 2,
    resume: Resume = False,
    progress: bool = True,
    optimize: bool = True,
    debug: bool = False,
) -> Run:
    """Train a model with any optax optimizer.

    Args:
        data: `(x, y)` or `(x, y, weights)` of arrays or dicts of them, which `batch_size` and
            `shuffle` apply to; or a re-iterable of such batches, taken as they come. A list of
            sequences may stand for an array, and a dict or a data set with "labels" for a tuple.
            For an objective, any array, tuple or dict is the whole data.
        loss: a name, one of `nk.losses`, a function that returns unreduced values, or a dict of
            these by output. Behind a final softmax or sigmoid, cross-entropy gets the logits.
        objective: in place of `loss`, a function of `(net, batch, key)` that returns a loss, or
            `(loss, logs)`. `net(x, *, output=None, training=None, key=None)` runs the model.
        epochs: how many passes over the data to make, by default one.
        steps: in place of `epochs`, how many steps to take. Data that ends is read again.
        metrics: names or functions; a dict names them or, for several outputs, gives them by output.
            "learning_rate" and "gradient_norm" log the optimizer's steps.
        validation: data on which each epoch ends, logged as `val_loss` and so on; or the fraction
            of the arrays to hold out for that, chosen by `seed` and stratified by class.
        validate_every: so many steps count as an epoch, for the history, validation and callbacks.
            The default is a pass over the data or, under `steps` for data without a length, 1,000.
        state: leaves to start from. It is not changed, and missing leaves are made from `seed`.
            If it is in half precision, that is the default `precision`, and what trains is float32.
        callbacks: `nk.callbacks.Callback`s, or functions to call with each epoch's event.
        loss_weights: a factor or an optax schedule, by output or by the name of a layer's loss.
        transform: `transform(batch, key)` changes each training batch, inside the compiled step.
        ema: the decay of a moving average of the weights, which is validated, saved and returned.
        accumulate: how many batches make one step. That equals a step on one large batch, unless a
            layer or the loss mixes rows, as batch norm and contrastive losses do.
        precision: as in `build`. "float16" also scales the loss.
        remat: as in `build`.
        optimize: as in `build`. It also slices batches on CPU, and fuses a large head with its loss.
        debug: as in `build`. Each step is first tried under watch, so steps are several times slower.
        sharding: "data", "fsdp", or `(mesh, {glob: PartitionSpec})`, whose axis "data" splits batches.
        per_host: whether each process gives its own part of every batch, and not the whole.
        checkpoint_dir: a folder or URL for checkpoints, written every `checkpoint_every` steps or
            else every epoch, of which `keep_checkpoints` stay. One with a run needs `resume=True`.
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
    options = LoopOptions(
        epochs=epochs,
        steps=steps,
        validate_every=validate_every,
        seed=seed,
        callbacks=callbacks,
        per_host=per_host,
        checkpoint_dir=checkpoint_dir,
        checkpoint_every=checkpoint_every,
        keep_checkpoints=keep_checkpoints,
        resume=resume,
        progress=progress,
    )
    batch_size = checks.integer("batch_size", batch_size)
    accumulate = checks.integer("accumulate", accumulate)
    checks.flags(shuffle=shuffle, optimize=optimize, debug=debug)
    placement = Placement.of(sharding)
    state = as_model_state(state)

    # loss= or objective= -> an Objective
    precision, optimize = precision or half_precision(state), optimize and not debug
    asked = ObjectiveOptions(loss, objective, metrics, loss_weights, transform, precision, optimize)
    goal = make_objective(model, asked._replace(platform=placement.platform(state), remat=remat))
    if validation is None and goal.host_metrics:
        raise BadValueError(
            f"The metric {listing(goal.host_metrics)} runs on the host, so only in validation: "
            "pass validation=."
        )

    # data -> batches
    batching = Batching(
        placement, batch_size, options.seed, options.epochs or 1, shuffle, accumulate, per_host
    )
    sources = make_sources(goal.formats(), data, validation, batching, options.counts_steps)
    batches = sources.training

    # objective + optimizer -> the step, and its first state
    step = make_step(goal, StepOptions(optimizer, placement, ema, batches.microbatch_size, debug))
    start = step.init(options.seed, batches.format.input_shapes(batches.example), state)

    # Whatever can be known to fail does so before the first step.
    batches.prepare(start.model_state, training=True)
    validate = None
    if (held_out := sources.validation) is not None:
        held_out.prepare(start.model_state, training=False)
        val_seed = options.seed if objective else 0  # only a user's objective is given a key
        validate = Evaluator(goal, held_out, val_seed, "validation data")
    check_state = watch_train_state(start, debug)
    if log_shapes := _dry_run(step, start, batches, validate):
        check_reads(options.callbacks, log_shapes)

    def epoch_logs(now: TrainState, sums: Sums) -> Logs:
        logs = goal.epoch_logs(sums)
        return logs if validate is None else logs | _as_val(validate(visible_state(now), now.step))

    identify = partial(fit_identity, step, sources, state)
    return Loop(step, batches, options, check_state, identify, epoch_logs, model).run(start)


def _as_val(logs: Logs) -> Logs:
    return {f"val_{name}": value for name, value in logs.items()}


def _dry_run(
    step: TrainingStep, start: TrainState, batches: Source, validate: Evaluator | None
) -> LogShapes | None:
    """Trace the step and the validation, and give the shapes of an epoch's logs, if known."""
    sums = step.sum_shapes(start, batches.first_batch(), start.key)
    val_sums = None if validate is None else validate.dry_run(visible_state(start))
    try:
        logs = step.log_shapes(sums)
        val_logs = step.log_shapes(val_sums) if val_sums else {}
    except TypeError:  # a user's metric may work out its result with NumPy
        return None
    val_logs = _as_val(val_logs | dict.fromkeys(step.objective.host_metrics, 0.0))
    if taken := logs.keys() & val_logs.keys():
        raise BadValueError(f"Two logs would be named {listing(taken)}.")
    return {name: np.shape(log) for name, log in (logs | val_logs).items()}
