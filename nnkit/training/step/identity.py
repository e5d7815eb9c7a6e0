"""What tells one supervised run from another, for its checkpoints."""

import zlib
from collections.abc import Iterator, Mapping
from functools import partial
from types import FunctionType

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from nnkit.compiler.jaxprs import opened
from nnkit.compiler.state import Leaves
from nnkit.errors import BadTypeError
from nnkit.functional.arrays import is_floating
from nnkit.graph.analysis import Graph
from nnkit.graph.fingerprints import captured
from nnkit.graph.scopes import stays_in_inference
from nnkit.storage.values import Encoder
from nnkit.training.objective.supervised import Batch, Objective
from nnkit.training.placement import is_key, plain, to_host
from nnkit.training.run.identity import Identity, digest, layout
from nnkit.training.step.engine import Engine, Scoring
from nnkit.training.step.optimizers import Optimizer, OptState
from nnkit.training.step.train_state import TrainState

_CODE = "code"


def _as_data(value: object) -> object:
    """A value as JSON, or a mark if it is code."""
    encoder = Encoder()
    try:
        encoded = encoder.value(value)
    except BadTypeError:
        return _CODE
    return encoded, [digest(np.asarray(array).tolist()) for array in encoder.tensors.values()]


def _architecture(graph: Graph) -> str:
    """A digest of the wiring, and of the options that are data and not at their default."""
    records = []
    for step in graph.steps:
        defaults = step.layer.definition.signature.parameters
        options = [
            (name, _as_data(value))
            for name, value in sorted(step.layer.options.items())
            if _as_data(value) != _as_data(defaults[name].default)
        ]
        records.append([step.name, step.kind, options, [source.name for source in step.sources]])
    records += [[step.name] for step in graph.steps if stays_in_inference(step.node.scope)]
    return digest([records, sorted(graph.ties.items())])


def _methods(optimizer: object) -> list[str]:
    """The names of optax's `scale_by_...` parts, which tell Adam from Adamax where states cannot."""
    functions: set[FunctionType] = set()
    pending = [optimizer]
    while pending:
        item = pending.pop()
        if isinstance(item, tuple):
            pending.extend(item)
        elif isinstance(item, FunctionType) and item not in functions:
            functions.add(item)
            pending.extend(captured(item))
    names = {function.__qualname__.partition(".")[0] for function in functions}
    return sorted(name for name in names if name.startswith("scale_by_"))


def _equations(program: Jaxpr | ClosedJaxpr) -> Iterator[JaxprEqn]:
    for equation in opened(program).eqns:
        yield equation
        for inner in jax.tree.leaves(equation.params):
            if isinstance(inner, Jaxpr | ClosedJaxpr):
                yield from _equations(inner)


def _operations(program: ClosedJaxpr) -> str:
    """A digest of what a program does, whatever numbers it does it with."""
    names = [equation.primitive.name for equation in _equations(program)]
    return digest(sorted(name for name in names if name != "convert_element_type"))


def _arithmetic(program: ClosedJaxpr) -> str:
    """A digest of a program's operations, wiring and numbers, the same in every process."""
    places: dict[Var, int] = {}

    def value(array: Array) -> int:
        return zlib.crc32(to_host(plain(array)).tobytes())

    def operand(atom: Var | Literal) -> int:
        return (
            value(atom.val) if isinstance(atom, Literal) else places.setdefault(atom, len(places))
        )

    records: list[object] = list(map(value, program.consts))
    for equation in _equations(program):
        numbers = [item for item in jax.tree.leaves(equation.params) if type(item) in (int, float)]
        wiring = list(map(operand, [*equation.invars, *equation.outvars]))
        records.append([equation.primitive.name, numbers, wiring])
    return digest(records)


def _shapes(tree: object) -> object:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def _traced_update(optimizer: Optimizer, state: TrainState) -> ClosedJaxpr:
    def update(params: Leaves, opt_state: OptState, scale: Array) -> object:
        def loss(params: Leaves) -> Array:
            return jnp.asarray(optax.tree.norm(params, squared=True), jnp.float32)

        with jax.numpy_dtype_promotion("standard"):
            return optimizer.step(params, opt_state, params, loss(params), loss, scale)

    arguments = (state.model_state.params, state.opt_state, state.lr_scale)
    return jax.make_jaxpr(update)(*map(_shapes, arguments))


def _described(given: object) -> object:
    """A `loss=` or `metrics=` as JSON. A name and the function of that name are alike."""
    if isinstance(given, tuple | list):
        return _described(dict(enumerate(given)))
    if isinstance(given, Mapping):
        return sorted([str(key), _described(value)] for key, value in given.items())
    if isinstance(given, partial):
        options = {name: value for name, value in given.keywords.items() if name != "reduction"}
        return [_described(given.func), _described(options)] if options else _described(given.func)
    if callable(given):
        is_ours = str(getattr(given, "__module__", "")).startswith("nnkit.")
        return getattr(given, "__name__", _CODE) if is_ours else _CODE
    if hasattr(given, "tolist"):
        return _described(given.tolist())
    if isinstance(given, int | float):
        return repr(float(given))
    return given if isinstance(given, str | None) else _CODE


def _traced_scores(objective: Objective, state: TrainState, batch: Batch) -> ClosedJaxpr:
    outputs = objective.output_shapes(state.model_state, batch.x)
    trace = jax.make_jaxpr(lambda outputs, batch: objective.head_sums(outputs, outputs, batch))
    return trace(_shapes(outputs), _shapes(batch))


def identify(
    graph: Graph,
    engine: Engine,
    optimizer: object,
    scoring: Scoring,
    state: TrainState,
    batch: Batch,
) -> Identity:
    """The identity of a run that starts at `state`, and whose batches are like `batch`."""
    objective = engine.objective
    model_state = state.model_state
    required = {
        "model": digest([_architecture(graph), layout(model_state), model_state.frozen_buffers]),
        "optimizer": digest([_methods(optimizer), layout(state.opt_state)]),
        "precision": objective.program.precision,
        "logs": [head.log_name(one.name) for head in objective.heads for one in head.measures],
    }
    # What code traces to is comparable only where the same libraries traced it.
    libraries = f"JAX {jax.__version__}, optax {optax.__version__}, x64 {jax.enable_x64.value}"
    update = _traced_update(engine.stepper.optimizer, state)
    leaves = [leaf for leaf in jax.tree.leaves(state.opt_state) if not is_key(leaf)]
    scalars = [f"{float(a):.4e}" for a in leaves if not a.shape and is_floating(a.dtype)]
    expected = {
        "loss": digest(_described(scoring.loss)),
        "metrics": digest(_described(scoring.metrics or ())),
        "loss_weights": [repr(head.weight) for head in objective.heads],
        f"optimizer | {libraries}": _operations(update),
        "optimizer's initial state, such as a rate under optax.inject_hyperparams": digest(scalars),
    }
    if not all(head.loss.is_ours for head in objective.heads if head.loss):
        conditions = f"{libraries}, batch {digest(layout(batch))}"
        scores = _traced_scores(objective, state, batch)
        expected[f"loss | {conditions}"] = _arithmetic(scores)
    adjustable = {f"optimizer's rate or other options | {libraries}": _arithmetic(update)}
    return Identity(required, expected, adjustable)
