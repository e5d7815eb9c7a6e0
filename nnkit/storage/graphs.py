"""A model's graph as JSON, with all its names pinned."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax

from nnkit import checks
from nnkit.compiler.metadata import feeding
from nnkit.compiler.planning import plan
from nnkit.errors import BadFileError, BadTypeError, BadValueError
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model, Node
from nnkit.graph.pins import Form, Pins, Tie
from nnkit.graph.scopes import Construct, Scope, Slot, check_name, lineage, only_within
from nnkit.graph.traits import Role
from nnkit.storage.values import MAX_NESTING, Decoder, Encoder
from nnkit.weights.norms import SPECTRAL, WEIGHT

# A repeat is stored as its iterations, so this bounds repeat counts too.
MAX_NODES = 100_000
_MAX_NAME_LENGTH = 1024
_SCOPE_KINDS = ("block", "repeat", "iteration", "bidirectional", "remat", "branch", "cond", "scan")
_LATER_SCOPE_KINDS = ("inference",)  # of format 2
_FIRST_FIELDS = 3  # of a form; the others are of format 2


def _check_limits(nodes: int = 0, depth: int = 0, name: str = "") -> None:
    for what, size, limit in (
        ("nodes or scopes", nodes, MAX_NODES),
        ("nested scopes", depth, MAX_NESTING),
        ("characters in a name", len(name), _MAX_NAME_LENGTH),
    ):
        if size > limit:
            raise BadFileError(f"The model has {size} {what}; the limit of a file is {limit}.")


def _encoded_form(form: Form) -> list[object]:
    return list(form if any(form[_FIRST_FIELDS:]) else form[:_FIRST_FIELDS])


def _form(
    rank: object,
    alpha: object,
    int8: object,
    activations: object = False,
    turned: object = False,
    norm: str = "",
) -> Form:
    return Form(
        checks.integer("rank", rank, 0),
        checks.number("alpha", alpha),
        bool(int8),
        bool(activations),
        bool(turned),
        checks.choice("norm", norm, ("",) if int8 else ("", WEIGHT, SPECTRAL)),
    )


def encode(graph: Graph, encoder: Encoder) -> dict[str, object]:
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
    later = [entry["kind"] in _LATER_SCOPE_KINDS for entry in scope_records]
    later += [any(form[_FIRST_FIELDS:]) for form in graph.forms.values()]
    return {
        **({"format": 2} if any(later) else {}),
        "scopes": scope_records,
        "nodes": node_records,
        "outputs": encoder.value(outputs),
        "retired": sorted(graph.retired),
        "ties": sorted([view, *tie] for view, tie in graph.ties.items()),
        "forms": sorted([path, *_encoded_form(form)] for path, form in graph.forms.items()),
    }


def _name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise BadValueError(f"{name!r} is not a name.")
    _check_limits(name=name)
    return name


def saved_outputs(record: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    """For each layer of a saved graph, the outputs that depend on it. No layer is looked up."""
    nodes, value = record["nodes"], Decoder({}).value

    def sources(number: int) -> list[int]:
        return jax.tree.leaves(value([nodes[number]["args"], *nodes[number]["named"].values()]))

    return feeding(value(record["outputs"]), sources, lambda number: nodes[number]["owner"])


def decode(record: Mapping[str, Any], decoder: Decoder) -> Model:
    _check_limits(
        max(len(record[part]) for part in ("nodes", "scopes", "retired", "ties", "forms"))
    )
    scopes: dict[int | None, Scope | None] = {None: None}
    for number, entry in enumerate(record["scopes"]):
        check_name(entry["name"])
        kind = checks.choice("scope", entry["kind"], _SCOPE_KINDS + _LATER_SCOPE_KINDS)
        scopes[number] = Scope(scopes[entry["parent"]], Construct(kind), entry["name"])
        _check_limits(depth=len(lineage(scopes[number])), name=entry["name"] or "")

    layers = [decoder.layer(entry["layer"]) for entry in record["nodes"]]
    entries = list(zip(record["nodes"], layers, strict=True))
    owners = {
        _name(entry["owner"]) for entry, layer in entries if layer.traits.role is not Role.INPUT
    }
    known = tuple(sorted(owners.union(map(_name, record["retired"]))))
    ties = tuple(
        (_name(view), Tie(_name(target), bool(turn))) for view, target, turn in record["ties"]
    )
    forms = tuple((_name(path), _form(*fields)) for path, *fields in record["forms"])
    home = Scope(None, Construct.PINNED, pins=Pins(known, ties, forms))
    slots = {owner: Slot(owner, home) for owner in owners}
    nodes: dict[int, Node] = {}

    def linked(tree: object) -> Model:
        return jax.tree.map(nodes.__getitem__, decoder.value(tree))

    for number, (entry, layer) in enumerate(entries):
        named = {name: linked(tree) for name, tree in entry["named"].items()}
        with only_within(scopes[entry["scope"]]):
            node = layer(*linked(entry["args"]), **named)
        if layer.traits.role is not Role.INPUT:
            node = replace(
                node, slot=slots[entry["owner"]], use=checks.integer("use", entry["use"], 0)
            )
        nodes[number] = node
    model = linked(record["outputs"])
    plan(Graph(model))
    return model
