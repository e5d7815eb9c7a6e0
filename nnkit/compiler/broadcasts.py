"""Telling when broadcasting lines a batch axis up with another axis.

That fails at most batch sizes, and mixes examples in silence at the one that happens to fit. An
axis of that size may also be no batch axis at all, so a second trace at another size decides.
"""

from collections.abc import Iterator

import jax

from nnkit.compiler.frames import Arguments, Call, Frame
from nnkit.graph.analysis import Step

PROBE_ROWS = 1013  # a prime, which other axes seldom hold

Shape = tuple[int, ...]


class MisalignedError(Exception):
    """Ends the second trace."""


def _suspects(step: Step, arguments: Arguments, rows: int) -> Iterator[tuple[Shape, Shape]]:
    """The pairs of operands in which one starts with `rows`, and the other has more axes."""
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
    """An observer of a trace on `PROBE_ROWS` rows.

    Unless the inputs' shapes are `declared`, a first axis may be no batch, and a constant may meet it.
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
