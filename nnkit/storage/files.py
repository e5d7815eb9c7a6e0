"""Saving and loading models and weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax import Array

from nnkit.compiler.initialization import check_fit, check_names, require_fit
from nnkit.compiler.programs import Program
from nnkit.compiler.state import GROUPS, ModelState, all_leaves, check_state, from_leaves
from nnkit.errors import BadFileError, BadValueError, NNKitError
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model
from nnkit.paths import StrPath
from nnkit.storage import container, graphs
from nnkit.storage.values import EXTRA, Decoder, Encoder


def state_parts(state: ModelState) -> tuple[dict[str, Array], dict[str, list[str]]]:
    """A state's tensors by path, and its entry in a file's description."""
    leaves = all_leaves(check_state(state))
    if reserved := [path for path in leaves if path.startswith(EXTRA)]:
        raise BadValueError(
            f"Cannot save {reserved[0]!r}: names that start with {EXTRA} are reserved."
        )
    tensors = {}
    record: dict[str, list[str]] = {group: [] for group in GROUPS}
    for path, (group, leaf) in leaves.items():
        tensors[path] = leaf
        record[group].append(path)
    record["frozen_buffers"] = list(state.frozen_buffers)
    return tensors, record


def _on_device(array: Array | np.ndarray) -> Array | np.ndarray:
    """A 64-bit leaf stays with NumPy where JAX is not set to hold it, so that nothing is lost."""
    if isinstance(array, np.ndarray) and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return jax.device_put(array, may_alias=True)
    return array


def state_from(
    tensors: Mapping[str, Array | np.ndarray], record: Mapping[str, list[str]]
) -> ModelState:
    """The inverse of `state_parts`."""
    leaves: dict[str, Any] = {}
    for group in GROUPS:
        for path in record[group]:
            leaves[path] = (group, _on_device(tensors[path]))
    return from_leaves(leaves, record["frozen_buffers"])


@contextmanager
def decoding(path: StrPath) -> Iterator[None]:
    """Blame the file for whatever goes wrong while its description is read."""
    try:
        yield
    except NNKitError as error:
        raise BadFileError(f"Cannot load {path}. {error}") from error
    except Exception as error:
        raise BadFileError(
            f"Cannot load {path}. Its description is malformed: {error!r}"
        ) from error


def save(path: StrPath, model: Model, state: ModelState) -> None:
    """Write a model's architecture and state to one safetensors file, atomically.

    >>> model = nk.input("x", (None, 4)) >> nk.dense(2)
    >>> nk.save("model.safetensors", model, nk.build(model)[0](0))
    >>> loaded, state = nk.load("model.safetensors")
    >>> loaded == model
    True
    """
    graph = Graph(model)
    encoder = Encoder()
    tensors, record = state_parts(state)
    description = {"state": record, "graph": graphs.encode(graph, encoder)}
    check_fit(Program(graph), state)
    container.write(path, tensors | encoder.tensors, description)


def load(path: StrPath) -> tuple[Model, ModelState]:
    """Read what `save` wrote. Custom layers must have been imported; nothing else is run."""
    tensors, description = container.read(path)
    if "graph" not in description:
        raise BadFileError(f"{path} holds only weights. Build the model, and use nk.load_weights.")
    with decoding(path):
        model = graphs.decode(description["graph"], Decoder(tensors))
        return model, state_from(tensors, description["state"])


def save_weights(path: StrPath, state: ModelState) -> None:
    """Write a state, with its frozen marks, to one safetensors file, atomically."""
    write_state(path, state)


def load_weights(path: StrPath, model: Model, *, x: Any = None) -> ModelState:
    """Read the state in a file of `save_weights` or `save`, or in a checkpoint, for `model`.

    One error lists every missing, extra or misshapen leaf. `x` is an example input, for a model
    whose declared shapes do not settle those of its weights.
    """
    program = Program(Graph(model))
    state, description = read_state(path)
    require_fit(program, state, x, path)
    with decoding(path):
        known = "graph" in description and graphs.has_outputs_of(
            description["graph"], program.graph
        )
    if not known:
        check_names(program, state)
    return state


def write_state(path: StrPath, state: ModelState, **entries: object) -> None:
    """Write a state, with further `entries` of plain JSON in the file's description."""
    tensors, record = state_parts(state)
    container.write(path, tensors, {**entries, "state": record})


def read_state(path: StrPath) -> tuple[ModelState, dict[str, Any]]:
    """The state in any file of nnkit's, and the file's description."""
    tensors, description = container.read(path)
    with decoding(path):
        return state_from(tensors, description["state"]), description
