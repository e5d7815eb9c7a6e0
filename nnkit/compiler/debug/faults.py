"""Naming the layer that first made a NaN or an infinity, from the ranges that debug mode notes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnkit.compiler.host import AnyArray
from nnkit.errors import BadIndexError, NonFiniteError
from nnkit.graph.analysis import Graph, Step

# By step, then by role and label: the least value, the greatest and the count of NaNs. A probe's
# gradient has three more, for the array's gradient. Each scan around the step adds a first axis.
Ranges = dict[str, dict[tuple[str, str], AnyArray]]
GIVEN, WEIGHT, MADE, MASKED = "given", "weight", "yielded", "yielded with a mask"
_LOW, _HIGH, _NANS = range(3)


class _Moment(NamedTuple):
    """One call of a layer."""

    step: Step
    time: tuple[int, ...]
    ranges: dict[tuple[str, str], np.ndarray]

    def flaws(self, *roles: str, at: int = 0) -> set[str]:
        """The kinds of non-finite value in the arrays of these roles or, `at=3`, their gradients."""
        flaws = set()
        for (role, _), numbers in self.ranges.items():
            low, high, nans = numbers[at : at + 3]
            kinds = {"NaN": nans > 0, "inf": high == np.inf, "-inf": low == -np.inf}
            flaws |= {kind for kind, there in kinds.items() if there and role in roles}
        return flaws

    def lines(self, *roles: str, at: int = 0) -> str:
        text = ""
        for (role, label), numbers in self.ranges.items():
            low, high, nans = numbers[at : at + 3]
            if role in roles and (len(numbers) == 3 or np.any(numbers)):
                parts = [f"from {low:.6g} to {high:.6g}"] if low <= high else []
                parts += [f"{nans:.0f} NaN"] if nans else []
                text += f"\n  {'gradient of ' * bool(at)}{label}: {', '.join(parts)}"
        return text

    def __str__(self) -> str:
        where = f", at index {', '.join(map(str, self.time))} of its scan," if self.time else ""
        return f"Layer {self.step}{where}"


def _moments(graph: Graph, ranges: Ranges) -> Iterator[_Moment]:
    """The calls in which anything is not finite, in graph order."""
    for step in graph.steps:
        noted = {key: np.asarray(numbers) for key, numbers in ranges.get(step.name, {}).items()}
        odd = [~np.isfinite(a).all(-1) | a[..., _NANS::3].any(-1) for a in noted.values()]
        for time in map(tuple, np.argwhere(np.any(odd, axis=0)).tolist()):
            yield _Moment(step, time, {key: numbers[time] for key, numbers in noted.items()})


def _error(moment: _Moment, prefix: str) -> Exception:
    step = moment.step
    made = " and ".join(sorted(moment.flaws(MADE, MASKED)))
    if step.is_input:
        return NonFiniteError(f"{prefix}The input {step.name!r} holds {made}:{moment.lines(GIVEN)}")
    if (rows := step.traits.ids) is not None:
        ids = moment.ranges[GIVEN, "input"]
        if ids[_LOW] < 0 or ids[_HIGH] >= rows:
            bad = ids[_LOW] if ids[_LOW] < 0 else ids[_HIGH]
            return BadIndexError(
                f"{prefix}{moment} got the id {bad:.0f}, which is out of range: it must lie in [0, {rows})."
            )
    return NonFiniteError(
        f"{prefix}{moment} made {made}:{moment.lines(GIVEN, WEIGHT, MADE, MASKED)}"
    )


def check_forward(graph: Graph, notes: Ranges, spoiled: ArrayLike, prefix: str = "") -> None:
    """Raise if a layer made a NaN or +inf, or the result is `spoiled` by anything but a mask.

    A -inf, or anything in an input, does no harm where a later layer hides it.
    """
    inputs: list[_Moment] = []
    underflows: list[_Moment] = []
    for moment in _moments(graph, notes):
        given, made = moment.flaws(GIVEN), moment.flaws(MADE, MASKED)
        if moment.step.is_input:
            inputs += [moment] if given - {"-inf"} else []
        elif made - {"-inf"} and not given - {"-inf"}:
            raise _error(underflows[0] if underflows and given else moment, prefix)
        elif moment.flaws(MADE) and not given:
            underflows.append(moment)
    for moment in (inputs if np.asarray(spoiled)[0] else []) + (
        underflows if np.any(spoiled) else []
    ):
        raise _error(moment, prefix)


def check_backward(graph: Graph, probes: Ranges, spoiled: ArrayLike, prefix: str = "") -> None:
    """If the gradient is `spoiled`, raise at the layer nearest the output that is to blame."""
    if not np.any(spoiled):
        return
    for moment in reversed([*_moments(graph, probes)]):
        made = moment.flaws(GIVEN, WEIGHT, at=3)
        if made and not moment.flaws(MADE, MASKED, at=3):
            everything = (GIVEN, WEIGHT, MADE, MASKED)
            raise NonFiniteError(
                f"{prefix}{moment} made {' and '.join(sorted(made))} in its gradient:"
                f"{moment.lines(*everything)}{moment.lines(*everything, at=3)}"
            )
    raise NonFiniteError(
        f"{prefix}The gradient is not finite, and no layer made it so: it comes from the loss."
    )
