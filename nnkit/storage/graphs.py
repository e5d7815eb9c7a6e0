"""A model's architecture as JSON: its nodes, scopes and pinned names, and each layer's options.

Decoding looks kinds, functions and initializers up in fixed tables, so a file runs no code.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from nnkit import checks, functional, initializers
from nnkit.compiler.metadata import OutputKeys, outputs_by_layer
from nnkit.compiler.planning import plan
from nnkit.errors import BadFileError, BadTypeError, BadValueError
from nnkit.graph.definitions import DEFINITIONS, complete_layer
from nnkit.graph.graph import Graph
from nnkit.graph.kinds import BUILT_IN
from nnkit.graph.nodes import Chain, Layer, Model, Node
from nnkit.graph.scopes import (
    Construct,
    GraphMetadata,
    Scope,
    Slot,
    Tie,
    check_name,
    in_scope,
    lineage,
)
from nnkit.graph.traits import Role
from nnkit.graph.weights import WeightFormat
from nnkit.storage.container import EXTRA
from nnkit.weights.int4 import GROUP_SIZES, Int4Format
from nnkit.weights.low_rank import LoraFormat, base_format
from nnkit.weights.normalized import Norm, SpectralNorm, WeightNorm
from nnkit.weights.plain import PLAIN
from nnkit.weights.quantized import Int8Format

Json: TypeAlias = "bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None"

MAX_NODES = 100_000  # a repeat is stored as its iterations, so this bounds their number too
MAX_NESTING = 64
_MAX_NAME_LENGTH = 1024
_SCOPE_KINDS = [c.value for c in Construct if c not in (Construct.LOOP, Construct.PINNED)]
# Release 2 refuses a file that names one of these options, so each is written only where it is set.
_LATER_FLAGS = {("nnkit.embedding", "sparse")}

_JAX_ACTIVATIONS = """
    celu elu gelu leaky_relu log_sigmoid log_softmax relu relu6 selu sigmoid silu softmax softplus
    tanh
""".split()
_FUNCTIONS = {f"nnkit.{name}": getattr(functional, name) for name in functional.__all__}
_FUNCTIONS |= {f"jax.{name}": getattr(jax.nn, name) for name in _JAX_ACTIVATIONS}


@dataclass(frozen=True)
class ForeignInitializer:
    """Stands for an initializer that was code, and so could not be saved."""

    label: str

    def __call__(self, *_: object) -> NoReturn:
        raise BadValueError(
            f"The saved model used the initializer {self.label}, which a file cannot hold. "
            "Start from the loaded state, or build the model from its code."
        )


def _is_dtype(value: object) -> bool:
    is_numpy_type = isinstance(value, type) and issubclass(value, np.generic)
    return is_numpy_type or isinstance(value, np.dtype | type(jnp.float32))


class ValueEncoder:
    """Encodes values as JSON in which every object is `{tag: content}`. Arrays go to `tensors`."""

    def __init__(self, prefix: str = "constant") -> None:
        self.tensors: dict[str, jax.Array | np.ndarray] = {}
        self._prefix = EXTRA + prefix

    def layer(self, layer: Layer, depth: int = 0) -> dict[str, Json]:
        options = {}
        for option, value in layer.options.items():
            if value is False and (layer.kind, option) in _LATER_FLAGS:
                continue
            if option.rpartition("_")[2] in ("init", "initializer") and callable(value):
                value = initializers.resolve(value)
                if not isinstance(value, initializers.Recipe | ForeignInitializer):
                    value = ForeignInitializer(getattr(value, "__qualname__", type(value).__name__))
            options[option] = self.value(value, depth + 1)
        return {"kind": layer.kind, "name": layer.name, "options": options}

    def value(self, value: Any, depth: int = 0) -> Json:
        if depth > MAX_NESTING:
            raise BadValueError(f"An option is nested more than {MAX_NESTING} deep.")

        def each(items: Iterable[object]) -> list[Json]:
            return [self.value(item, depth + 1) for item in items]

        match value:
            case np.generic():
                return self.value(value.item())
            case float() if not math.isfinite(value):
                return {"float": repr(value)}
            case _ if type(value) in (type(None), bool, int, float, str):
                return value
            case list():
                return each(value)
            case _ if type(value) is tuple:
                return {"tuple": each(value)}
            case dict():
                return {"dict": [each(pair) for pair in value.items()]}
            case bytes():
                return {"bytes": value.hex()}
            case slice():
                return {"slice": each([value.start, value.stop, value.step])}
            case np.ndarray() | jax.Array():
                name = f"{self._prefix}/{len(self.tensors)}"
                self.tensors[name] = value
                return {"tensor": name}
            case initializers.Recipe():
                return {"initializer": each([value.kind, *value.arguments])}
            case ForeignInitializer():
                return {"foreign_initializer": value.label}
            case Layer():
                return {"layer": self.layer(value, depth)}
            case Chain():
                return {"chain": each(value.links)}
            case _ if value is ...:
                return {"ellipsis": None}
            case _ if _is_dtype(value):
                return {"dtype": np.dtype(value).name}
        for name, function in _FUNCTIONS.items():
            if value is function:
                return {"function": name}
        raise BadTypeError(f"it holds {value!r}, which is code or an object, not data")


class ValueDecoder:
    """The inverse of `ValueEncoder`. The JSON that it is given may be malformed."""

    def __init__(self, tensors: Mapping[str, jax.Array | np.ndarray]) -> None:
        self.tensors = tensors

    def layer(self, record: Mapping[str, Any], depth: int = 0) -> Layer:
        kind = record["kind"]
        if kind not in DEFINITIONS:
            built_in = kind.startswith(BUILT_IN)
            fix = "Upgrade nnkit." if built_in else "Import its @nk.layer before loading."
            raise BadFileError(f"It has a layer of the unknown kind {kind!r}. {fix}")
        definition = DEFINITIONS[kind]
        options = {
            option: self.value(value, depth + 1) for option, value in record["options"].items()
        }
        if unknown := options.keys() - (definition.signature.parameters.keys() - {"name"}):
            raise BadFileError(
                f"Its layer {kind!r} has the option {min(unknown)!r}, unknown to today's definition."
            )
        return complete_layer(definition, options, record["name"])

    def value(self, value: object, depth: int = 0) -> Any:
        if depth > MAX_NESTING:
            raise BadFileError(
                f"It nests a value more than {MAX_NESTING} deep, which is the limit."
            )

        def each(items: Iterable[object]) -> list[Any]:
            return [self.value(item, depth + 1) for item in items]

        match value:
            case list():
                return each(value)
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case {"tuple": list(items)}:
                return tuple(each(items))
            case {"dict": list(pairs)}:
                return dict(map(each, pairs))
            case {"bytes": str(digits)}:
                return bytes.fromhex(digits)
            case {"slice": list(parts)}:
                return slice(*each(parts))
            case {"tensor": str(name)}:
                return self.tensors[name]
            case {"initializer": [kind, *arguments]}:
                return initializers.FACTORIES[kind](*each(arguments))
            case {"foreign_initializer": str(label)}:
                return ForeignInitializer(label)
            case {"layer": dict(record)}:
                return self.layer(record, depth)
            case {"chain": [_, *_] as links}:
                return Chain(tuple(each(links)))
            case {"ellipsis": None}:
                return ...
            case {"dtype": str(name)}:
                return np.dtype(name)
            case {"function": str(name)}:
                return _FUNCTIONS[name]
            case dict():
                raise BadFileError(f"It holds a value of an unknown form: {list(value)[:3]}.")
        return value


def _check_limits(nodes: int = 0, depth: int = 0, name: str = "") -> None:
    for what, size, limit in (
        ("nodes or scopes", nodes, MAX_NODES),
        ("nested scopes", depth, MAX_NESTING),
        ("characters in a name", len(name), _MAX_NAME_LENGTH),
    ):
        if size > limit:
            raise BadFileError(f"The model has {size} {what}; the limit of a file is {limit}.")


def _name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise BadValueError(f"{name!r} is not a name.")
    _check_limits(name=name)
    return name


def _encode_format(format: WeightFormat) -> list[object]:
    """`[rank, alpha, int8]`, then `[rounds inputs, transposed, norm]` if any of those is set.

    Four bits go on with the size of their groups.
    """
    base = base_format(format)
    adapter = [format.rank, format.alpha] if isinstance(format, LoraFormat) else [0, 0.0]
    if isinstance(base, Int4Format):
        return [*adapter, False, False, base.is_transposed, "", base.group_size]
    int8 = base if isinstance(base, Int8Format) else Int8Format()
    more = [int8.rounds_inputs, int8.is_transposed, base.name if isinstance(base, Norm) else ""]
    return [*adapter, int8 is base, *(more if any(more) else ())]


def _decode_format(
    rank: int,
    alpha: float,
    int8: bool,
    rounds: bool = False,
    transposed: bool = False,
    norm: str = "",
    group_size: int = 0,
) -> WeightFormat:
    rank, alpha = checks.integer("rank", rank, 0), checks.number("alpha", alpha)
    floats: dict[str, WeightFormat] = {
        "": PLAIN,
        "weight": WeightNorm(),
        "spectral": SpectralNorm(),
    }
    bases: Mapping[str, WeightFormat] = (
        {"": Int8Format(bool(rounds), bool(transposed))} if int8 else floats
    )
    if group_size:
        bases = {
            "": Int4Format(checks.choice("group size", group_size, GROUP_SIZES), bool(transposed))
        }
    base = bases[checks.choice("norm", norm, list(bases))]
    return LoraFormat(base, rank, alpha) if rank else base


def _encode_dropouts(formats: Mapping[str, WeightFormat]) -> dict[str, object]:
    """The dropout rates of adapters, if any has one. Release 2 would train without them."""
    rates = {path: f.dropout for path, f in formats.items() if isinstance(f, LoraFormat)}
    return {"format": 3, "dropouts": rates} if any(rates.values()) else {}


def _with_dropout(format: WeightFormat, rate: float) -> WeightFormat:
    return replace(format, dropout=checks.rate(rate)) if isinstance(format, LoraFormat) else format


def encode_graph(graph: Graph, encoder: ValueEncoder) -> dict[str, object]:
    """The "graph" entry of a file. Nodes and scopes refer to earlier ones by their numbers."""
    numbers = {step: number for number, step in enumerate(graph.steps)}
    scopes: dict[Scope | None, int | None] = {None: None}
    scope_records: list[dict[str, object]] = []
    node_records = []
    for step in graph.steps:
        chain = lineage(step.node.scope)
        for scope in chain:
            if scope not in scopes:
                scopes[scope] = len(scope_records)
                name = graph.scope_names.get(scope, scope.name)
                scope_records.append(
                    {"parent": scopes[scope.parent], "kind": scope.construct.value, "name": name}
                )
        _check_limits(max(len(numbers), len(scope_records)), len(chain), step.owner)
        try:
            layer = encoder.layer(step.layer)
        except BadTypeError as error:
            raise BadTypeError(
                f"Cannot save layer {step}: {error}. Write the layer with @nk.layer and plain "
                "options, or save only the weights with nk.save_weights."
            ) from None
        args, named = jax.tree.map(numbers.__getitem__, step.arguments)
        node_records.append(
            {
                "layer": layer,
                "owner": step.owner,
                "use": step.use,
                "scope": scopes[step.node.scope],
                "args": encoder.value(list(args)),
                "named": {name: encoder.value(tree) for name, tree in named.items()},
            }
        )
    outputs = jax.tree.unflatten(graph.structure, [numbers[step] for step in graph.outputs])
    needs_format_2 = any(record["kind"] == Construct.INFERENCE.value for record in scope_records)
    formats = sorted([path, *_encode_format(format)] for path, format in graph.formats.items())
    needs_format_2 |= any(len(entry) > 4 for entry in formats)
    needs_format_3 = any(len(entry) > 7 for entry in formats)
    return {
        **({"format": 3} if needs_format_3 else {"format": 2} if needs_format_2 else {}),
        "scopes": scope_records,
        "nodes": node_records,
        "outputs": encoder.value(outputs),
        "retired": sorted(graph.retired),
        "ties": sorted([view, *tie] for view, tie in graph.ties.items()),
        "forms": formats,
        **_encode_dropouts(graph.formats),
    }


def decode_graph(record: Mapping[str, Any], decoder: ValueDecoder) -> Model:
    """The inverse of `encode_graph`, with every name pinned. The record may be malformed."""
    parts = ("nodes", "scopes", "retired", "ties", "forms")
    _check_limits(max(len(record[part]) for part in parts))
    scopes: dict[int | None, Scope | None] = {None: None}
    for number, entry in enumerate(record["scopes"]):
        check_name(entry["name"])
        kind = checks.choice("scope", entry["kind"], _SCOPE_KINDS)
        scopes[number] = Scope(scopes[entry["parent"]], Construct(kind), entry["name"])
        _check_limits(depth=len(lineage(scopes[number])), name=entry["name"] or "")

    entries = [(entry, decoder.layer(entry["layer"])) for entry in record["nodes"]]
    owners = {_name(e["owner"]) for e, layer in entries if layer.traits.role is not Role.INPUT}
    dropouts = dict(record.get("dropouts", {}))
    metadata = GraphMetadata(
        tuple(sorted(owners.union(map(_name, record["retired"])))),
        tuple((_name(view), Tie(_name(target), bool(t))) for view, target, t in record["ties"]),
        tuple(
            (_name(path), _with_dropout(_decode_format(*fields), dropouts.get(path, 0.0)))
            for path, *fields in record["forms"]
        ),
    )
    home = Scope(None, Construct.PINNED, metadata=metadata)
    slots = {owner: Slot(owner, home) for owner in owners}
    nodes: dict[int, Node] = {}

    def linked(numbers: object) -> Model:
        return jax.tree.map(nodes.__getitem__, decoder.value(numbers))

    for number, (entry, layer) in enumerate(entries):
        named = {name: linked(tree) for name, tree in entry["named"].items()}
        with in_scope(scopes[entry["scope"]]):
            node = layer(*linked(entry["args"]), **named)
        if layer.traits.role is not Role.INPUT:
            use = checks.integer("use", entry["use"], 0)
            node = replace(node, slot=slots[entry["owner"]], use=use)
        nodes[number] = node
    model = linked(record["outputs"])
    plan(Graph(model))  # which refuses a malformed loop or branch
    return model


def saved_outputs(record: Mapping[str, Any]) -> dict[str, OutputKeys]:
    """For each layer of a saved graph, the outputs that depend on it. No kind is looked up."""
    nodes, value = record["nodes"], ValueDecoder({}).value

    def sources(number: int) -> list[int]:
        return jax.tree.leaves(value([nodes[number]["args"], *nodes[number]["named"].values()]))

    return outputs_by_layer(value(record["outputs"]), sources, lambda n: nodes[n]["owner"])
