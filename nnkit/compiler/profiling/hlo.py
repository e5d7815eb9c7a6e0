"""Reading the text of a program that XLA has compiled (HLO): its operations, and what they touch."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_COMPUTATION = re.compile(r"(?:ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_METADATA = re.compile(r'op_name="((?:[^"\\]|\\.)*)"')
_ARRAY = re.compile(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]")
_REFERENCE = re.compile(r"%([\w.-]+)")


@dataclass(eq=False)
class Instruction:
    """One operation. `op_name` is JAX's name stack, and `inner` the instructions that it calls."""

    opcode: str
    op_name: str
    size: int  # the bytes of its result
    operands: list["Instruction"]
    inner: list["Instruction"]
    readers: list["Instruction"] = field(default_factory=list)
    parameter: int | None = None  # its number, if it is one

    def walk(self) -> Iterator["Instruction"]:
        """This instruction, and then all within it, from the last to the first."""
        yield self
        for instruction in reversed(self.inner):
            yield from instruction.walk()

    def readers_of(self, operand: "Instruction") -> list["Instruction"]:
        """What reads an operand: this instruction or, if it is a fusion, those in it."""
        if self.opcode != "fusion":
            return [self]
        place = self.operands.index(operand)
        return next((each.readers for each in self.inner if each.parameter == place), [])

    @property
    def bytes_accessed(self) -> int:
        """Its operands and its result. Of an array that it slices or updates, only that part."""

        def read(operand: Instruction, reader: Instruction) -> int:
            if reader.operands[0].size == operand.size:
                if reader.opcode in ("slice", "dynamic-slice", "gather"):
                    return reader.size
                if reader.opcode == "dynamic-update-slice":
                    return 0
            return operand.size

        root = self.inner[-1] if self.opcode == "fusion" else self
        total = root.operands[1].size if root.opcode == "dynamic-update-slice" else self.size
        for operand in set(self.operands):
            total += min(operand.size, sum(read(operand, a) for a in self.readers_of(operand)))
        return total


def _size(shape: str) -> int:
    return sum(
        math.prod(map(int, filter(None, sizes.split(",")))) * int(bits or 8) // 8
        for bits, sizes in _ARRAY.findall(shape)
    )


def parse(text: str) -> dict[str, Instruction]:
    """The instructions of `Compiled.as_text()`, by the names that the profiler's events have."""
    instructions: dict[str, Instruction] = {}
    computations: dict[str, list[Instruction]] = {}
    body: list[Instruction] = []
    for line in text.split("\n"):
        if header := _COMPUTATION.match(line):
            body = computations[header[1]] = []
        elif match := _INSTRUCTION.match(line):
            name, shape, opcode, arguments, attributes = match.groups()
            metadata = _METADATA.search(attributes)
            operands = [instructions[a] for a in _REFERENCE.findall(arguments) if a in instructions]
            called = _REFERENCE.findall(_METADATA.sub("", attributes))
            inner = [each for callee in called for each in computations.get(callee, ())]
            made = Instruction(
                opcode, metadata[1] if metadata else "", _size(shape), operands, inner
            )
            made.parameter = int(arguments) if opcode == "parameter" else None
            for operand in operands:
                operand.readers.append(made)
            body.append(instructions.setdefault(name, made))
    return instructions
