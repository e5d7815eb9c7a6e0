"""Every public name and signature stays: an addition passes, and a break fails.

`python -m tests.test_api` adds what is new to `api.txt`.
"""

import inspect
from pathlib import Path

import pytest

import nnkit as nk

PINS = Path(__file__).with_name("api.txt")
MODULES = [nk, nk.callbacks, nk.functional, nk.initializers, nk.losses, nk.metrics, nk.models]
MODULES += [nk.sklearn, nk.transforms]
# Users are handed the objects of other classes.
CONSTRUCTED = (nk.ModelState, nk.callbacks.Callback, nk.sklearn.Classifier, nk.sklearn.Regressor)
# Public by their spelling alone: the other packages of nnkit read them.
INTERNAL = {
    "Layer": "definition forward origin short_kind",
    "Node": "layer origin scope slot sources use wiring",
}


def parameters(function):
    """As they are written in a signature, with the `*` before those that go by keyword."""
    declared = inspect.signature(function).parameters.values()
    written = [str(parameter.replace(annotation=parameter.empty)) for parameter in declared]
    kinds = [parameter.kind.name for parameter in declared]
    if "KEYWORD_ONLY" in kinds and "VAR_POSITIONAL" not in kinds:
        written.insert(kinds.index("KEYWORD_ONLY"), "*")
    return written


def members(owner):
    fields = {name for base in owner.__mro__ for name in inspect.get_annotations(base)}
    names = (fields | set(dir(owner))) - set(dir(Exception))
    names -= set(INTERNAL.get(owner.__name__, "").split())
    public = {name: getattr(owner, name, None) for name in names if not name.startswith("_")}
    return {name: member for name, member in public.items() if not is_scikit_learns(member)}


def is_scikit_learns(member):
    return getattr(member, "__module__", "").startswith("sklearn")


def surface():
    """The parameters of each public name."""
    things = {}
    for module in MODULES:
        things |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    for path, thing in list(things.items()):
        if inspect.isclass(thing) and thing.__module__.startswith("nnkit"):
            things |= {f"{path}.{name}": member for name, member in members(thing).items()}
    return {
        path: parameters(thing) if called(thing) else [] for path, thing in sorted(things.items())
    }


def called(thing):
    if inspect.isclass(thing):
        return thing in CONSTRUCTED
    return callable(thing) and not hasattr(thing, "__origin__")


def keeps(old, new):
    """Whether every call that fits the `old` parameters means the same with the `new`."""
    star = next((i for i, written in enumerate(old) if written.startswith("*")), len(old))
    in_place = star + (star < len(old) and old[star] != "*")
    # An argument may gain a default.
    new = [name if (name := written.partition("=")[0]) in old else written for written in new]
    return (
        old[:in_place] == new[:in_place]
        and set(old) - {"*"} <= set(new)
        and all("=" in added or added.startswith("*") for added in set(new) - set(old))
    )


def broken(current):
    pins = (line.split(" | ") for line in PINS.read_text().splitlines())
    return [path for path, *old in pins if path not in current or not keeps(old, current[path])]


def test_no_public_name_or_signature_is_broken():
    assert broken(surface()) == []


@pytest.mark.parametrize(
    ("new", "kept"),
    [
        ("a b=1 * c=2", True),
        ("a b=1 d=0 * e=0 c=2", True),
        ("a=0 b=1 * c=2", True),
        ("a b * c=2", False),
        ("a b=1 * c=3", False),
        ("a b=1", False),
        ("a d=0 b=1 * c=2", False),
        ("a * b=1 c=2", False),
        ("a b=1 * c=2 d", False),
    ],
)
def test_what_counts_as_a_break(new, kept):
    assert keeps(["a", "b=1", "*", "c=2"], new.split()) == kept


def test_every_public_function_and_class_has_a_docstring():
    things = [getattr(module, name) for module in MODULES for name in module.__all__]
    assert [thing for thing in things if called(thing) and not inspect.getdoc(thing)] == []


if __name__ == "__main__":
    current = surface()
    assert not broken(current), broken(current)
    lines = [" | ".join([path, *written]) for path, written in current.items()]
    PINS.write_text("\n".join(lines) + "\n")
