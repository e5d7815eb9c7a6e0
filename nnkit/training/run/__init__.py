"""The parts of the loop. They serve any step on any pytree."""

from nnkit.training.result import Run

__all__ = ["Run"]
