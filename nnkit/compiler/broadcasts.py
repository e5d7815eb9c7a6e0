"""Detecting a layer that broadcasts the batch axis against another axis, as in `(n,) + (n, 1)`.

That mixes examples in silence, or fails at all but one batch size. An axis may also have the
batch's size by chance, so a suspect layer is only blamed after a second trace, at `PROBE_ROWS`.
"""

from collections.abc import Iterator

import jax

from nnkit.compiler.frames import Arguments, Call, Frame
from nnkit.graph.graph import Step

PROBE_ROWS = 1013  # a prime, which other axes seldom hold


class MisalignedError(Exception):
    """Ends the second trace."""


def _suspects(step: Step, arguments: Arguments, rows: int) -> Iterator[tuple[tuple[int, ...], ...]]:
    """The shapes of pairs of operands in which one starts with `rows`, and the other has more axes."""
    if step.traits.broadcasts is None:
        return
    shapes = [array.shape for array in jax.tree.leaves(arguments)]
    for short in shapes:
        if len(short) > step.traits.broadcasts and short[0] == rows:
            yield from ((short, long) for long in shapes if len(long) > len(short))


def is_suspect(step: Step, arguments: Arguments, rows: int) -> bool:
    return any(_suspects(step, arguments, rows))


def refuse_misaligned(
    declared: bool, frame: Frame, step: Step, arguments: Arguments, call: Call
) -> object:
    """The observer of the second trace, which raises `MisalignedError`.

    If the inputs' shapes are not `declared`, their first axis may be no batch axis, so it is free
    to meet a constant's.
    """
    for short, long in _suspects(step, arguments, PROBE_ROWS):
        met = long[-len(short)]
        if met != PROBE_ROWS and (PROBE_ROWS in long or (declared and met != 1)):
            first, second = (
                str(shape).replace(str(PROBE_ROWS), "batch") for shape in (short, long)
            )
            raise MisalignedError(
                f"Layer {step} broadcasts {first} against {second}, so a batch axis meets another "
                "axis, and examples get mixed. Give both the same number of axes, as with "
                "node[:, None] or nk.reshape."
            )
    return call(frame, arguments)
