"""A `TrainState` as a checkpoint's tensors. The model's part is that of a weights file."""

from dataclasses import replace

from jax import Array

from nnkit.compiler.state import Leaves, ModelState, flat, nested
from nnkit.storage.states import state_from, state_parts
from nnkit.storage.values import EXTRA
from nnkit.training.run.tasks import Record, Tensors, numbered, unnumbered
from nnkit.training.step.averaging import averages_of
from nnkit.training.step.train_state import TrainState

# A checkpoint's weights are those to evaluate. Others that differ have these in their names.
_TRAINED = f"{EXTRA}trained/"
_BESIDE_MODEL = ("step", "key", "lr_scale", "loss_scale", "opt_state")


def _beside_model(state: TrainState) -> tuple[object, ...]:
    return tuple(getattr(state, name) for name in _BESIDE_MODEL)


def _changing(state: ModelState) -> dict[str, Array]:
    return flat(state.params) | flat(state.buffers)


def _trained(state: ModelState, tensors: Tensors) -> ModelState:
    def stored(leaves: Leaves) -> Leaves:
        return nested((path, tensors.get(_TRAINED + path, a)) for path, a in flat(leaves).items())

    return state.replace(params=stored(state.params), buffers=stored(state.buffers))


def pack(state: TrainState, evaluated: ModelState) -> tuple[Tensors, Record]:
    tensors, record = state_parts(evaluated)
    trained = _changing(state.model_state)
    averages = {} if state._averages is None else _changing(state._averages)
    if evaluated is not state.model_state:
        differing = averages or flat(state.model_state.params)
        tensors |= {_TRAINED + path: trained[path] for path in differing}
    return tensors | numbered(_beside_model(state)), {"state": record}


def unpack(tensors: Tensors, description: Record, fresh: TrainState) -> TrainState:
    stored = state_from(tensors, description["state"])
    start = fresh.model_state
    evaluated = replace(stored, frozen_buffers=start.frozen_buffers, _metadata=start._metadata)
    fields = dict(zip(_BESIDE_MODEL, unnumbered(tensors, _beside_model(fresh)), strict=True))
    if fresh._averages is not None:
        fields["_averages"] = averages_of(evaluated)
    return TrainState(model_state=_trained(evaluated, tensors), **fields)  # type: ignore[arg-type]
