"""Giving each callback of a resumed run its own memory, also where others were added or dropped."""

from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType

from nnkit.callbacks.protocol import BuiltIn, Callback
from nnkit.graph.fingerprints import captured
from nnkit.training.run.identity import digest

OWN = "own"
# A kind, a name, and a digest of the code. Older files know no name, and only some kinds.
Label = Sequence[str | None]


def _described(hook: object) -> tuple[str, list[object]]:
    """A function's name, and what tells it from others of that name, such as lambdas."""
    if isinstance(hook, partial):
        name, values = _described(hook.func)
        return name, [*values, *hook.args, *hook.keywords.values()]
    if isinstance(hook, FunctionType):
        code = hook.__code__
        defaults = hook.__defaults__ or ()
        return hook.__qualname__, [*code.co_names, *code.co_consts, *captured(hook), *defaults]
    owner = getattr(hook, "__self__", hook)
    name = getattr(hook, "__qualname__", type(hook).__qualname__)
    return name, list(getattr(owner, "__dict__", {}).values())


def label(callback: Callback) -> Label:
    if isinstance(callback, BuiltIn):
        return [callback.kind, ",".join(callback.reads), None]
    hooks = [callback.on_start, callback.on_step, callback.on_epoch, callback.on_end]
    described = [_described(hook) for hook in hooks if hook is not None]
    plain = [repr(a) for _, values in described for a in values if isinstance(a, str | int | float)]
    return [OWN, ",".join(name for name, _ in described), digest(plain)]


def places_before(saved: Sequence[Label], given: Sequence[Label]) -> dict[int, int]:
    """For each callback that the checkpoint's run had too, its place in that run's list."""
    same_count = len(saved) == len(given)

    def is_likely(old: int, new: int) -> bool:
        kinds, name = str(saved[old][0]).split("|"), saved[old][1]
        if name is None:
            return old == new if same_count else given[new][0] in kinds
        # A function of the user's that was renamed stands where it stood.
        return same_count and old == new and saved[old][0] == given[new][0] == OWN

    tests: list[Callable[[int, int], bool]] = [
        lambda old, new: list(saved[old]) == list(given[new]),
        lambda old, new: list(saved[old][:2]) == list(given[new][:2]),
        is_likely,
    ]
    places: dict[int, int] = {}
    for test in tests:
        for new in range(len(given)):
            free = (old for old in range(len(saved)) if old not in places.values())
            if (
                new not in places
                and (old := next((o for o in free if test(o, new)), None)) is not None
            ):
                places[new] = old
    return places
