"""`Pipeline`, the base class of the tasks, and the `Assets` that it keeps of a checkpoint."""

import functools
import inspect
import logging
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, ClassVar, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from nnkit import checks
from nnkit.compiler.host import platform_of
from nnkit.compiler.initialization import require_fit
from nnkit.compiler.programs import Program
from nnkit.compiler.shapes import Shape, value_shapes
from nnkit.compiler.state import GROUPS, ModelState, all_leaves, check_state, from_leaves
from nnkit.errors import (
    BadFileError,
    BadTypeError,
    BadValueError,
    FileError,
    MissingFileError,
    file_errors,
    import_extra,
    listing,
    suggestion,
)
from nnkit.graph.graph import Graph
from nnkit.graph.nodes import Model, Node
from nnkit.models.hub.folders import CONFIG, PROCESSOR_FILES, TOKENIZER_CONFIG, TOKENIZER_FILES
from nnkit.models.hub.pretrained import ModelClass
from nnkit.models.hub.repository import JsonObject, Repository
from nnkit.models.hub.sentence_transformers import SentenceConfig
from nnkit.paths import StrPath, local_path
from nnkit.pipelines.batching import BatchRunner, ListProgress, ModelInputs, ModelOutputs
from nnkit.pipelines.tokenizer_class import tokenizer_class

T = TypeVar("T")
Answer = dict[str, Any]
# transformers is an optional dependency, so its classes cannot be named.
Tokenizer: TypeAlias = Any
Processor: TypeAlias = Any  # an image processor or a feature extractor

TASKS: dict[str, type["Pipeline"]] = {}  # each subclass that names a task adds itself
_LOCK = threading.Lock()  # so that threads which call at once get the same runner or scheduler


class Assets:
    """What a pipeline needs of a checkpoint beside the weights.

    A task loads its part when the pipeline is made, so that no call needs the folder or the hub.
    """

    tokenizer: Tokenizer = None
    processor: Processor
    generation_config: JsonObject
    sentence_config: SentenceConfig
    slots = 8  # the most texts that are generated at once
    has_new_head = False  # from an adapter
    _adapters_labels: list[str] | None = None

    def __init__(self, repository: Repository) -> None:
        self.repository = self.tokenizer_repository = repository
        self.name = repository.name
        self.config = repository.json(CONFIG)
        stored = ModelClass.of(self.name, self.config)
        self.architecture, self.classes = stored.name, stored.classes
        self.bare_head = stored.bare().architecture.head

    def set_head(self, architecture: str, classes: int | None, labels: list[str] | None) -> None:
        """Follow an adapter's head. A new one has none of the checkpoint's labels or settings."""
        classes = classes or self.classes
        self.has_new_head = (architecture, classes) != (self.architecture, self.classes)
        if self.has_new_head:
            labels = labels or [f"LABEL_{index}" for index in range(classes)]
        self.architecture, self.classes, self._adapters_labels = architecture, classes, labels

    @property
    def labels(self) -> tuple[str, ...]:
        if self._adapters_labels:
            return tuple(self._adapters_labels)
        names = self.config.get("id2label") or {}
        return tuple(names.get(str(index), f"LABEL_{index}") for index in range(self.classes))

    def load_tokenizer(self, **options: object) -> None:
        repository = self.tokenizer_repository
        # Files are fetched first: transformers takes one that it cannot download for absent.
        repository.fetch_all(TOKENIZER_FILES, needed=[TOKENIZER_CONFIG])
        name = tokenizer_class(self.config, repository.optional_json(TOKENIZER_CONFIG))
        loader = _from_transformers(name)
        files = getattr(loader, "vocab_files_names", {}).values()
        with suppress(FileError):  # a tokenizer.json does without them
            repository.fetch_all(files)
        if files and any(map(repository.glob, [*files, "tokenizer.json"])):
            options["local_files_only"] = True  # or it would ask the hub for each absent file
        self.tokenizer = _load(repository, loader, "tokenizer", options)
        if not repository.glob("tokenizer.json"):
            repository.fetch_all(self.tokenizer.vocab_files_names.values())
        # Where the files are missing, transformers makes a tokenizer of special tokens alone.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids) + 1:
            raise MissingFileError(
                f"{self.name} has no tokenizer. Save one there with tokenizer.save_pretrained."
            )

    def load_processor(self, auto_class: str, noun: str, **options: object) -> None:
        self.repository.fetch_all(PROCESSOR_FILES)
        self.processor = _load(self.repository, _from_transformers(auto_class), noun, options)


def _load(
    repository: Repository, loader: Any, noun: str, options: JsonObject
) -> Tokenizer | Processor:
    where = repository.name if repository.on_hub else str(repository.folder)
    try:
        return loader.from_pretrained(
            where, revision=repository.revision, trust_remote_code=False, **options
        )
    except Exception as error:  # transformers and tokenizers raise all kinds, bare ones too
        raise BadFileError(
            f"Cannot load the {noun} of {repository.name}. A pipeline needs its files beside the "
            f"weights, and runs no code that a checkpoint brings. transformers says: {error}"
        ) from error


def _from_transformers(name: str) -> Any:
    def is_relevant(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_relevant)
    try:
        return getattr(import_extra("transformers", "pipelines"), name)
    finally:
        logger.removeFilter(is_relevant)


@dataclass(frozen=True, eq=False, repr=False)
class Pipeline:
    """A task of a checkpoint. Call it; `replace` gives one with other parts."""

    _assets: Assets
    model: Model
    state: ModelState
    labels: tuple[str, ...] | None

    # What a task declares:
    task: ClassVar[str]
    _architectures: ClassVar[tuple[str, ...]]  # how the names of transformers' classes for it end
    _output_axes: ClassVar[tuple[str, ...]]  # of its model; it has labels if the last is "classes"
    _output_keys: ClassVar[tuple[str, ...]] = ()  # if its model gives a dict of such outputs
    _classifier_tasks: ClassVar[tuple[str, ...]] = ()  # what `replace` with a new head can give
    _progress_unit: ClassVar[tuple[str, int]]  # what progress counts, and from how many it shows

    def __init_subclass__(cls) -> None:
        if "task" in vars(cls):
            TASKS[cls.task] = cls
        for method in vars(cls).keys() & {"__call__", "encode"}:
            setattr(cls, method, _with_known_options(vars(cls)[method]))

    def __post_init__(self) -> None:
        own = from_leaves(all_leaves(self.state), self.state.frozen_buffers, self.state._metadata)
        _make_immutable(own)
        object.__setattr__(self, "state", own)

    @classmethod
    def _load_assets(cls, assets: Assets) -> None:
        """Load the tokenizer, processor and settings that the task needs."""
        raise NotImplementedError

    @property
    def _input_names(self) -> tuple[str, ...]:
        """The inputs that the task gives its model."""
        raise NotImplementedError

    def __call__(self, inputs: Any, /) -> Any:
        raise NotImplementedError

    def encode(self, inputs: Any, /) -> ModelInputs:
        """The model's inputs, as NumPy arrays by name, for `fit` or `predict`."""
        raise NotImplementedError

    def warm_up(self, max_length: int | None = None) -> None:
        """Compile now, so that no later call with the default `batch_size` does.

        That holds for lists of any size, and texts of up to `max_length` tokens: by default, the
        model's context.
        """
        if max_length is not None:
            raise BadValueError(
                f"max_length counts the tokens of a text, and the task {self.task!r} reads none. "
                "Call warm_up() without it."
            )
        self._compile()

    def _compile(self) -> None:
        """`warm_up` of a task whose model reads inputs of one size."""
        raise NotImplementedError

    @property
    def tokenizer(self) -> Tokenizer:
        """The checkpoint's tokenizer, from transformers. A task on images has none."""
        return self._assets.tokenizer

    @functools.cached_property
    def _graph(self) -> Graph:
        return Graph(self.model)

    def _batch_size(self, given: int | None, cpu: int, accelerator: int) -> int:
        """A call's `batch_size`, or else the default for the platform that the state is on."""
        if given is not None:
            return checks.integer("batch_size", given)
        return cpu if platform_of(self.state) == "cpu" else accelerator

    def _progress(
        self, total: int, progress: bool
    ) -> AbstractContextManager[Callable[[int], None]]:
        """A context that gives a function to call with how many of the `total` are done."""
        checks.flags(progress=progress)
        unit, min_total = self._progress_unit
        if progress and total >= min_total:
            return ListProgress(self.task, total, unit)
        return nullcontext(lambda done: None)

    def _made_once(self, name: str, make: Callable[[], T], settings: object = None) -> T:
        """What `make` gave for the state as it is now: its dicts may have been edited since a call."""
        with _LOCK:
            _make_immutable(self.state)
            leaves = {path: leaf for path, (_, leaf) in all_leaves(self.state).items()}
            key = settings, {path: id(leaf) for path, leaf in leaves.items()}
            if name not in vars(self) or vars(self)[name][0] != key:
                vars(self)[name] = key, make(), leaves  # which keep their ids while they live
            return vars(self)[name][1]

    @property
    def _runner(self) -> BatchRunner:
        return self._made_once("_last_runner", lambda: BatchRunner(self.model, self.state))

    def _run_batches(
        self,
        batches: Sequence[Sequence[int]],
        inputs: Iterable[ModelInputs],
        postprocess: Callable[[int, ModelOutputs], T],
        progress: bool,
    ) -> list[T]:
        """`postprocess(index, output)` for each item in order. `batches` holds the items' indices."""
        results: dict[int, T] = {}
        total = sum(map(len, batches))
        with self._progress(total, progress) as report:
            for indices, outputs in zip(batches, self._runner(inputs), strict=True):
                for row, index in enumerate(indices):  # any further rows are padding
                    results[index] = postprocess(index, jax.tree.map(itemgetter(row), outputs))
                report(len(results))
        return [results[index] for index in range(total)]

    def _has_stored_head(self, classes: int) -> bool:
        """Whether the checkpoint's settings for its head apply, by the rule of `save_pretrained`."""
        assets = self._assets
        fits = assets.architecture.endswith(self._architectures) and classes == assets.classes
        return fits and not assets.has_new_head

    def replace(
        self,
        *,
        model: Model | None = None,
        state: ModelState | None = None,
        labels: Iterable[str] | None = None,
    ) -> "Pipeline":
        """A pipeline with these in place of its own. A new model with labels is a classifier."""
        state = self.state if state is None else check_state(state)
        task = type(self)
        if labels is not None and model is not None and self._classifier_tasks:
            task = self._classifier_for(model)
        elif labels is not None and self.labels is None:
            advice = " Give them with the model= that has them." if model is None else ""
            raise BadValueError(f"The task {self.task!r} has no labels.{advice}")
        names = self.labels if labels is None else _as_labels(labels)
        new = task(self._assets, self.model if model is None else model, state, names)
        new._check()
        return new

    def _classifier_for(self, model: Model) -> type["Pipeline"]:
        """The classification task that reads this one's inputs, and fits the model's output."""
        tasks = [TASKS[name] for name in self._classifier_tasks]
        rank = len(output_shape(Graph(model)))
        return next((task for task in tasks if len(task._output_axes) == rank), tasks[0])

    def _check(self) -> None:
        """Raise unless the state, the model and the labels fit each other and the task."""
        program = Program(self._graph)
        needed = self._input_names
        if not set(program.inputs.required) <= set(needed) <= set(program.inputs.specs):
            raise BadValueError(
                f"The task {self.task!r} gives a model the inputs {listing(needed)}, and this one "
                f"has {listing(program.inputs.specs)}."
            )
        require_fit(program, self.state, None, "The state")
        if self._output_keys:
            self._check_dict_output()
        else:
            self._check_one_output()

    def _check_dict_output(self) -> None:
        outputs = self.model if isinstance(self.model, Mapping) else {}
        for key in self._output_keys:
            rank = len(output_shape(Graph(outputs[key]))) if key in outputs else 0
            if not rank or (rank != len(self._output_axes) and "..." not in self._output_axes):
                raise BadValueError(
                    f"The task {self.task!r} needs a model that gives a dict with "
                    f"{listing(self._output_keys)}, each of shape ({', '.join(self._output_axes)}). "
                    "For a model with a new head, also give its labels=."
                )

    def _check_one_output(self) -> None:
        shape = output_shape(self._graph)
        if len(shape) != len(self._output_axes):
            raise BadValueError(
                f"The task {self.task!r} needs a model with one output, of shape "
                f"({', '.join(self._output_axes)}); this one gives {shape or 'a dict or tuple'}. "
                "For a model with a new head, also give its labels=."
            )
        if self.labels is not None and len(self.labels) != shape[-1]:
            raise BadValueError(
                f"The model has {shape[-1]} classes, and the labels are {listing(self.labels)}. "
                "Give labels= with a name for each class."
            )

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._assets, self.model, self.state, self.labels)

    def __repr__(self) -> str:
        return f"<{self.task} pipeline of {self._assets.name}>"


def output_shape(graph: Graph) -> tuple[Any, ...]:
    """The shape of a model's one output, with None for a free size. For several it is empty."""
    if not isinstance(graph.model, Node):
        return ()
    shape = value_shapes(Program(graph))[graph.outputs[0]]
    return shape if isinstance(shape, Shape) else ()


def _as_labels(labels: Any) -> tuple[Any, ...]:
    """Labels from a sequence in the order of the classes, or from a dict by each class's id."""
    if isinstance(labels, Mapping) and set(map(str, labels)) == set(map(str, range(len(labels)))):
        labels = [labels[key] for key in sorted(labels, key=int)]
    if isinstance(labels, str | Mapping | set | frozenset) or not isinstance(labels, Iterable):
        raise BadTypeError(
            f"labels must list the classes' names in the order of their ids, got {shown(labels)}."
        )
    return tuple(label.item() if isinstance(label, np.generic) else label for label in labels)


def _make_immutable(state: ModelState) -> None:
    """Replace each NumPy leaf by a JAX array: a change inside it would go unnoticed."""
    for leaves in (leaves for group in GROUPS for leaves in getattr(state, group).values()):
        for name, leaf in leaves.items():
            if isinstance(leaf, np.ndarray):
                leaves[name] = jnp.array(leaf)


def unknown_option(name: str, known: Iterable[str]) -> BadTypeError:
    return BadTypeError(f"This task has no option {name!r}. {suggestion(name, known)}")


def _with_known_options(method: Callable[..., T]) -> Callable[..., T]:
    """Make an unknown keyword an error that lists the known ones, unless the method takes any."""
    spec = inspect.getfullargspec(method)
    unnamed = max(method.__code__.co_posonlyargcount, 1)  # `self`, and the inputs of most tasks
    known = spec.args[unnamed:] + spec.kwonlyargs

    @functools.wraps(method)
    def checked(*args: object, **options: object) -> T:
        for name in options:
            if name not in known:
                raise unknown_option(name, known)
        return method(*args, **options)

    return method if spec.varkw else checked


def read_file(file: StrPath, label: str) -> tuple[bytes, str]:
    """The bytes of an input's file, and the input's label with the path."""
    path = local_path(file)
    with file_errors("read", path):
        return path.read_bytes(), f"{label} ({path})"


def shown(value: object) -> str:
    """A repr that is short enough for an error message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def as_list(value: Any, noun: str, is_one: Callable[[Any], bool]) -> tuple[list[Any], bool]:
    """The items of a list, array, column, table or iterator, and whether `value` was just one."""
    if is_one(value):
        return [value], True
    if hasattr(value, "to_pylist"):  # Arrow
        return value.to_pylist(), False
    if hasattr(value, "columns") and hasattr(value, "to_numpy"):  # a table of items or of pairs
        names = list(value.columns)
        if len(names) not in (1, 2):
            raise BadValueError(
                f"The table has the columns {listing(names)}. Pass those that apply."
            )
        rows = value[sorted(names) if set(names) == {"text", "text_pair"} else names].to_numpy()
        return (rows if len(names) == 2 else rows[:, 0]).tolist(), False
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return as_list(value.item(), noun, is_one)
    if isinstance(value, Set):
        raise BadTypeError("A set has no order that the results could follow. Pass a list.")
    if isinstance(value, Mapping | bytes | str) or not isinstance(value, Iterable):
        raise BadTypeError(f"Expected {noun} or a list of them, got {shown(value)}.")
    return list(value), False
