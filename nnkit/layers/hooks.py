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
from nnkit.graph.nodes import Model
from nnkit.graph.selection import Selector
from nnkit.graph.surgery import operate

Hook = Callable[[str, Any], object]


@dataclass(eq=False)
class _Listener:
    """Compares by identity: two equal functions may well write to different lists."""

    function: Hook
    name: str

    def __call__(self, value: Any) -> None:
        jax.debug.callback(self._tell, value)

    def _tell(self, value: Any) -> None:
        self.function(self.name, jax.tree.map(np.array, value))


def _backward(listener: _Listener, _: None, cotangent: Any) -> tuple[Any]:
    listener(jax.tree.map(lambda a: a if is_floating(a.dtype) else None, cotangent))
    return (cotangent,)


_tapped = with_reverse_rule(lambda _, x: x, lambda _, x: (x, None), _backward)


@layer
def _hook(ahead: _Listener | None, back: _Listener | None, *, name: str | None = None) -> Forward:
    def forward(ctx: Context, x: Any) -> Any:
        if ahead:
            ahead(x)
        return _tapped(back, x) if back else x

    return forward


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
    functions = [own for own in (forward, backward) if own is not None]
    if not functions or not all(map(callable, functions)):
        raise BadTypeError("hook takes a function of (name, value) as forward=, backward= or both.")

    def change(last: Any, _: Any, name: str) -> Any:
        ahead, back = (None if own is None else _Listener(own, name) for own in (forward, backward))
        return _hook(ahead, back)(last)

    return operate(model, where, change)
