"""Where an iterable of batches stands: its own state, and that of the random generators it uses."""

import copy
import pickle
import random
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nnkit.training.data.sketches import glimpse

Generators = dict[str, Any]  # their states, by name
_TENSOR = "torch.Tensor"


class Cursor(NamedTuple):
    iterator: object = None  # what the iterator's `get_state` gave, as in Grain
    source: object = None  # what the iterable's `state_dict` gave
    generators: Generators | None = None  # as they were when this pass began
    last: object = None  # the latest batch or, in a checkpoint, a glimpse of it
    # The generators as they were when the run began, and a glimpse of its first batch.
    first: tuple[Generators, list[float]] | None = None

    def record(self) -> dict[str, object]:
        """As plain data. Few cursors reach a checkpoint, so only here is a batch looked at."""
        last = self.last if isinstance(self.last, list | None) else glimpse(self.last)
        return self._asdict() | {"last": last}


def _generators(data: object) -> dict[str, Any]:
    """Those that an iterable may shuffle with: the global ones, and its own attributes."""
    found: dict[str, Any] = {"random": random, "numpy": np.random}
    kinds: tuple[type, ...] = (random.Random, np.random.RandomState, np.random.Generator)
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.default_generator
        kinds += (torch.Generator,)
    own = getattr(data, "__dict__", {})
    return found | {f".{name}": value for name, value in own.items() if type(value) in kinds}


def _get_state(generator: Any) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return (
        generator.getstate() if hasattr(generator, "getstate") else to_plain(generator.get_state())
    )


def generator_states(data: object) -> Generators:
    return {name: _get_state(generator) for name, generator in _generators(data).items()}


def drawn_from(data: object, before: Generators) -> Generators:
    """Those of the earlier states that have changed since."""
    now = generator_states(data)
    return {
        name: state
        for name, state in before.items()
        if pickle.dumps(state) != pickle.dumps(now.get(name))
    }


def set_generators(data: object, states: Mapping[str, Any]) -> None:
    for name, generator in _generators(data).items():
        if name not in states:
            continue
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = states[name]
        elif hasattr(generator, "setstate"):
            generator.setstate(states[name])
        else:
            generator.set_state(from_plain(states[name]))


def to_plain(state: Any) -> object:
    """A copy of a state, in which each of PyTorch's tensors is a marked NumPy array."""
    if isinstance(state, Mapping):
        return {key: to_plain(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(to_plain, state))
    if hasattr(state, "detach"):
        return {_TENSOR: np.array(state.detach().cpu().numpy())}
    return copy.copy(state)


def from_plain(state: Any) -> Any:
    if isinstance(state, dict) and state.keys() == {_TENSOR}:
        return sys.modules["torch"].from_numpy(np.array(state[_TENSOR]))
    if isinstance(state, dict):
        return {key: from_plain(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(from_plain, state))
    return np.array(state) if isinstance(state, np.ndarray) else state
