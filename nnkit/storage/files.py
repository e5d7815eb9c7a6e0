"""`save` and `load` for whole models; `save_weights` and `load_weights` for states and pytrees."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, overload

import jax
import numpy as np

from nnkit.compiler.initialization import check_fit, require_fit
from nnkit.compiler.metadata import StateMetadata, check_weights_match, order_dependent_layers
from nnkit.compiler.programs import Program
from nnkit.compiler.sharding import Placement, Sharding
from nnkit.compiler.state import ModelState, all_leaves, check_state, layers_of, with_metadata
from nnkit.errors import BadFileError, BadValueError, NNKitError
from nnkit.graph.graph import Graph
from nnkit.graph.nodes import Model, Node
from nnkit.paths import StrPath, location
from nnkit.storage import container, migrations, sharded
from nnkit.storage.container import EXTRA, Destination
from nnkit.storage.graphs import (
    ValueDecoder,
    ValueEncoder,
    decode_graph,
    encode_graph,
    saved_outputs,
)
from nnkit.storage.trees import (
    check_leaves,
    decode_state,
    decode_tree,
    encode_state,
    encode_tree,
    mismatches,
    named_leaves,
)
from nnkit.urls import Url


@contextmanager
def description_errors(path: StrPath | Url) -> Iterator[None]:
    """Turn whatever goes wrong while a file's description is decoded into a `BadFileError`."""
    path = location(path)
    try:
        yield
    except NNKitError as error:
        raise BadFileError(f"Cannot load {path}. {error}") from error
    except Exception as error:
        raise BadFileError(
            f"Cannot load {path}. Its description is malformed: {error!r}"
        ) from error


def read(path: Path | Url, destination: Destination) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors and description of any file, with the tensors that Orbax holds for it."""
    tensors, description = container.read(path, destination)
    if "orbax" in description:
        tensors |= sharded.read(path, description["orbax"], destination)
    return tensors, description


def _is_leaf(name: str) -> bool:
    return not name.startswith(EXTRA)


def save(path: StrPath | Url, model: Model, state: ModelState) -> None:
    """Write a model's architecture and state to one safetensors file, atomically.

    >>> model = nk.input("x", (None, 4)) >> nk.dense(2)
    >>> nk.save("model.safetensors", model, nk.build(model)[0](0))
    >>> loaded, state = nk.load("model.safetensors")
    >>> loaded == model
    True
    """
    graph = Graph(model)
    encoder = ValueEncoder()
    tensors, record = encode_state(with_metadata(check_state(state), graph))
    description = {"state": record, "graph": encode_graph(graph, encoder)}
    check_fit(Program(graph), state)
    container.write(path, tensors | encoder.tensors, description)


def load(path: StrPath, *, sharding: Sharding = None) -> tuple[Model, ModelState]:
    """Read what `save` wrote. Custom layers must have been imported; nothing else is run.

    With `sharding`, as in `fit`, each leaf goes to its devices as it is read.
    """
    file, placement = location(path), Placement.for_loading(sharding)
    leaves = Destination(
        lambda name, shape: placement.of_leaf(name, shape) if _is_leaf(name) else None
    )
    tensors, description = read(file, leaves)
    if "graph" not in description:
        raise BadFileError(f"{file} holds only weights. Build the model, and use nk.load_weights.")
    with description_errors(file):
        model = decode_graph(description["graph"], ValueDecoder(tensors))
        state = with_metadata(decode_state(tensors, description["state"]), Graph(model))
    placement.check_rules(list(all_leaves(state)))
    return model, state


def save_weights(path: StrPath | Url, state: object) -> None:
    """Write a model's state, or any pytree of arrays and keys, to one safetensors file, atomically."""
    container.write(path, *encode_tree(state))


def _read_tree(path: Path | Url, example: object, placement: Placement) -> object:
    check_leaves(example)
    wanted = named_leaves(example)
    placement.check_rules(list(wanted))

    def sharding(name: str, shape: tuple[int, ...]) -> jax.sharding.Sharding | None:
        leaf = wanted.get(name)
        if leaf is None or np.shape(leaf) != shape:  # a key, or an error to come
            return None
        if placement.mesh is not None:
            return placement.of_leaf(name, shape)
        return getattr(leaf, "sharding", None) if getattr(leaf, "committed", True) else None

    tensors, description = read(path, Destination(sharding, _is_leaf))
    with description_errors(path):
        problems = mismatches(tensors, description, example)
    if problems:
        raise BadValueError(f"{path} does not fit this example:\n  " + "\n  ".join(problems))
    return decode_tree(tensors, description, example)


@overload
def load_weights(
    path: StrPath, model: Node, *, x: Any = None, sharding: Sharding = None
) -> ModelState: ...
@overload
def load_weights(
    path: StrPath, model: object, *, x: Any = None, sharding: Sharding = None
) -> Any: ...
def load_weights(path: StrPath, model: Any, *, x: Any = None, sharding: Sharding = None) -> Any:
    """Read the state in a file of `save_weights` or `save`, or in a checkpoint, for `model`.

    One error lists every missing, extra or misshapen leaf. `x` is an example input, for a model
    whose declared shapes do not settle those of its weights. For a pytree, `model` is an example
    of it, whose leaves may be `jax.ShapeDtypeStruct`s. Each leaf goes to its devices as it is read:
    by `sharding`, as in `fit`, or else by the sharding of the example's leaf.

    >>> nk.save_weights("tree.safetensors", {"count": jnp.int32(7), "key": jax.random.key(1)})
    >>> example = {"count": jnp.int32(0), "key": jax.random.key(0)}
    >>> int(nk.load_weights("tree.safetensors", example)["count"])
    7
    """
    file, placement = location(path), Placement.for_loading(sharding)
    if not any(isinstance(leaf, Node) for leaf in jax.tree.leaves(model)):
        return _read_tree(file, model, placement)
    graph = Graph(model)
    program = Program(graph)
    state, description = read_state(file, placement)
    placement.check_rules(list(all_leaves(state)))
    state = migrations.weights(state, graph)
    require_fit(program, state, x, file)
    metadata, layers = state._metadata, layers_of(state)
    if "graph" in description:
        # A name may depend on the order of the outputs in this model, and not in the saved one.
        with description_errors(file):
            served = saved_outputs(description["graph"])
        doubtful = order_dependent_layers(graph, layers).keys() & served.keys()
        metadata |= StateMetadata.of(outputs={layer: served[layer] for layer in doubtful})
    check_weights_match(metadata, graph, layers)
    return with_metadata(state, graph)


def write_state(path: StrPath, state: ModelState, **entries: object) -> None:
    """Write a state, with further `entries` of plain JSON in the file's description."""
    tensors, record = encode_state(state)
    container.write(path, tensors, {**entries, "state": record})


def read_state(
    path: Path | Url, placement: Placement | None = None
) -> tuple[ModelState, dict[str, Any]]:
    """The state in any file of nnkit's, and the file's description."""
    tensors, description = read(path, Destination((placement or Placement()).of_leaf, _is_leaf))
    if "tree" in description:
        raise BadFileError(
            f"{path} holds a pytree, not a model's state. Give load_weights an example of that tree."
        )
    with description_errors(path):
        return decode_state(tensors, description["state"]), description
