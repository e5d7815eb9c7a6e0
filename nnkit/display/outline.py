"""A model as a tree of blocks and layers, folded to a size that can be read."""

import itertools
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from nnkit import checks
from nnkit.compiler.initialization import value_shapes
from nnkit.compiler.programs import Program
from nnkit.graph.analysis import Graph, Step
from nnkit.graph.fingerprints import fingerprint
from nnkit.graph.primitives import INPUT
from nnkit.graph.scopes import UNNAMED_KINDS, Scope, lineage

_MOST_PARTS = 40  # where no depth is asked for


@dataclass(frozen=True, eq=False)
class Part:
    """A layer or a block. A folded block has steps, but no parts."""

    name: str
    kind: str
    steps: list[Step] = field(default_factory=list)
    parts: list["Part"] = field(default_factory=list)
    is_block: bool = False

    def walk(self, level: int = 0) -> Iterator[tuple[int, "Part"]]:
        for part in self.parts:
            yield level, part
            yield from part.walk(level + 1)


def is_traceable(program: Program, x: Any) -> bool:
    return x is not None or all(
        program.inputs.specs[name].shape is not None for name in program.inputs.required
    )


def shape_texts(program: Program, x: Any) -> dict[Step, str]:
    shapes = value_shapes(program, x) if is_traceable(program, x) else {}
    return {step: repr(shape) for step, shape in shapes.items() if shape is not None}


def _tree(graph: Graph) -> Part:
    blocks: dict[Scope | None, Part] = {None: Part("", "")}
    for step in sorted(graph.steps, key=lambda step: step.kind != INPUT):
        parent = blocks[None]
        for scope in lineage(step.node.scope):
            if scope.kind in UNNAMED_KINDS:
                continue
            if scope not in blocks:
                own = graph.scope_names.get(scope) or scope.name or scope.kind
                blocks[scope] = Part(
                    f"{parent.name}/{own}" if parent.name else own, scope.kind, is_block=True
                )
                parent.parts.append(blocks[scope])
            parent = blocks[scope]
            parent.steps.append(step)
        parent.parts.append(Part(step.name, step.layer.short_kind, [step]))
    return blocks[None]


def _folded(part: Part, depth: int, shapes: Mapping[Step, str]) -> Part:
    """`part` with `depth` levels open. Of iterations that are alike, only the first opens."""

    def form(iteration: Part) -> Hashable:
        return tuple((fingerprint(step.layer), shapes.get(step)) for step in iteration.steps)

    if part.kind == "bidirectional":  # one layer to its user, whatever it is made of
        return replace(part, parts=[])
    if part.kind != "repeat" or not part.is_block or any(not own.is_block for own in part.parts):
        return replace(
            part, parts=[_folded(own, depth - 1, shapes) for own in part.parts if depth >= 0]
        )
    parts = []
    for _, group in itertools.groupby(part.parts if depth >= 0 else [], form):
        first, *rest = group
        parts.append(_folded(first, depth, shapes))
        if rest:
            last = f" to {rest[-1].name.rpartition('/')[2]}" if rest[1:] else ""
            steps = [step for own in rest for step in own.steps]
            parts.append(Part(rest[0].name + last, f"{len(rest)} more alike", steps, is_block=True))
    return replace(part, kind=f"repeat of {len(part.parts)}", parts=parts)


def outline(graph: Graph, shapes: Mapping[Step, str], depth: int | None) -> Part:
    """The root of the tree. Without a `depth`, blocks open as far as the whole stays short."""
    tree = _tree(graph)
    if depth is not None:
        return _folded(tree, checks.integer("depth", depth, minimum=0), shapes)
    best = _folded(tree, 0, shapes)
    for level in range(1, 1 + max(level for level, _ in tree.walk())):
        deeper = _folded(tree, level, shapes)
        if len([*deeper.walk()]) > _MOST_PARTS:
            break
        best = deeper
    return best
