"""The state that a training step reads and writes."""

from nnkit.training.step.train_state import TrainState

__all__ = ["TrainState"]
