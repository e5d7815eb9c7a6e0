"""The `Event` that callbacks get."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax

from nnkit import checks
from nnkit.compiler.state import ModelState, check_state
from nnkit.errors import BadValueError
from nnkit.graph.nodes import Model
from nnkit.training.placement import copied, like, to_host
from nnkit.training.run.snapshots import Snapshot


def whole(state: ModelState) -> ModelState:
    """A state that this process can use alone. With several processes, all must ask."""
    if jax.process_count() == 1:
        return state
    return jax.tree.map(lambda leaf: jax.device_put(to_host(leaf)), state)


@dataclass
class RunEvent:
    _run: Snapshot
    model: Model
    epoch: int
    step: int
    logs: Mapping[str, Any]
    history: Mapping[str, list[Any]]
    memory: dict[str, Any]
    is_first_process: bool

    @property
    def state(self) -> ModelState:
        return whole(copied(self._run.state.model_state))

    @state.setter
    def state(self, state: ModelState) -> None:
        old = self._run.state.model_state
        shapes = [jax.tree.map(lambda leaf: leaf.shape, own) for own in (old, check_state(state))]
        if jax.tree.flatten(shapes[0]) != jax.tree.flatten(shapes[1]):
            raise BadValueError("A new state must have the run's leaves, shapes and frozen marks.")
        self._run.state = self._run.state.replace(
            model_state=copied(jax.tree.map(like, old, state))
        )

    @property
    def lr_scale(self) -> float:
        return float(self._run.state.lr_scale)

    @lr_scale.setter
    def lr_scale(self, scale: float) -> None:
        self._run.state = self._run.state.replace(
            lr_scale=checks.number("lr_scale", scale, 0, ends="[)")
        )

    def stop(self) -> None:
        self._run.stopped = True
