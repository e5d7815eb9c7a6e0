"""The training loop, which `fit` and the public `loop` share.

For each span of steps: run it, check it, log, call back, checkpoint. The loop counts steps. What
happens every so many of them only ends a span. An epoch is such a period, at whose end the history
gets a row: a pass over the data, or `validate_every` steps.
"""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import jax
import numpy as np

from nnkit import checks
from nnkit.callbacks.protocol import Callback, Hook, Logs, check_reads
from nnkit.compiler.host import to_devices
from nnkit.compiler.sharding import Placement, mark_shared, to_host
from nnkit.compiler.state import ModelState
from nnkit.display.progress import Progress
from nnkit.errors import BadValueError, NonFiniteError, warn
from nnkit.graph.nodes import Model
from nnkit.paths import StrPath
from nnkit.training.arguments import checked_function, with_hints
from nnkit.training.checkpoint import Checkpoints, Restored
from nnkit.training.data.batches import Batching, BatchStack, Position, Stacks, row_count
from nnkit.training.data.formats import BatchFormat
from nnkit.training.data.sources import Source, make_source
from nnkit.training.identity import Identity, loop_identity, other_run
from nnkit.training.nonfinite import StateCheck, watch_user_state
from nnkit.training.run import (
    CallbackList,
    LoopOptions,
    LoopRun,
    PendingHook,
    Resume,
    Run,
    RunState,
    Stop,
)
from nnkit.training.signals import Signals, Terminated
from nnkit.training.spans import LoopStep, StepSpan, UserStep, training_key
from nnkit.training.state import State, UserState
from nnkit.training.sums import EXTRA_LOGS, Sums, Totals, check_same_names

# How long one compiled call should last: short enough for the progress bar and for Ctrl-C.
CALL_SECONDS = 0.2
# Slow steps may take five times as long, to have this many in a call. On CPU, each call starts by
# faulting in its temporary memory, which can cost a third of a step.
FEW_STEPS = 12
ENDLESS_EPOCH = 1000  # the default of `validate_every` under `steps=`, for data without a length


@with_hints
def loop(
    step: Callable[[Any, Any, jax.Array], object],
    state: object,
    data: object,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    validate_every: int | None = None,
    batch_size: int = 32,
    shuffle: bool = True,
    seed: int = 0,
    callbacks: Sequence[Callback | Hook] = (),
    sharding: str | None = None,
    per_host: bool = False,
    checkpoint_dir: StrPath | None = None,
    checkpoint_every: int | None = None,
    keep_checkpoints: int = 2,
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
    step = checked_function("step", step, "state", "batch", "key")
    batch_size = checks.integer("batch_size", batch_size)
    checks.flags(shuffle=shuffle)
    if not (sharding is None or (isinstance(sharding, str) and sharding == "data")):
        raise BadValueError(
            f'loop takes sharding=None or "data", got {sharding!r}: it cannot tell which leaves of '
            "a state are weights. To split those, use fit with objective=."
        )
    placement = Placement.of(sharding)
    batching = Batching(
        placement, batch_size, options.seed, options.epochs or 1, shuffle, 1, per_host
    )
    batches = make_source(BatchFormat(), data, batching)
    batches.prepare(ModelState(), training=True)
    start = UserState.of(state, placement)
    user_step = UserStep(step, placement)
    sums = user_step.sum_shapes(start, batches.first_batch(), training_key(options.seed))
    check_reads(options.callbacks, dict.fromkeys(sums, ()))
    identify = partial(loop_identity, user_step, batches)
    check_state = watch_user_state(start)
    return cast(LoopRun, Loop(user_step, batches, options, check_state, identify).run(start))


@dataclass
class Loop:
    """One run of a step over a source of batches.

    Whenever it calls foreign code, such as a callback or a loader, a checkpoint would resume exactly.
    """

    step: LoopStep
    data: Source
    options: LoopOptions
    check_state: StateCheck  # raises on a state that is not finite
    identify: Callable[[Any], Identity]  # from a first state; it is called only for checkpoints
    epoch_logs: Callable[[Any, Sums], Logs] | None = None  # from a state and sums; it may validate
    model: Model | None = None  # for callbacks

    def __post_init__(self) -> None:
        options = self.options
        self._callbacks = CallbackList(options.callbacks, self.model, undo=bool(options.folder))
        is_shown = options.progress and jax.process_index() == 0
        # How many steps make an epoch, if that is not a pass over the data.
        is_endless = options.steps and not self.data.steps
        self._epoch_steps = options.validate_every or (ENDLESS_EPOCH if is_endless else None)
        if options.counts_steps:
            total = options.steps or (self.data.steps and self.data.steps * (options.epochs or 1))
            self._progress = Progress(None, total, is_shown)
        else:
            self._progress = Progress(options.epochs, self.data.steps, is_shown)
        self._signals = Signals()
        self._checkpoints: Checkpoints | None = None
        self._key = training_key(options.seed)
        self._key_data = np.asarray(jax.random.key_data(self._key))
        # Something is to be done at each multiple of these numbers of steps.
        self._callback_periods = [one.every for one in options.callbacks if one.on_step]
        others = options.checkpoint_every, self._epoch_steps, options.steps
        self._periods = [*self._callback_periods, *filter(None, others)]
        self._span_size = 1
        self._signal = 0  # the one that any process has received
        self._loader_is_dead = False
        self._checked_state: State | None = None  # so that none is checked twice
        self._has_unsaved_work = False

    def run(self, start: State) -> Run:
        """Train `start`, which is consumed. An error from the first callback on gets a `run`."""
        run = self._run = RunState(start, memories=[{} for _ in self.options.callbacks])
        with closing(self._progress), ExitStack() as resources:
            if restored := self._resume(resources):
                run = self._run = restored.run
            self._trace()
            resources.enter_context(self._signals)
            try:
                self._start(restored)
                while not (self._is_finished or self._is_ending):
                    self._run_pass()
                self._check_finite()
                self._checkpoint()
                self._await_checkpoint()
                self._callbacks.call(run, "on_end", run.last_logs())
            except BaseException as error:
                self._rescue(error)
                raise
        result = run.result(interrupted=bool(self._signal))
        if self._signal == signal.SIGTERM:
            raise Terminated(result)
        if self._signal and jax.process_index() == 0:
            warn(f"Training was interrupted after step {run.step}.")
        return result

    def _run_pass(self) -> None:
        """Run the rest of a pass over the data. A callback may end its epoch; a signal leaves it open."""
        run, options = self._run, self.options
        is_over = self._run_steps()
        if is_over and options.steps and self.data.is_one_shot:
            raise mark_shared(
                BadValueError(
                    f"The data ended after step {run.step} of steps={options.steps}, and can be "
                    "read only once. Ask for fewer steps, or pass data whose __iter__ starts again."
                )
            )
        is_stopped = bool(run.stop) and not self._signal
        if self._epoch_steps is None and run.totals is not None and (is_over or is_stopped):
            self._end_epoch(ends_pass=is_over or not options.counts_steps)
        elif is_over:
            self._end_pass()
        if run.totals is not None and (is_stopped or self._is_epoch_over):
            self._end_epoch()

    def _run_steps(self) -> bool:
        """Run spans to the end of the data, and tell whether nothing cut that short."""
        run, steps = self._run, self.options.steps
        stacks = self.data.stacks(run.position, bool(self._checkpoints), steps and steps - run.step)
        with closing(stacks):
            while stack := self._next_stack(stacks):
                index = 0
                while index < stack.steps:
                    if self._is_ending:
                        return False
                    until_due = [period - run.step % period for period in self._periods]
                    count = min(stack.steps - index, self._span_size, *until_due)
                    self._run_span(stack, index, count)
                    index += count
                    if self._is_epoch_over:
                        self._end_epoch()
                    if self._is_finished:
                        return False
        return not self._loader_is_dead

    def _run_span(self, stack: BatchStack, start: int, count: int) -> None:
        run = self._run
        epoch = run.epoch + 1

        # Run it.
        began = time.perf_counter()
        span = StepSpan(start, start + count, run.step, self._key_data)
        result = self.step.run_span(run.state, run.totals or self._zero_totals(), stack, span)
        finite = bool(result.finite)  # which waits for the device
        self._span_size = min(_span_size((time.perf_counter() - began) / count), self.step.max_span)
        run.state, run.totals, self._has_unsaved_work = result.state, result.totals, finite

        # Check it.
        if not finite:
            stop = int(result.stop)
            when = f"at step {run.step + stop - start}"
            when += "" if self.options.counts_steps else f", in epoch {epoch}"
            sums = jax.tree.map(to_host, result.last_sums)
            batches = stack.host_batches(stop - 1)
            raise NonFiniteError(self.step.explain(run.state, sums, batches, when))
        run.step += count
        run.position = Position(run.position.passes, run.position.step + count, stack.cursor)

        # Log.
        if any(run.step % period == 0 for period in self._callback_periods):
            logs = self.step.logs(jax.tree.map(to_host, result.last_sums))
            run.pending = PendingHook("on_step", epoch, logs)
        if self._progress.due:
            self._progress.step(epoch, self._steps_shown, self.step.logs(result.totals.on_host()))

        # Call back, and checkpoint.
        self._call_back()
        if (every := self.options.checkpoint_every) and run.step % every == 0:
            self._checkpoint()

    def _end_pass(self) -> None:
        cursor = self.data.cursor() if self._checkpoints else None
        self._run.position = Position(self._run.position.passes + 1, 0, cursor)
        self._has_unsaved_work = True

    def _end_epoch(self, ends_pass: bool = False) -> None:
        """Validate, add a row to the history, call back, and checkpoint."""
        run = self._run
        assert run.totals is not None
        self._check_finite()
        with self._reading_data():
            sums = run.totals.on_host()
            logs = self.epoch_logs(run.state, sums) if self.epoch_logs else self.step.logs(sums)
        if self._loader_is_dead:
            return
        steps = self._steps_shown
        if ends_pass:
            self._end_pass()
        run.epoch += 1
        if self.options.counts_steps:
            run.record_step()
        run.record(run.epoch, logs)
        run.totals = None
        run.pending = PendingHook("on_epoch", run.epoch, logs)
        self._has_unsaved_work = True
        self._progress.epoch(run.epoch, steps, logs)
        self._call_back()
        if self.options.checkpoint_every is None:
            self._checkpoint()

    def _call_back(self) -> None:
        """Call the pending hook, and have all processes agree on what comes next."""
        self._callbacks.call_pending(self._run)
        has_failed = self._checkpoints is not None and self._checkpoints.has_failed
        votes = self._signals.received, self._run.stop, has_failed, -self._span_size
        self._signal, stop, failed, negated_size = self.step.placement.all_max(*votes)
        self._run.stop, self._span_size = Stop(stop), -negated_size  # so the least size wins
        self._signals.raise_deferred()
        if failed:
            self._await_checkpoint()

    @property
    def _is_ending(self) -> bool:
        return bool(self._signal or self._run.stop)

    @property
    def _is_finished(self) -> bool:
        if self.options.epochs is None:
            return self._run.step >= (self.options.steps or 0)
        return self._run.position.passes >= self.options.epochs

    @property
    def _is_epoch_over(self) -> bool:
        """Whether steps are waiting for their row, but for where a pass is the epoch."""
        is_due = self._epoch_steps is not None and self._run.step % self._epoch_steps == 0
        is_last = self.options.counts_steps and self._is_finished
        return self._run.totals is not None and (is_due or is_last)

    @property
    def _steps_shown(self) -> int:
        return self._run.step if self.options.counts_steps else self._run.position.step

    def _check_finite(self) -> None:
        if self._checked_state is not self._run.state:
            self.check_state(self._run.state, self._run.step)
            self._checked_state = self._run.state

    def _checkpoint(self) -> None:
        """Begin a checkpoint, which is written beside the next steps."""
        if self._checkpoints is not None and self._has_unsaved_work:
            self._check_finite()
            self._await_checkpoint()
            self._checkpoints.save(self._run)
            self._has_unsaved_work = False

    def _await_checkpoint(self) -> None:
        if self._checkpoints is not None:
            try:
                self._checkpoints.wait()
            except Exception:
                self._has_unsaved_work |= self._checked_state is self._run.state
                raise

    def _zero_totals(self) -> Totals:
        """To one device, the compiled call sends them sooner than `to_devices` would."""
        zeros = Totals.zeros(self._sum_shapes)
        everywhere = self.step.placement.replicated
        return zeros if everywhere is None else to_devices(zeros, everywhere)

    # Starting and resuming

    def _resume(self, resources: ExitStack) -> Restored | None:
        """Claim the folder, if there is one, and read its newest checkpoint, to which the data goes."""
        if self.options.folder is None:
            return None
        start = self._run.state
        checkpoints = Checkpoints(self.options, self.step.placement, start, self.identify)
        self._checkpoints = resources.enter_context(closing(checkpoints))
        if restored := checkpoints.open(start, self.data.cursor()):
            if not self.data.resume(restored.run.position.cursor, self.options.anyway):
                raise other_run(restored.path, ["data"])
            jax.tree.map(lambda leaf: leaf.delete(), start)  # or the caller would keep it in memory
            self._progress.say(f"resuming after step {restored.run.step}")
        return restored

    def _trace(self) -> None:
        """Find the shapes of the sums, and raise now what an epoch's last batch would."""
        trace = partial(self.step.sum_shapes, self._run.state, key=self._key)
        self._sum_shapes = trace(self.data.first_batch())
        if self.options.counts_steps and "step" in [
            *self._sum_shapes,
            *self._sum_shapes.get(EXTRA_LOGS, ()),
        ]:
            raise BadValueError("A log is named 'step', as is the history's count of steps.")
        if (batch := self.data.short_batch()) is None:
            return
        try:
            check_same_names(self._sum_shapes, trace(batch))
        except Exception as error:
            error.add_note(f"This is for the last batch, which has only {row_count(batch)} rows.")
            raise

    def _start(self, restored: Restored | None) -> None:
        """Start the callbacks, and finish what a resumed run was in the middle of."""
        run = self._run
        was_in_callbacks = run.stop != Stop.NO or run.pending is not None
        if run.totals is not None:
            run.totals = run.totals.completed(self._sum_shapes)
            if self.options.anyway and _sizes(run.totals) != _sizes(self._zero_totals()):
                run.position, run.totals = Position(run.position.passes), None  # it has other logs
                self.data.resume(None, anyway=True)
        if run.stop == Stop.FOR_NOW:
            run.stop = Stop.NO
        self._callbacks.call(run, "on_start", {})
        if restored is None:
            return
        has_steps_left = not self._is_finished
        if restored.adjustments and (run.stop or not has_steps_left):
            raise other_run(restored.path, restored.adjustments)
        if run.stop and has_steps_left:
            self._progress.say(f"a callback stopped this run in epoch {run.epoch}")
        if run.pending is not None:
            self._has_unsaved_work = True
            self._call_back()
        if was_in_callbacks and run.stop and run.totals is not None:
            self._end_epoch(not self.options.counts_steps)  # the one in which it was stopped
        elif self._is_epoch_over:
            self._end_epoch()

    # Signals and errors

    @contextmanager
    def _reading_data(self) -> Iterator[None]:
        """A signal to the process group kills a loader's workers too, which is then no error."""
        try:
            yield
        except Exception:
            if not self._signals.received or jax.process_count() > 1:
                raise
            self._signal = self._signals.received
            self._loader_is_dead = True

    def _next_stack(self, stacks: Stacks) -> BatchStack | None:
        with self._reading_data():
            return next(stacks, None)
        return None

    def _save_after(self, error: BaseException) -> None:
        assert self._checkpoints is not None
        self._await_checkpoint()
        if self._has_unsaved_work:
            self._checkpoint()
            self._await_checkpoint()
            saved = f"A checkpoint holds the run up to step {self._run.step}"
            error.add_note(f"{saved}: resume=True goes on there.")

    def _rescue(self, error: BaseException) -> None:
        """Write a checkpoint of the finished steps, note that on the error, and give it the run."""
        # With several processes a save needs them all, and the error may be this one's alone.
        is_shared = jax.process_count() == 1 or getattr(error, "is_shared", False)
        if self._checkpoints and is_shared and not self._signals.forced:
            try:
                self._save_after(error)
            except Exception as failure:
                if repr(failure) != repr(error):
                    error.add_note(
                        f"The steps since the last checkpoint could not be saved: {failure}"
                    )
        with suppress(Exception):  # the error may be immutable, or the state lost with a call
            error.run = self._run.result(interrupted=True)  # type: ignore[attr-defined]


def _span_size(step_seconds: float) -> int:
    in_time = CALL_SECONDS / step_seconds
    return int(max(in_time, min(5 * in_time, FEW_STEPS), 1))


def _sizes(totals: Totals) -> object:
    return jax.tree.flatten(jax.tree.map(np.size, totals))
