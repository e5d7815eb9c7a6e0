"""Python functions that see a layer's values while compiled code runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from nnkit.errors import BadTypeError
from nnkit.functional.arrays import is_floating
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.graph.fingerprints import ById
from nnkit.graph.nodes import Model, Node
from nnkit.graph.selection import Selector
from nnkit.graph.surgery import substitute
from nnkit.graph.traits import Declared, Traits, Values

Hook = Callable[[str, Any], object]


@dataclass(eq=False)
class _Listener:
    """Its function counts by identity: two equal functions may well write to different lists."""

    function: Hook
    name: str

    def _identity(self) -> object:
        return ById(self.function), self.name

    def __call__(self, value: object) -> None:
        jax.debug.callback(self._tell, value)

    def _tell(self, value: object) -> None:
        self.function(self.name, jax.tree.map(np.array, value))


def _backward(listener: _Listener, _: None, cotangent: object) -> tuple[object]:
    listener(jax.tree.map(lambda a: a if is_floating(a.dtype) else None, cotangent))
    return (cotangent,)


_tapped = with_reverse_rule(lambda _, x: x, lambda _, x: (x, None), _backward)


@layer
def _hook(ahead: _Listener | None, back: _Listener | None, *, name: str | None = None) -> Forward:
    def forward(ctx: Context, x: object) -> object:
        if ahead:
            ahead(x)
        return _tapped(back, x) if back else x

    # A listener must see whole batches, without padding.
    return Declared(forward, Traits(values=Values.UNTOUCHED, rowwise=False, positionwise=True))


def hook(
    model: Model, where: Selector, *, forward: Hook | None = None, backward: Hook | None = None
) -> Model:
    """A model that calls `forward(name, output)` and `backward(name, gradient)` for each match.

    `where` is as in `replace`. The functions get NumPy arrays at every run, under `jit` and in
    `fit` too, and change nothing. The state is that of `model`. Calls may come in any order and
    from another thread: `jax.effects_barrier()` waits for them.

    >>> model, seen = nk.input("x", (None, 2)) >> nk.relu(), {}
    >>> _, predict = nk.build(nk.hook(model, nk.relu, forward=seen.__setitem__))
    >>> _ = predict(nk.ModelState(), [[-1, 2]]), jax.effects_barrier()
    >>> seen
    {'relu_0': array([[0., 2.]], dtype=float32)}
    """
    functions = [function for function in (forward, backward) if function is not None]
    if not functions or not all(map(callable, functions)):
        raise BadTypeError("hook takes a function of (name, value) as forward=, backward= or both.")

    def change(last: Node, _: Node, name: str) -> Node:
        ahead = None if forward is None else _Listener(forward, name)
        back = None if backward is None else _Listener(backward, name)
        return _hook(ahead, back)(last)

    return substitute(model, where, change)
