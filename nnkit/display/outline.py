"""A model as a tree of blocks and layers, folded to a size that can be read."""

import itertools
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from nnkit import checks
from nnkit.compiler.programs import Program
from nnkit.compiler.shapes import value_shapes
from nnkit.graph.analysis import Graph, Step
from nnkit.graph.fingerprints import fingerprint
from nnkit.graph.scopes import Construct, Scope, lineage

_MOST_PARTS = 40  # where no depth is asked for


@dataclass(frozen=True, eq=False)
class Part:
    """A layer or a block. A folded block has steps, but no parts."""

    name: str
    kind: str
    steps: list[Step] = field(default_factory=list)
    parts: list["Part"] = field(default_factory=list)
    construct: Construct | None = None

    @property
    def is_block(self) -> bool:
        return self.construct is not None

    def walk(self, level: int = 0) -> Iterator[tuple[int, "Part"]]:
        for part in self.parts:
            yield level, part
            yield from part.walk(level + 1)


def is_traceable(program: Program, x: object) -> bool:
    return x is not None or all(
        program.inputs.specs[name].shape is not None for name in program.inputs.required
    )


def shape_texts(program: Program, x: object) -> dict[Step, str]:
    shapes = value_shapes(program, x) if is_traceable(program, x) else {}
    return {step: repr(shape) for step, shape in shapes.items() if shape is not None}


def _tree(graph: Graph) -> Part:
    blocks: dict[Scope | None, Part] = {None: Part("", "")}
    for step in sorted(graph.steps, key=lambda step: not step.is_input):
        parent = blocks[None]
        for scope in lineage(step.node.scope):
            if not scope.construct.is_named:
                continue
            if scope not in blocks:
                kind = scope.construct.value
                name = graph.scope_names.get(scope) or scope.name or kind
                path = f"{parent.name}/{name}" if parent.name else name
                blocks[scope] = Part(path, kind, construct=scope.construct)
                parent.parts.append(blocks[scope])
            parent = blocks[scope]
            parent.steps.append(step)
        parent.parts.append(Part(step.name, step.layer.short_kind, [step]))
    return blocks[None]


def _folded(part: Part, depth: int, shapes: Mapping[Step, str]) -> Part:
    """`part` with `depth` levels open. Of iterations that are alike, only the first opens."""

    def form(iteration: Part) -> Hashable:
        return tuple((fingerprint(step.layer), shapes.get(step)) for step in iteration.steps)

    if part.construct is Construct.BIDIRECTIONAL:  # one layer to its user, whatever it is made of
        return replace(part, parts=[])
    if part.construct is not Construct.REPEAT or not all(inner.is_block for inner in part.parts):
        return replace(
            part, parts=[_folded(inner, depth - 1, shapes) for inner in part.parts if depth >= 0]
        )
    parts = []
    for _, group in itertools.groupby(part.parts if depth >= 0 else [], form):
        first, *rest = group
        parts.append(_folded(first, depth, shapes))
        if rest:
            last = f" to {rest[-1].name.rpartition('/')[2]}" if rest[1:] else ""
            steps = [step for iteration in rest for step in iteration.steps]
            parts.append(
                Part(
                    rest[0].name + last, f"{len(rest)} more alike", steps, construct=first.construct
                )
            )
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
