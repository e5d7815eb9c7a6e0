"""What all pipelines share: a checkpoint, a model and its state, and `replace`."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, ParamSpec, TypeVar

import jax.numpy as jnp
import numpy as np

from nnkit import checks
from nnkit.compiler.initialization import require_fit
from nnkit.compiler.programs import Program
from nnkit.compiler.shapes import Shape, value_shapes
from nnkit.compiler.state import GROUPS, ModelState, all_leaves, check_state, from_leaves
from nnkit.errors import BadTypeError, BadValueError, listing, suggestion
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model, Node
from nnkit.models.hub.checkpoint import Checkpoint
from nnkit.pipelines.items import shown
from nnkit.pipelines.runner import Inputs, Runner
from nnkit.pipelines.scores import SCORINGS, Scoring, default_scoring

P = ParamSpec("P")
T = TypeVar("T")

TASKS: dict[str, type["Pipeline"]] = {}


def with_known_options(call: Callable[P, T]) -> Callable[P, T]:
    """Make an unknown keyword an error that lists the known ones."""
    known = inspect.getfullargspec(call).kwonlyargs

    @functools.wraps(call)
    def checked(*args: P.args, **options: P.kwargs) -> T:
        for name in options:
            if name not in known:
                raise BadTypeError(f"This task has no option {name!r}. {suggestion(name, known)}")
        return call(*args, **options)

    return checked


def output_shape(graph: Graph) -> tuple[Any, ...]:
    """That of a model's one output, with None for a free size. For several it is empty."""
    if not isinstance(graph.model, Node):
        return ()
    shape = value_shapes(Program(graph))[graph.outputs[0]]
    return shape if isinstance(shape, Shape) else ()


def _as_labels(labels: Any) -> tuple[Any, ...]:
    """From a sequence in the order of the classes, or a dict from each class's id."""
    if isinstance(labels, Mapping) and set(map(str, labels)) == set(map(str, range(len(labels)))):
        labels = [labels[key] for key in sorted(labels, key=int)]
    if isinstance(labels, str | Mapping | set | frozenset) or not isinstance(labels, Iterable):
        raise BadTypeError(
            f"labels must list the classes' names in the order of their ids, got {shown(labels)}."
        )
    return tuple(label.item() if isinstance(label, np.generic) else label for label in labels)


def _make_immutable(state: ModelState) -> None:
    """Put a JAX array in the place of each NumPy array, whose changes nobody could notice."""
    for leaves in (leaves for group in GROUPS for leaves in getattr(state, group).values()):
        for name, leaf in leaves.items():
            if isinstance(leaf, np.ndarray):
                leaves[name] = jnp.array(leaf)


@dataclass(frozen=True, eq=False, repr=False)
class Pipeline:
    """A task of a checkpoint. Call it; `replace` gives one with other parts."""

    _checkpoint: Checkpoint
    model: Model
    state: ModelState
    labels: tuple[str, ...] | None

    task: ClassVar[str]
    _heads: ClassVar[tuple[str, ...]]  # how the names of transformers' classes for the task end
    _output_axes: ClassVar[tuple[str, ...]]
    _classifiers: ClassVar[tuple[str, ...]] = ()  # the tasks that a new head can turn it into

    def __post_init__(self) -> None:
        own = from_leaves(all_leaves(self.state), self.state.frozen_buffers, self.state._metadata)
        _make_immutable(own)
        object.__setattr__(self, "state", own)

    def __init_subclass__(cls) -> None:
        if "task" in vars(cls):
            TASKS[cls.task] = cls

    @classmethod
    def _of(cls, checkpoint: Checkpoint, model: Model, state: ModelState) -> "Pipeline":
        """The pipeline for a model as `from_pretrained` gives it, or as a pipeline has it."""
        has_labels = cls._output_axes[-1] == "classes"
        return cls(checkpoint, model, state, checkpoint.labels if has_labels else None)

    @classmethod
    def _prepare(cls, checkpoint: Checkpoint) -> object:
        """Read all that a call needs beside the weights, so that no call opens a file."""
        return checkpoint.tokenizer

    def _needed_inputs(self) -> tuple[str, ...]:
        raise NotImplementedError

    def __call__(self, inputs: Any, /) -> Any:
        raise NotImplementedError

    def encode(self, inputs: Any, /) -> Inputs:
        """The model's inputs, as NumPy arrays by name, for `fit` or `predict`."""
        raise NotImplementedError

    @cached_property
    def _graph(self) -> Graph:
        return Graph(self.model)

    @property
    def _runner(self) -> Runner:
        """That of the state as it is now: its dicts may have been edited since the last call."""
        _make_immutable(self.state)
        runner = vars(self).get("_last_runner")
        if runner is None or not runner.holds(self.state):
            runner = vars(self)["_last_runner"] = Runner(self.model, self.state)
        return runner

    def _is_stored_head(self, classes: int) -> bool:
        """Whether the checkpoint's settings speak of such a head, as `save_pretrained` decides."""
        checkpoint = self._checkpoint
        return checkpoint.architecture.endswith(self._heads) and classes == len(checkpoint.labels)

    def _scoring(self, name: str | None) -> Scoring:
        """A classifier's function of that name, or else the one that its head calls for."""
        assert self.labels is not None
        if name is not None:
            return SCORINGS[checks.choice("function_to_apply", name, SCORINGS)]
        classes = len(self.labels)
        config = self._checkpoint.config if self._is_stored_head(classes) else {}
        return default_scoring(self._graph, config.get("problem_type"), classes)

    def replace(
        self,
        *,
        model: Model | None = None,
        state: ModelState | None = None,
        labels: Iterable[str] | None = None,
    ) -> "Pipeline":
        """A pipeline with these in place of its own. A new model with labels is a classifier."""
        state = self.state if state is None else check_state(state)
        if labels is None:
            new = self._of(self._checkpoint, self.model if model is None else model, state)
            new = type(new)(self._checkpoint, new.model, new.state, self.labels)
        elif model is not None:
            new = self._classifier(model)(self._checkpoint, model, state, _as_labels(labels))
        elif self.labels is not None:
            new = type(self)(self._checkpoint, self.model, state, _as_labels(labels))
        else:
            raise BadValueError(
                f"The task {self.task!r} has no labels. Give them with the model= that has them."
            )
        new._check()
        return new

    def _classifier(self, model: Model) -> type["Pipeline"]:
        """The task with labels that reads what this one reads, and fits the model's output."""
        if not self._classifiers:
            raise BadValueError(f"The task {self.task!r} has no labels.")
        by_rank = {len(TASKS[task]._output_axes): TASKS[task] for task in self._classifiers}
        return by_rank.get(len(output_shape(Graph(model))), TASKS[self._classifiers[0]])

    def _check(self) -> None:
        """Raise unless the state, the model and the labels fit each other and the task."""
        program = Program(self._graph)
        needed = self._needed_inputs()
        if not set(program.inputs.required) <= set(needed) <= set(program.inputs.specs):
            raise BadValueError(
                f"The task {self.task!r} gives a model the inputs {listing(needed)}, and this one "
                f"has {listing(program.inputs.specs)}."
            )
        require_fit(program, self.state, None, "The state")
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
        return type(self), (self._checkpoint, self.model, self.state, self.labels)

    def __repr__(self) -> str:
        return f"<{self.task} pipeline of {self._checkpoint.name}>"
