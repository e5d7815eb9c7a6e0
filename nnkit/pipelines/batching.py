"""Running a model on a long list: batches of few shapes, two at a time, with a progress bar."""

import math
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from jax import Array
from rich.console import Console

from nnkit.compiler.caching import cached
from nnkit.compiler.host import platform_of
from nnkit.compiler.serving import inference_program
from nnkit.compiler.state import ModelState
from nnkit.display.progress import Progress
from nnkit.errors import NonFiniteError
from nnkit.functional.arrays import wide
from nnkit.graph.nodes import Model

T = TypeVar("T")
ModelInputs = dict[str, np.ndarray]
ModelOutputs: TypeAlias = Any  # a NumPy array, or a dict of them
BatchShape = tuple[int, int]  # rows and length

_MIN_LENGTH = 16
_MANY_BATCHES = 8
# Few shapes serve a list of up to so many batches, until a pipeline has read so many in all.
_SHORT_LIST, _FIRST_BATCHES = 16, 64
_WEIGHTS_PER_COMPILATION = 130e6  # a batch through so many takes about as long as one
_SMALL_BATCH = 1 / 8  # of a full one
_BATCH_OVERHEAD = 1 / 32  # of a full batch's time, which any batch takes to read the weights
_THREADS = 2  # on CPU, a second batch uses the cores that the first leaves idle between products
_MAX_PENDING = 8
_SECONDS_BETWEEN_LINES = 10


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def pad_batch(items: Sequence[T], rows: int) -> list[T]:
    """The items, with the last repeated to make up the rows."""
    return [*items, *[items[-1]] * (rows - len(items))]


def chunks(items: Sequence[T], size: int) -> list[list[T]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


class Bucket(NamedTuple):
    """A batch of texts of similar length, and the shape that it is padded to."""

    indices: list[int]  # of its texts in the list
    rows: int
    length: int


def bucket_by_length(
    lengths: Sequence[int], context: int | None, tokens: int, max_rows: int, price: float = 0
) -> list[Bucket]:
    """Batches of about `tokens` each, the longest texts first. Shorter ones fill a batch up.

    Each shape compiles, so a length has one number of rows, but for the last batch of a short list.
    Given the `price` of a compilation, in tokens, one or two lengths serve if they cost less in all.
    """
    order = np.argsort(np.negative(lengths), kind="stable").tolist()

    def padded_to(sizes: list[int]) -> list[Bucket]:
        buckets: list[Bucket] = []
        start = 0
        while start < len(order):
            length = sizes[bisect_left(sizes, lengths[order[start]])]
            length = min(length, context or length)
            rows = min(max(tokens // length, 1), max_rows)
            indices = order[start : start + rows]
            # In a long list, spare rows cost less than another program.
            if 2 * len(indices) <= rows and len(buckets) < _MANY_BATCHES:
                fewer = next_power_of_two(len(indices))
                is_compiled = buckets and buckets[-1].length == length
                rows = rows if is_compiled and (rows - fewer) * length < price else fewer
            buckets.append(Bucket(indices, rows, length))
            start += len(indices)
        return buckets

    def cost(buckets: list[Bucket]) -> float:
        shapes = [(bucket.rows, bucket.length) for bucket in buckets]
        return sum(map(math.prod, shapes)) + price * len(set(shapes))

    buckets = padded_to(_padded_lengths(np.array(lengths, int), min_saving=tokens // 2))
    if not price or len(buckets) < 2:
        return buckets
    *shorter, longest = sorted({_next_size(length) for length in lengths})
    choices = [[longest], *([size, longest] for size in shorter)]
    return min([buckets, *map(padded_to, choices)], key=cost)


def _next_size(length: int) -> int:
    """The least size for a length, of all that `_padded_lengths` may give."""
    step = max(next_power_of_two(length) // 8, 4)
    return -(-length // step) * step


def _padded_lengths(lengths: np.ndarray, min_saving: int) -> list[int]:
    """The powers of two, and up to three sizes between two of them that save enough padding."""

    def between(low: int, high: int, step: int) -> list[int]:
        middle = (low + high) // 2
        saving = np.count_nonzero((low < lengths) & (lengths <= middle)) * (high - middle)
        is_worth_it = high - middle >= step and saving >= min_saving
        below = [*between(low, middle, step), middle] if is_worth_it else []
        return below + (between(middle, high, step) if high - middle > step else [])

    sizes = [*between(0, _MIN_LENGTH, 4), _MIN_LENGTH]
    while (low := sizes[-1]) < lengths.max(initial=0):
        sizes += [*between(low, 2 * low, low // 4), 2 * low]
    return sizes


def warm_up_shapes(max_length: int, context: int | None, tokens: int) -> set[BatchShape]:
    """Few shapes that serve any list of texts: one row, a small batch, and a full one of `tokens`.

    The first two are padded to powers of two. Full batches have every size that a long list may
    use without a warm-up, since half as many made it up to a tenth slower.
    """
    longest = _next_size(max_length)
    longest = min(longest, context or longest)

    def shape(budget: float, length: int) -> BatchShape:
        length = min(length, longest)
        return max(int(budget / length), 1), length

    powers = [_MIN_LENGTH << doublings for doublings in range(longest.bit_length())]
    small = {shape(budget, length) for length in powers for budget in (1, tokens * _SMALL_BATCH)}
    return small | {shape(tokens, size) for size in set(map(_next_size, range(5, longest + 1)))}


def bucket_by_shape(
    lengths: Sequence[int], shapes: Collection[BatchShape], tokens: int
) -> list[Bucket]:
    """Batches of the given shapes, the longest texts first. A full batch has about `tokens`.

    Each takes the shape that costs least for each real token in it.
    """
    order = np.argsort(np.negative(lengths), kind="stable").tolist()

    def cost(bucket: Bucket) -> float:
        real = sum(lengths[index] for index in bucket.indices)
        return (bucket.rows * bucket.length + tokens * _BATCH_OVERHEAD) / real

    buckets: list[Bucket] = []
    start = 0
    while start < len(order):
        choices = [Bucket(order[start : start + rows], rows, length) for rows, length in shapes]
        buckets.append(min((b for b in choices if b.length >= lengths[order[start]]), key=cost))
        start += buckets[-1].rows
    return buckets


class BatchRunner:
    """Runs a model, optimized for inference, on a stream of batches."""

    def __init__(self, model: Model, state: ModelState) -> None:
        program, state = inference_program(model, state, None)

        def forward(state: ModelState, inputs: ModelInputs) -> Array | dict[str, Array]:
            return jax.tree.map(wide, program.apply(state, inputs, False).outputs)

        self._inputs = program.inputs
        self._state = jax.device_put(state)
        settings = (BatchRunner, platform_of(state))
        self._forward = cached(program.written, settings, lambda: jax.jit(forward))
        self._compiled: dict[Hashable, Future[jax.stages.Compiled]] = {}
        self._batches_read = 0

    def price(self, batches: float) -> float:
        """What a compilation is worth in batches of padding, to a list of so many batches.

        A script may end after a short list. A process that goes on soon earns any program back.
        """
        if batches > _SHORT_LIST or self._batches_read > _FIRST_BATCHES:
            return 0
        weights = sum(leaf.size for leaf in jax.tree.leaves(self._state))
        return _WEIGHTS_PER_COMPILATION / max(weights, 1)

    def _compiled_for(self, inputs: ModelInputs, pool: Executor) -> Future[jax.stages.Compiled]:
        """Lower in the caller's thread, where the caller's JAX settings hold, and compile beside it."""
        shapes = tuple((name, array.shape, array.dtype) for name, array in inputs.items())
        future = self._compiled.get(shapes)
        if future is None or (future.done() and future.exception()):
            lowered = self._forward.lower(self._state, inputs)
            future = self._compiled[shapes] = pool.submit(lowered.compile)
        return future

    def compile(self, batches: Iterable[ModelInputs]) -> None:
        """Compile for the shapes of these batches, without running them."""
        with ThreadPoolExecutor(_THREADS) as pool:
            for future in [self._compiled_for(inputs, pool) for inputs in batches]:
                future.result()

    def _output(self, compiled: Future[jax.stages.Compiled], inputs: ModelInputs) -> ModelOutputs:
        output = jax.tree.map(np.asarray, compiled.result()(self._state, inputs))
        if not all((array < np.inf).all() for array in jax.tree.leaves(output)):
            raise NonFiniteError(
                "The model's output holds a NaN or an infinity. In float16 the cause is likely an "
                "overflow: use bfloat16 or float32. Else nk.build(model, debug=True) names the layer."
            )
        return output

    def __call__(self, batches: Iterable[ModelInputs]) -> Iterator[ModelOutputs]:
        """The output for each batch, in at least float32."""
        pending: deque[Future[ModelOutputs]] = deque()
        pool, compilers = ThreadPoolExecutor(_THREADS), ThreadPoolExecutor(_THREADS)
        try:
            for inputs in batches:
                self._inputs.check_ids(inputs)
                compiled = self._compiled_for(inputs, compilers)
                pending.append(pool.submit(self._output, compiled, inputs))
                self._batches_read += 1
                while pending and (pending[0].done() or len(pending) > _MAX_PENDING):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
            compilers.shutdown()  # without cancelling, since other calls may wait for a program


class ListProgress(Progress):
    """Progress on standard error: a live bar in a terminal or notebook, and lines in a log.

    It draws as `fit` does, for one epoch that has the task's name.
    """

    def __init__(self, task: str, total: int, unit: str) -> None:
        super().__init__(1, total, visible=False)
        self._console = console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._is_log = not (console.is_jupyter or console.is_interactive)
        self._task = task
        self._total = total
        self._unit = unit
        self._last_line = self._began

    def _label(self, epoch: int) -> str:
        return self._task

    def report(self, done: int) -> None:
        now = time.perf_counter()
        is_late = self._is_log and now - self._last_line > _SECONDS_BETWEEN_LINES
        if is_late or done == self._total:
            self._last_line = now
            figures = f"{done}/{self._total} {self._unit}  {now - self._began:.1f}s"
            self.say(f"{self._task}  {figures}")
        elif self.due:
            self.step(1, done, {})

    def __enter__(self) -> Callable[[int], None]:
        self.report(0)
        return self.report

    def __exit__(self, *error: object) -> None:
        self.close()
