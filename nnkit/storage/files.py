"""Saving and loading models and weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, overload

import jax

from nnkit.compiler.initialization import check_fit, require_fit
from nnkit.compiler.metadata import Metadata, check_made_for, outputs_fed
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState, check_metadata, check_state, layers_of, with_metadata
from nnkit.errors import BadFileError, BadValueError, NNKitError
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model, Node
from nnkit.paths import StrPath
from nnkit.storage import container, graphs, migrations, trees
from nnkit.storage.states import state_from, state_parts
from nnkit.storage.values import Decoder, Encoder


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
    tensors, record = state_parts(with_metadata(check_state(state), graph))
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
        return model, with_metadata(state_from(tensors, description["state"]), Graph(model))


def save_weights(path: StrPath, state: object) -> None:
    """Write a model's state, or any pytree of arrays and keys, to one safetensors file, atomically."""
    container.write(path, *trees.parts(state))


def _read_tree(path: StrPath, example: object) -> object:
    trees.check_leaves(example)
    tensors, description = container.read(path)
    with decoding(path):
        problems = trees.mismatches(tensors, description, example)
    if problems:
        raise BadValueError(f"{path} does not fit this example:\n  " + "\n  ".join(problems))
    return trees.tree_from(tensors, description, example)


@overload
def load_weights(path: StrPath, model: Node, *, x: Any = None) -> ModelState: ...
@overload
def load_weights(path: StrPath, model: object, *, x: Any = None) -> Any: ...
def load_weights(path: StrPath, model: Any, *, x: Any = None) -> Any:
    """Read the state in a file of `save_weights` or `save`, or in a checkpoint, for `model`.

    One error lists every missing, extra or misshapen leaf. `x` is an example input, for a model
    whose declared shapes do not settle those of its weights. For a pytree, `model` is an example
    of it, whose leaves may be `jax.ShapeDtypeStruct`s.

    >>> nk.save_weights("tree.safetensors", {"count": jnp.int32(7), "key": jax.random.key(1)})
    >>> example = {"count": jnp.int32(0), "key": jax.random.key(0)}
    >>> int(nk.load_weights("tree.safetensors", example)["count"])
    7
    """
    if not any(isinstance(leaf, Node) for leaf in jax.tree.leaves(model)):
        return _read_tree(path, model)
    program = Program(Graph(model))
    state, description = read_state(path)
    state = migrations.weights(state, program.graph)
    require_fit(program, state, x, path)
    if "graph" in description:
        with decoding(path):
            fed = graphs.saved_outputs(description["graph"])
        doubtful = outputs_fed(program.graph, layers_of(state)).keys() & fed.keys()
        known = Metadata.of(outputs={layer: fed[layer] for layer in doubtful})
        check_made_for(state._metadata | known, program.graph, layers_of(state))
    else:
        check_metadata(state, program.graph)
    return with_metadata(state, program.graph)


def write_state(path: StrPath, state: ModelState, **entries: object) -> None:
    """Write a state, with further `entries` of plain JSON in the file's description."""
    tensors, record = state_parts(state)
    container.write(path, tensors, {**entries, "state": record})


def read_state(path: StrPath) -> tuple[ModelState, dict[str, Any]]:
    """The state in any file of nnkit's, and the file's description."""
    tensors, description = container.read(path)
    if "tree" in description:
        raise BadFileError(
            f"{path} holds a pytree, not a model's state. Give load_weights an example of that tree."
        )
    with decoding(path):
        return state_from(tensors, description["state"]), description
