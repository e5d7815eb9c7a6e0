"""A model's graph as JSON, with all its names pinned."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax

from nnkit import checks
from nnkit.compiler.planning import REGIONS, plan
from nnkit.errors import BadFileError, BadTypeError, BadValueError
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model, Node
from nnkit.graph.primitives import INPUT
from nnkit.graph.scopes import Scope, Slot, check_name, lineage, only_within
from nnkit.storage.values import MAX_NESTING, Decoder, Encoder

# A repeat is stored as its iterations, so this bounds repeat counts too.
MAX_NODES = 100_000
_MAX_NAME_LENGTH = 1024
_SCOPE_KINDS = ("block", "repeat", "iteration", "bidirectional", *REGIONS)


def _check_limits(nodes: int = 0, depth: int = 0, name: str = "") -> None:
    for what, size, limit in (
        ("nodes or scopes", nodes, MAX_NODES),
        ("nested scopes", depth, MAX_NESTING),
        ("characters in a name", len(name), _MAX_NAME_LENGTH),
    ):
        if size > limit:
            raise BadFileError(f"The model has {size} {what}; the limit of a file is {limit}.")


def encode(graph: Graph, encoder: Encoder) -> dict[str, Any]:
    numbers = {step: number for number, step in enumerate(graph.steps)}
    scopes: dict[Scope | None, int | None] = {None: None}
    scope_records: list[dict[str, Any]] = []
    node_records = []
    for step in graph.steps:
        chain = lineage(step.node.scope)
        for scope in chain:
            if scope not in scopes:
                scopes[scope] = len(scope_records)
                name = graph.scope_names.get(scope, scope.name)
                scope_records.append(
                    {"parent": scopes[scope.parent], "kind": scope.kind, "name": name}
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
    return {
        "scopes": scope_records,
        "nodes": node_records,
        "outputs": encoder.value(outputs),
        "retired": sorted(graph.retired),
        "ties": sorted([view, *tie] for view, tie in graph.ties.items()),
        "forms": sorted([path, *form] for path, form in graph.forms.items()),
    }


def _name(name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise BadValueError(f"{name!r} is not a name.")
    _check_limits(name=name)
    return name


def decode(record: Mapping[str, Any], decoder: Decoder) -> Model:
    _check_limits(
        max(len(record[part]) for part in ("nodes", "scopes", "retired", "ties", "forms"))
    )
    scopes: dict[int | None, Scope | None] = {None: None}
    for number, own in enumerate(record["scopes"]):
        check_name(own["name"])
        scopes[number] = Scope(
            scopes[own["parent"]], checks.choice("scope", own["kind"], _SCOPE_KINDS), own["name"]
        )
        _check_limits(depth=len(lineage(scopes[number])), name=own["name"] or "")

    owners = {_name(own["owner"]) for own in record["nodes"] if own["layer"]["kind"] != INPUT}
    known = tuple(sorted(owners.union(map(_name, record["retired"]))))
    ties = tuple((_name(view), _name(target), bool(turn)) for view, target, turn in record["ties"])
    forms = [
        (_name(path), checks.integer("rank", rank, 0), checks.number("alpha", alpha), bool(int8))
        for path, rank, alpha, int8 in record["forms"]
    ]
    home = Scope(None, "pinned", options={"known": known, "ties": ties, "forms": forms})
    slots = {owner: Slot(owner, home) for owner in owners}
    nodes: dict[int, Node] = {}

    def linked(tree: Any) -> Any:
        return jax.tree.map(nodes.__getitem__, decoder.value(tree))

    for number, own in enumerate(record["nodes"]):
        layer = decoder.layer(own["layer"])
        with only_within(scopes[own["scope"]]):
            node = layer(
                *linked(own["args"]), **{name: linked(tree) for name, tree in own["named"].items()}
            )
        if layer.kind != INPUT:
            node = replace(node, slot=slots[own["owner"]], use=checks.integer("use", own["use"], 0))
        nodes[number] = node
    model = linked(record["outputs"])
    plan(Graph(model))
    return model
