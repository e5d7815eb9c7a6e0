"""Refusing padding at the start of a row, where a layer would count it as positions.

The mask that marks padding is the first that a layer takes after the one that counts. A later
one, as of a pooling, may leave out real tokens.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.caching import jit
from nnkit.compiler.evaluation import run_graph, run_plan
from nnkit.compiler.frames import Arguments, Frame
from nnkit.compiler.host import AnyArray, is_at_hand
from nnkit.compiler.planning import plan
from nnkit.compiler.state import ModelState
from nnkit.compiler.stores import Reader
from nnkit.errors import BadValueError, NNKitError
from nnkit.functional.arrays import is_floating, trailing
from nnkit.graph.analysis import Graph, Step


def _starts_padded(mask: Any) -> Any:
    """Which rows of a `(batch, time)` mask start with padding. A mask with gaps shows none."""
    keep = mask.astype(bool)
    starts = keep[:, :1].any(1)
    resumes = (keep[:, 1:] & ~keep[:, :-1]).sum(1)
    has_gaps = (resumes > 1) | ((resumes > 0) & starts)
    return (resumes > 0) & ~has_gaps.any()


def _run(graph: Graph, data: Mapping[str, Array]) -> Array:
    frame = Frame(Reader(graph, ModelState()), run_plan, np.float32, training=False)
    return run_graph(frame, graph, plan(graph), data)


class Padding:
    def __init__(self, graph: Graph) -> None:
        self._takers: set[str] = set()  # the layers that take such a mask
        self._counters: dict[Step, Step] = {}  # for each such mask, the layer that counts
        counted: dict[Step, Step] = {}
        for step in graph.steps:
            earlier = (counted[source] for source in step.sources if source in counted)
            counter = next(earlier, step if step.traits.counts_positions else None)
            if counter is None:
                continue
            mask = step.arguments[1].get("mask") if step.traits.masks else None
            if isinstance(mask, Step):
                self._takers.add(step.name)
                self._counters[mask] = counter
                counted = {other: by for other, by in counted.items() if by is not counter}
            else:
                counted[step] = counter
        self._graphs = {mask: Graph(mask.node) for mask in self._counters if not mask.is_input}
        self._makers = {mask: jit(partial(_run, part)) for mask, part in self._graphs.items()}

    def _values(self, mask: Step, data: Mapping[str, AnyArray]) -> Any:
        """The mask, if it is an input or is made of inputs alone, as `ids != 0` is."""
        if mask not in self._makers:
            return data.get(mask.name)
        given = {name: data.get(name) for name in self._graphs[mask].inputs}
        if not all(map(is_at_hand, given.values())):
            return None
        try:
            return self._makers[mask](given)
        except NNKitError:  # it needs weights or a key, or the model's own run will raise
            self._makers.pop(mask, None)
            return None

    def check(self, data: Mapping[str, AnyArray]) -> None:
        """Raise on such padding, where the mask can be known before the model runs."""
        for mask, counter in self._counters.items():
            values = self._values(mask, data)
            if not is_at_hand(values) or values.ndim != 2:
                continue
            if (rows := np.flatnonzero(_starts_padded(np.asarray(values)))).size:
                raise BadValueError(
                    f"The mask {mask.name!r} shows padding at the start of row {rows[0]}, which "
                    f"layer {counter} would count as positions. Pad at the end, as a tokenizer "
                    'does with padding_side="right". If those steps are meant to count, give '
                    "attention the mask as mask[:, None, None]."
                )

    def poisoned(self, step: Step, arguments: Arguments, y: object) -> object:
        """A layer's value, with NaN for the rows that `check` refuses: compiled code cannot raise."""
        mask = arguments.named.get("mask") if step.name in self._takers else None
        if not (isinstance(mask, Array) and mask.ndim == 2):
            return y

        def poison(leaf: Array) -> Array:
            if not (is_floating(leaf.dtype) and leaf.shape[:1] == mask.shape[:1]):
                return leaf
            return jnp.where(trailing(_starts_padded(mask), leaf.ndim), jnp.nan, leaf)

        return jax.tree.map(poison, y)
