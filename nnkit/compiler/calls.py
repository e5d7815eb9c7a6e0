"""Giving one step its value."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from nnkit.compiler.context import LayerContext
from nnkit.compiler.frames import Arguments, Call, Frame
from nnkit.errors import BadIndexError, BadTypeError, BadValueError, NNKitError
from nnkit.functional.arrays import describe
from nnkit.graph.analysis import Step

_OUR_ERRORS = {IndexError: BadIndexError, TypeError: BadTypeError, ValueError: BadValueError}


@contextmanager
def blamed(step: Step, inputs: list[object]) -> Iterator[None]:
    """Say which layer an error came from, what it was given, and which line added it."""
    try:
        yield
    except Exception as error:
        if getattr(error, "located", False):
            raise
        where = f"Layer {step}, given {describe(inputs)[1:-1] or 'no input'}"
        fitting = [ours for theirs, ours in _OUR_ERRORS.items() if isinstance(error, theirs)]
        if not fitting:
            error.add_note(where)
            raise
        located = fitting[0](f"{where}: {error}")
        vars(located)["located"] = True
        raise located from (None if isinstance(error, NNKitError) else error)


def forward(step: Step, frame: Frame, arguments: Arguments) -> Any:
    """Call a layer's forward function."""
    args, named = arguments
    with blamed(step, [*args, *named.values()]):
        result = step.layer.forward(LayerContext(frame, step), *args, **named)
        if result is None and not step.traits.takes_absent:
            raise BadTypeError("Its forward function returned None.")
    return result


def _observed(frame: Frame, step: Step, arguments: Arguments, call: Call) -> object:
    if frame.observer is None:
        return call(frame, arguments)
    return frame.observer(frame, step, arguments, call)


def call_step(frame: Frame, step: Step, arguments: Arguments) -> object:
    """A layer's value, or None where an absent input switches it off."""
    if not step.traits.takes_absent and any(arg is None for arg in arguments.args):
        frame.store.skipped.add(frame.prefix + step.owner)
        return None
    return _observed(frame, step, arguments, partial(forward, step))


def given(frame: Frame, step: Step, value: object) -> object:
    """The value of an input, a loop or a branch, which no forward function made."""
    if value is None:
        return None
    return _observed(frame, step, Arguments((value,), {}), lambda _, passed: passed.args[0])
