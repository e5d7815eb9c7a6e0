"""The identity of a run, by which a resume tells whether a checkpoint is its own.

A checkpoint must outlive changes to nnkit. So an identity holds only public names and what files
hold anyway: options, the kinds of layers, the paths of leaves. Whatever has passed through nnkit's
code, as a trace or a drawn weight has, is compared only with what the same nnkit made.
"""

import functools
import hashlib
import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.extend.core import ClosedJaxpr, Literal, Var

from nnkit.compiler.jaxprs import equations, refresh_constants
from nnkit.compiler.sharding import is_key, shapes_of, to_host, unwrap_key
from nnkit.compiler.state import Leaves, ModelState, all_leaves
from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import is_floating, lenient
from nnkit.graph.fingerprints import closure_values
from nnkit.graph.graph import Graph, Step
from nnkit.graph.scopes import stays_in_inference
from nnkit.storage.graphs import ValueEncoder
from nnkit.training.data.sketches import agree, sketch
from nnkit.training.data.sources import FitData, Source
from nnkit.training.objective.base import LossWeight, weight_at
from nnkit.training.optimizers import Optimizer, OptState, has_eval_params
from nnkit.training.spans import UserStep, training_key
from nnkit.training.state import State, TrainState, UserState, visible_state
from nnkit.training.step import TrainingStep
from nnkit.training.sums import EXTRA_LOGS, SCHEDULED
from nnkit.urls import Url

Record = dict[str, Any]  # JSON
_START = "state to start from"
_DRAWN = "leaves drawn from the seed"
# With another of these, the checkpoint's arrays would mean something else.
_FIXED = ("state", "step", "precision", "ema", "seed")
_WAYS_ON = 'pass resume="anyway" to go on from the checkpoint all the same, or use another folder'
_CODE = "code"


@dataclass
class Identity:
    """JSON values, by what an error calls them.

    Only the names that both runs have are compared. So a name may go on after " | " with the
    conditions under which its value is comparable, such as the version of JAX.
    """

    settings: Record  # options, which an error can show
    contents: Record  # digests of data and code
    adjustable: Record  # what may change while steps are left
    drawn: list[int] = field(default_factory=list)  # the first state's leaves that the seed gave

    def record(self) -> Record:
        drawn = {_DRAWN: [_versions(), self.drawn]}
        return self.settings | self.contents | self.adjustable | drawn

    def check_settings(self, path: Path | Url, saved: Record, anyway: bool) -> None:
        names = differences(saved, self.settings)
        fixed = [name for name in names if name in _FIXED]
        said = [
            f"another {name}"
            if name in ("model", "optimizer", "state")
            else f"{name}={saved[name]!r}, not {self.settings[name]!r}"
            for name in (fixed if anyway else names)
        ]
        if said:
            raise BadValueError(
                f"{path} is from a different run, with {'; '.join(said)}. Go back to that, "
                f"{'or use another folder' if fixed else _WAYS_ON}."
            )

    def check_contents(self, path: Path | Url, saved: Record, restored: State) -> None:
        names = differences(saved, self.contents)
        if _START in names and self._has_fair_start(saved, restored):
            names.remove(_START)
        if names:
            raise other_run(path, names)

    def _has_fair_start(self, saved: Record, restored: State) -> bool:
        """Whether it starts from the checkpoint itself, or differs only by newer initializers."""
        start = self.contents[_START]
        versions, drawn = saved.get(_DRAWN, [None, []])
        redrawn = set() if versions == _versions() else set(drawn) & set(self.drawn)
        pairs = enumerate(zip(saved[_START], start, strict=False))
        is_same = all(index in redrawn or agree(*pair) for index, pair in pairs)
        return is_same or agree(sketch(visible_state(restored)), start)


def differences(saved: Record, given: Record) -> list[str]:
    names = [name for name in given if name in saved and not agree(saved[name], given[name])]
    return list(dict.fromkeys(name.partition(" | ")[0] for name in names))


def other_run(path: Path | Url, names: list[str]) -> BadValueError:
    return BadValueError(
        f"{path} is from a run that differs in its {', and its '.join(names)}. Go back to that, "
        f"{_WAYS_ON}."
    )


def loop_identity(step: UserStep, data: Source, start: UserState) -> Identity:
    batch, key = data.first_batch(), training_key(data.batching.seed)
    logs = sorted(step.sum_shapes(start, batch, key))
    program = _trace(step.unsharded, start, batch, key)
    conditions = f"{_versions()}, batch {digest(_layout(batch))}"
    settings = {"step": "a function", "state": digest(_layout(start.tree)), "logs": logs}
    return Identity(
        settings | data.settings() | {"seed": data.batching.seed},
        _of_data(start, data) | {f"step | {conditions}": _operations(program)},
        {f"step's rate or other numbers | {conditions}": _arithmetic(program)},
    )


def fit_identity(
    step: TrainingStep, sources: FitData, given: ModelState | None, start: TrainState
) -> Identity:
    """That of a run from `start`, which was made of the `given` state."""
    data, validation, validation_fraction = sources
    objective, options = step.objective, step.objective.options
    weights = start.model_state
    sums = step.sum_shapes(start, data.first_batch(), start.key)
    logs, head_weights = objective.identity(sums)
    architecture = _architecture(objective.program.written)
    settings = {
        "model": digest([architecture, _layout(weights), weights.frozen_buffers]),
        "optimizer": digest([_optax_parts(step.options.optimizer), _layout(start.opt_state)]),
        "precision": objective.program.precision,
        "logs": logs,
        "step": None,  # which `nk.loop` has
        "objective": None if options.objective is None else "a function",
        "transform": None if options.transform is None else "a function",
        "ema": step.options.ema,
        "further logs": sorted(sums.get(EXTRA_LOGS, ())) or None,
        "scheduled loss_weights": sorted(sums.get(SCHEDULED, ())) or None,
        "accumulate": data.batching.accumulate,
        "validation": validation is not None,
        "validation fraction": validation_fraction,
        **data.settings(),
        "seed": data.batching.seed,
    }

    def described(weight: LossWeight) -> str:
        return _CODE if callable(weight) else repr(weight)

    layer_weights = sorted(f"{name}={described(a)}" for name, a in objective.layer_weights.items())
    leaves = [leaf for leaf in jax.tree.leaves(start.opt_state) if not is_key(leaf)]
    scalars = [f"{float(a):.4e}" for a in leaves if not a.shape and is_floating(a.dtype)]
    update = _trace_optimizer(step.optimizer, start)
    # nnkit wraps lookahead, which is among these.
    optax_versions = _versions() if has_eval_params(start.opt_state) else _library_versions()
    metadata = weights._metadata
    contents = _of_data(start, data) | {
        "loss": digest(_describe(options.loss)),
        "outputs": digest([metadata.outputs, [rank for _, (rank, _) in metadata.heads]]),
        "metrics": digest(_describe(options.metrics or ())),
        "loss_weights": [*map(described, head_weights), *layer_weights],
        f"optimizer | {optax_versions}": _operations(update),
        "optimizer's initial state, such as a rate under optax.inject_hyperparams": digest(scalars),
    }
    for name, weight in objective.loss_weights.items():
        if callable(weight):
            program = _trace(partial(weight_at, str(name), weight), start.step)
            contents[f"loss_weights | {name}, {_versions()}"] = _arithmetic(program)
    batch = data.format.cast(data.example)
    for name, call in objective.user_code(weights, batch, start.key, start.step).items():
        conditions = f"{_versions()}, batch {digest(_layout(batch))}"
        contents[f"{name} | {conditions}"] = _arithmetic(_trace(*call))
    if validation is not None:
        contents |= validation.sketches("validation data")
    adjustable = {f"optimizer's rate or other options | {optax_versions}": _arithmetic(update)}
    known = {} if given is None else all_leaves(given)
    drawn = [
        n for n, (path, *_) in enumerate(_layout(weights)) if path.partition("/")[2] not in known
    ]
    return Identity(settings, contents, adjustable, drawn)


def _of_data(start: State, data: Source) -> Record:
    contents = {_START: sketch(visible_state(start)), **data.sketches("data")}
    for place, names in data.format.columns.items():
        contents[f"columns of {place}"] = digest(list(map(str, names)))
    return contents


# Digests of options


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _layout(tree: object) -> list[tuple[str, tuple[int, ...], str]]:
    """The path, shape and dtype of each leaf."""
    return [
        (jax.tree_util.keystr(path, simple=True, separator="/"), leaf.shape, str(leaf.dtype))
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]


def _as_data(value: object) -> object:
    """A value as JSON, or a mark if it is code."""
    encoder = ValueEncoder()
    try:
        encoded = encoder.value(value)
    except BadTypeError:
        return _CODE
    return encoded, [digest(np.asarray(array).tolist()) for array in encoder.tensors.values()]


def _architecture(graph: Graph) -> str:
    """A digest of the wiring, and of the options that are data and not at their default."""
    records = []
    names: dict[Step, str] = {}
    for step in graph.steps:
        names[step] = names[step.sources[0]] if step.traits.only_casts else step.name
        if step.traits.only_casts:
            continue
        defaults = step.layer.definition.signature.parameters
        options = [
            (name, _as_data(value))
            for name, value in sorted(step.layer.options.items())
            if _as_data(value) != _as_data(defaults[name].default)
        ]
        records.append([step.name, step.kind, options, [names[source] for source in step.sources]])
    records += [
        [step.name]
        for step in graph.steps
        if stays_in_inference(step.node.scope) and not step.traits.only_casts
    ]
    return digest([records, sorted(graph.ties.items())])


def _optax_parts(optimizer: object) -> list[str]:
    """The names of optax's `scale_by_...` parts, which tell Adam from Adamax where states cannot."""
    functions: set[FunctionType] = set()
    pending = [optimizer]
    while pending:
        item = pending.pop()
        if isinstance(item, tuple):
            pending.extend(item)
        elif isinstance(item, FunctionType) and item not in functions:
            functions.add(item)
            pending.extend(closure_values(item))
    names = {function.__qualname__.partition(".")[0] for function in functions}
    return sorted(name for name in names if name.startswith("scale_by_"))


def _describe(given: object) -> object:
    """A `loss=` or `metrics=` as JSON. A name and the function of that name are alike."""
    if isinstance(given, tuple | list):
        return _describe(dict(enumerate(given)))
    if isinstance(given, Mapping):
        return sorted([str(key), _describe(value)] for key, value in given.items())
    if isinstance(given, partial):
        options = {name: value for name, value in given.keywords.items() if name != "reduction"}
        return [_describe(given.func), _describe(options)] if options else _describe(given.func)
    if callable(given):
        is_built_in = str(getattr(given, "__module__", "")).startswith("nnkit.")
        return getattr(given, "__name__", _CODE) if is_built_in else _CODE
    if hasattr(given, "tolist"):
        return _describe(given.tolist())
    if isinstance(given, int | float):
        return repr(float(given))
    return given if isinstance(given, str | None) else _CODE


# Digests of traced code


def _library_versions() -> str:
    return f"JAX {jax.__version__}, optax {optax.__version__}, x64 {jax.enable_x64.value}"


@functools.cache
def _nnkit_checksum() -> int:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return zlib.crc32(b"".join(file.read_bytes() for file in files))


def _versions() -> str:
    """All that code which calls nnkit's layers or losses traces through."""
    return f"{_library_versions()}, nnkit {_nnkit_checksum():08x}"


def _trace(function: Callable[..., object], *arguments: object) -> ClosedJaxpr:
    program = jax.make_jaxpr(function)(*shapes_of(arguments))
    refresh_constants(program)
    return program


def _trace_optimizer(optimizer: Optimizer, state: TrainState) -> ClosedJaxpr:
    """optax's update, without the code of nnkit's step. Checkpoints hold its digests: keep it so."""

    def loss(params: Leaves) -> Array:
        return jnp.asarray(optax.tree.norm(params, squared=True), jnp.float32)

    @lenient()
    def update(params: Leaves, opt_state: OptState, scale: Array) -> object:
        updates, opt_state = optimizer.updates(params, opt_state, params, loss(params), loss)
        return optax.apply_updates(params, jax.tree.map(lambda a: a * scale, updates)), opt_state

    return _trace(update, state.model_state.params, state.opt_state, state.lr_scale)


def _operations(program: ClosedJaxpr) -> str:
    """A digest of what a program does, whatever numbers it does it with."""
    names = [equation.primitive.name for equation in equations(program)]
    return digest(sorted(name for name in names if name != "convert_element_type"))


def _arithmetic(program: ClosedJaxpr) -> str:
    """A digest of a program's operations, wiring and numbers, the same in every process."""
    places: dict[Var, int] = {}

    def value(array: Array) -> int:
        return zlib.crc32(to_host(unwrap_key(array)).tobytes())

    def operand(atom: Var | Literal) -> int:
        if isinstance(atom, Literal):
            return value(atom.val)
        return places.setdefault(atom, len(places))

    records: list[object] = list(map(value, program.consts))
    for equation in equations(program):
        numbers = [item for item in jax.tree.leaves(equation.params) if type(item) in (int, float)]
        wiring = list(map(operand, [*equation.invars, *equation.outvars]))
        records.append([equation.primitive.name, numbers, wiring])
    return digest(records)
