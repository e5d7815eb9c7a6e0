"""What a model remembers once surgery or a file has fixed its names."""

from typing import NamedTuple


class Tie(NamedTuple):
    """The parameter that another is a view of."""

    target: str
    transpose: bool


class Form(NamedTuple):
    """How a weight is stored: as int8 or under a norm, and with a LoRA adapter unless `rank` is 0."""

    rank: int = 0
    alpha: float = 0.0
    int8: bool = False
    activations: bool = False  # the inputs of an int8 matrix are rounded too
    turned: bool = False  # an int8 matrix and its steps are stored as their transposes
    norm: str = ""  # or "weight", or "spectral"


class Pins(NamedTuple):
    known: tuple[str, ...] = ()  # names that are never given again
    ties: tuple[tuple[str, Tie], ...] = ()  # by the view's path
    forms: tuple[tuple[str, Form], ...] = ()  # of the leaves that are not stored plainly
