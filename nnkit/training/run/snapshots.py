"""All that a run has reached, and how that is written as tensors and JSON."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Generic, NamedTuple, cast

import jax

from nnkit.callbacks.protocol import History, Logs, Memory
from nnkit.compiler.host import put
from nnkit.compiler.state import ModelState
from nnkit.errors import BadTypeError, BadValueError
from nnkit.storage.migrations import CHECKPOINT_FORMAT
from nnkit.storage.states import state_from, state_parts
from nnkit.storage.values import Decoder, Encoder
from nnkit.training.data.blocks import Position
from nnkit.training.data.cursors import Cursor
from nnkit.training.data.formats import BatchT
from nnkit.training.placement import like, to_host
from nnkit.training.run import history
from nnkit.training.run.memories import Label, places_before
from nnkit.training.run.steps import StateT
from nnkit.training.run.tasks import Record, Task, Tensors, numbered, unnumbered
from nnkit.training.run.totals import Totals


class Stop(IntEnum):
    NO = 0
    FOR_NOW = 1  # by a built-in callback, which decides anew on a resume
    FOR_GOOD = 2
    UNKNOWN = 3  # in a checkpoint of release 1, which does not say by whom


class Due(NamedTuple):
    """A hook that all callbacks but those in the places `done` have yet to get."""

    hook: str
    epoch: int
    logs: Logs
    done: tuple[int, ...] = ()


@dataclass
class Snapshot(Generic[StateT]):
    state: StateT
    memories: list[Memory]  # one for each callback
    step: int = 0
    position: Position = field(default_factory=Position)
    totals: Totals | None = None  # of the present epoch
    history: History = field(default_factory=dict)
    stop: Stop = Stop.NO
    due: Due | None = None


def _is_like(value: object, tree: object) -> bool:
    if len({jax.tree.structure(value), jax.tree.structure(tree)}) > 1:
        return False
    pairs = zip(jax.tree.leaves(value), jax.tree.leaves(tree), strict=True)
    return all(isinstance(a, jax.Array) and a.dtype == b.dtype for a, b in pairs)


def _encoded(encoder: Encoder, memory: Memory, shown: object) -> Record:
    """A pytree like the state that callbacks are `shown` is kept as its leaves."""
    record = {}
    for name, value in memory.items():
        try:
            if isinstance(value, ModelState):
                record[name] = {"model_state": encoder.value(state_parts(value))}
            elif _is_like(value, shown):
                record[name] = {"leaves": encoder.value(numbered(value))}
            else:
                record[name] = {"value": encoder.value(value)}
        except BadTypeError as error:
            raise BadValueError(
                f"A checkpoint cannot keep a callback's memory[{name!r}]: {error}."
            ) from None
    return record


def _decoded(decoder: Decoder, record: Record, shown: object) -> Memory:
    memory = {}
    for name, entry in record.items():
        if "value" in entry:
            memory[name] = decoder.value(entry["value"])
        elif "leaves" in entry:
            memory[name] = unnumbered(jax.device_put(decoder.value(entry["leaves"])), shown)
        else:
            memory[name] = state_from(*decoder.value(entry["model_state"]))
    return memory


def encoded_cursor(encoder: Encoder, cursor: Cursor | None) -> object:
    try:
        return cursor and encoder.value(cursor.record())
    except BadTypeError as error:
        raise BadValueError(
            f"A checkpoint cannot keep the state of the data: {error}. Have its state_dict give "
            "numbers, strings, arrays, and lists and dicts of them."
        ) from None


def pack(
    task: Task[StateT, BatchT], snapshot: Snapshot[StateT], labels: list[Label]
) -> tuple[Tensors, Record]:
    """The tensors and the description of a checkpoint."""
    tensors, description = task.pack(snapshot.state)
    encoder = Encoder("progress")
    shown = task.shown(snapshot.state)
    position = snapshot.position
    totals = snapshot.totals and jax.tree.map(to_host, tuple(snapshot.totals))
    columns = {name: history.stacked(column) for name, column in snapshot.history.items()}
    due = snapshot.due and tuple(snapshot.due._replace(logs=history.figures(snapshot.due.logs)))
    run = {
        "format": CHECKPOINT_FORMAT,
        "callbacks": labels,
        "step": snapshot.step,
        "position": [position.epoch, position.step, encoded_cursor(encoder, position.cursor)],
        "totals": encoder.value(totals),
        "columns": encoder.value(columns),
        "stop": int(snapshot.stop),
        "due": encoder.value(due),
        "memories": [_encoded(encoder, memory, shown) for memory in snapshot.memories],
    }
    return cast(Tensors, tensors | encoder.tensors), description | {"run": run}


def unpack(
    task: Task[StateT, BatchT],
    tensors: Tensors,
    description: Record,
    fresh: StateT,
    labels: list[Label],
) -> Snapshot[StateT]:
    """The inverse of `pack`, with every array placed like its counterpart in `fresh`.

    `labels` are those of the callbacks that the run has now.
    """
    templates = task.pack(fresh)[0]
    placed = {name: like(old, tensors[name]) for name, old in templates.items() if name in tensors}
    run = description["run"]
    shown = task.shown(fresh)
    decoder = Decoder(tensors)
    totals = decoder.value(run["totals"])
    columns = decoder.value(run["columns"])
    places = places_before(run["callbacks"], labels)
    memories: list[Record] = [
        run["memories"][places[at]] if at in places else {} for at in range(len(labels))
    ]
    if due := run["due"] and Due(*decoder.value(run["due"])):
        due = due._replace(done=tuple(new for new, old in places.items() if old in due.done))
    epoch, step, cursor = decoder.value(run["position"])
    return Snapshot(
        state=task.unpack(placed, description, fresh),
        memories=[_decoded(decoder, record, shown) for record in memories],
        step=run["step"],
        position=Position(epoch, step, cursor and Cursor(**cursor)),
        totals=totals and put(Totals(*totals), task.placement.replicated),
        history={name: history.unstacked(column) for name, column in columns.items()},
        stop=Stop(run["stop"]),
        due=due,
    )
