"""`api.txt` has every public name and signature, so that a change of one shows in review.

`python -m tests.project.test_api` writes it anew. What breaks a documented program goes in the changelog.
"""

import inspect

import nnkit as nk
from tests.support import ROOT

PINS = ROOT / "tests" / "api.txt"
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
    declared = [a for a in inspect.signature(function).parameters.values() if a.name[0] != "_"]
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


def listed():
    return [" | ".join([path, *written]) for path, written in surface().items()]


def test_the_list_of_public_names_and_signatures_is_current():
    assert PINS.read_text().splitlines() == listed()


def test_every_public_function_and_class_has_a_docstring():
    things = [getattr(module, name) for module in MODULES for name in module.__all__]
    assert [thing for thing in things if called(thing) and not inspect.getdoc(thing)] == []


if __name__ == "__main__":
    PINS.write_text("\n".join(listed()) + "\n")
