"""`Definition`: a kind of layer, with the function that makes its forward function from options."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce

from nnkit.graph.context import Forward

BUILT_IN = "nnkit."  # starts the kinds of nnkit's layers, in files too


def is_ours(function: Callable[..., object]) -> bool:
    return str(function.__module__).startswith(BUILT_IN)


@dataclass(frozen=True, eq=False)
class Definition:
    """A function under `@layer`, with the arguments of that decorator."""

    kind: str
    function: Callable[..., Forward]
    rowwise: bool = False
    positionwise: bool = False

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @property
    def short_kind(self) -> str:
        return self.kind.rpartition(".")[2]

    def __reduce__(self) -> tuple[object, ...]:
        # pickle finds a function by its name, which the decorator has given to a wrapper.
        function = self.function
        module: object = sys.modules.get(function.__module__)
        named = reduce(lambda a, b: getattr(a, b, None), function.__qualname__.split("."), module)
        if getattr(named, "__wrapped__", None) is function:
            function.__qualname__ += ".__wrapped__"
        return Definition, (self.kind, function, self.rowwise, self.positionwise)
