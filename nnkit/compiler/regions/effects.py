"""Carrying what layers write out of a JAX transformation, as a part of its result."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax import Array

from nnkit.compiler.frames import Frame, Notes, Results
from nnkit.compiler.planning import Plan, Region

Buffers = dict[str, Array]


class Effects(NamedTuple):
    """What a part of a trace wrote to its frame."""

    buffers: Buffers
    losses: dict[str, Array]
    notes: Notes


def live_buffers(frame: Frame, region: Region) -> Buffers:
    """The present values of the buffers that a region may update."""
    if not frame.training:
        return {}
    owners = {frame.store.graph.owner_of(frame.prefix + step.owner) for step in region.steps}
    stored = frame.store.buffers_of(filter(None, owners))
    return {path: frame.buffers.get(path, value) for path, value in stored.items()}


def apart(frame: Frame, buffers: Mapping[str, Array]) -> Frame:
    """A frame for the inside of a transformation, whose writes do not reach the outer one."""
    return replace(frame, buffers=dict(buffers), losses={}, notes={}, is_nested=True)


def run_apart(frame: Frame, body: Plan, known: Results) -> tuple[Results, Effects]:
    """Run a plan in a frame of `apart`."""
    results: Results = ChainMap({}, known)
    frame.run(frame, body, results)
    return results, Effects(frame.buffers, frame.losses, frame.notes)


def absorb(frame: Frame, effects: Effects) -> None:
    frame.buffers.update(effects.buffers)
    frame.add_losses(effects.losses)
    frame.notes.update(effects.notes)


def skip(frame: Frame, region: Region, results: Results) -> None:
    """Switch off a region, one of whose inputs is absent."""
    frame.store.skipped.update(frame.prefix + step.owner for step in region.steps)
    results.update(dict.fromkeys(region.results))


def gather(steps: object, results: Results) -> Any:
    """The values of a tree of steps."""
    return jax.tree.map(results.__getitem__, steps)
