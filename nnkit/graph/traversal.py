"""Walking a graph without recursion."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def postorder(roots: Iterable[T], sources: Callable[[T], Iterable[T]]) -> list[T]:
    """Everything that `roots` reach, depth first, each item once and after its sources."""
    order: list[T] = []
    seen: set[int] = set()
    path: list[T] = []
    pending = [iter(roots)]
    while pending:
        for item in pending[-1]:
            if id(item) not in seen:
                seen.add(id(item))
                path.append(item)
                pending.append(iter(sources(item)))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order
