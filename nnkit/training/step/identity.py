"""What tells one run of `fit` from another, for its checkpoints."""

from collections.abc import Mapping
from functools import partial
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.extend.core import ClosedJaxpr

from nnkit.compiler.passes import on_cpu
from nnkit.compiler.state import Leaves, ModelState
from nnkit.errors import BadTypeError
from nnkit.functional.arrays import is_floating
from nnkit.graph.analysis import Graph, Step
from nnkit.graph.fingerprints import captured
from nnkit.graph.scopes import stays_in_inference
from nnkit.storage.values import Encoder
from nnkit.training.objective.base import (
    ADDED,
    FIGURES,
    SCHEDULED,
    Moment,
    Objective,
    Scoring,
    Sums,
)
from nnkit.training.objective.batches import Batch, Given
from nnkit.training.objective.loss_weights import LossWeight, weight_at
from nnkit.training.objective.supervised import SupervisedObjective
from nnkit.training.placement import is_key
from nnkit.training.run.identity import Identity, digest, layout
from nnkit.training.run.traces import arithmetic, libraries, libraries_and_nnkit, operations, traced
from nnkit.training.step.engine import Engine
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


def _traced_update(optimizer: Optimizer, state: TrainState) -> ClosedJaxpr:
    def update(params: Leaves, opt_state: OptState, scale: Array) -> object:
        def loss(params: Leaves) -> Array:
            return jnp.asarray(optax.tree.norm(params, squared=True), jnp.float32)

        with jax.numpy_dtype_promotion("standard"):
            return optimizer.step(params, opt_state, params, loss(params), loss, scale)

    return traced(update, state.model_state.params, state.opt_state, state.lr_scale)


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


def _weight(weight: LossWeight) -> str:
    return _CODE if callable(weight) else repr(weight)


def _loss_weights(objective: Objective[Any], step: Array) -> dict[str, object]:
    weights = objective.weights
    heads = objective.heads if isinstance(objective, SupervisedObjective) else []
    of_heads = [_weight(weights.of_outputs.get(head.key, 1.0)) for head in heads]
    of_layers = sorted(f"{name}={_weight(weight)}" for name, weight in weights.of_layers.items())
    described: dict[str, object] = {"loss_weights": of_heads + of_layers}
    for name, schedule in weights.scheduled.items():
        program = traced(partial(weight_at, str(name), schedule), step)
        described[f"loss_weights | {name}, {libraries_and_nnkit()}"] = arithmetic(program)
    return described


def _of_losses(
    objective: SupervisedObjective, state: ModelState, batch: Batch
) -> dict[str, object]:
    if all(head.loss.is_ours for head in objective.heads if head.loss):
        return {}
    outputs = objective.output_shapes(state, batch.x)
    scores = traced(lambda y, batch: objective.head_sums(y, y, batch), outputs, batch)
    return {f"loss | {libraries_and_nnkit()}, batch {digest(layout(batch))}": arithmetic(scores)}


def _of_objective(
    objective: Objective[Given], state: TrainState, batch: Given
) -> dict[str, object]:
    def sums(model_state: ModelState, batch: Given, key: Array, step: Array) -> object:
        return objective.run(model_state, batch, Moment(True, key, step)).sums

    program = traced(sums, state.model_state, batch, state.key, state.step)
    rewritten = objective.program.optimize and on_cpu()
    conditions = f"{libraries_and_nnkit()}, batch {digest(layout(batch))}, rewritten {rewritten}"
    return {f"objective or transform | {conditions}": arithmetic(program)}


def _of_functions(engine: Engine, state: TrainState, batch: Any) -> dict[str, object]:
    """What the user's loss, objective and transform do with such a batch."""
    objective = engine.objective
    if not isinstance(objective, SupervisedObjective):
        return _of_objective(objective, state, batch)
    described = {}
    if engine.transformer is not None:
        program = traced(engine.transformer.one, batch, state.key)
        described[f"transform | {libraries_and_nnkit()}, batch {digest(layout(batch))}"] = (
            arithmetic(program)
        )
        batch = jax.eval_shape(engine.transformer.one, batch, state.key)
    return described | _of_losses(objective, state.model_state, batch)


def identify(
    graph: Graph,
    engine: Engine,
    optimizer: object,
    scoring: Scoring,
    state: TrainState,
    batch: Any,
    sums: Sums,
) -> Identity:
    """The identity of a run that starts at `state`, and whose batches and sums are like these."""
    objective = engine.objective
    model_state = state.model_state
    if isinstance(objective, SupervisedObjective):
        logs = [head.log_name(one.name) for head in objective.heads for one in head.measures]
    else:
        logs = sorted(sums[ADDED])
    settings = {
        "model": digest([_architecture(graph), layout(model_state), model_state.frozen_buffers]),
        "optimizer": digest([_methods(optimizer), layout(state.opt_state)]),
        "precision": objective.program.precision,
        "logs": logs,
        "step": None,  # which `nk.loop` has
        "objective": None if scoring.objective is None else "a function",
        "transform": None if scoring.transform is None else "a function",
        "ema": engine.stepper.ema,
        "further logs": sorted(sums.get(FIGURES, ())) or None,
        "scheduled loss_weights": sorted(sums.get(SCHEDULED, ())) or None,
    }
    update = _traced_update(engine.stepper.optimizer, state)
    leaves = [leaf for leaf in jax.tree.leaves(state.opt_state) if not is_key(leaf)]
    scalars = [f"{float(a):.4e}" for a in leaves if not a.shape and is_floating(a.dtype)]
    metadata = model_state._metadata
    contents = {
        "loss": digest(_described(scoring.loss)),
        "outputs": digest([metadata.outputs, [rank for _, (rank, _) in metadata.heads]]),
        "metrics": digest(_described(scoring.metrics or ())),
        **_loss_weights(objective, state.step),
        f"optimizer | {libraries()}": operations(update),
        "optimizer's initial state, such as a rate under optax.inject_hyperparams": digest(scalars),
        **_of_functions(engine, state, batch),
    }
    adjustable = {f"optimizer's rate or other options | {libraries()}": arithmetic(update)}
    return Identity(settings, contents, adjustable)
