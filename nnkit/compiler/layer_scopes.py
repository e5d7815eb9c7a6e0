"""Telling which layer an operation of a traced or compiled program came from."""

import re
from collections.abc import Sequence

import jax
from jax.extend.core import JaxprEqn

from nnkit.compiler.frames import Arguments, Call, Frame
from nnkit.graph.graph import Step

_SCOPE = "nnkit_step_"


class LayerScopes:
    """An observer of the evaluator, which puts a number for its step in each operation's name.

    A layer's own name is there too, but it may hold any text, and so cannot be read back.
    """

    def __init__(self) -> None:
        self._steps: list[Sequence[Step]] = []

    def __call__(self, frame: Frame, step: Step, arguments: Arguments, call: Call) -> object:
        self._steps.append(frame.iteration.steps.get(step, [step]) if frame.iteration else [step])
        with jax.named_scope(f"{_SCOPE}{len(self._steps) - 1}"):
            return call(frame, arguments)

    def steps_in(self, name: str) -> Sequence[Step]:
        """The step in an operation's name or, in a repeat that is a loop, that of each iteration."""
        numbers = re.findall(rf"{_SCOPE}(\d+)", name)
        return self._steps[int(numbers[-1])] if numbers else []

    def step_of(self, equation: JaxprEqn) -> Step | None:
        return next(iter(self.steps_in(str(equation.source_info.name_stack))), None)
