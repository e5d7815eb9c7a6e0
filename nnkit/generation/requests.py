"""The prompts and the other inputs of `generate`, from the forms in which users hold them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nnkit.compiler.host import AnyArray, as_array, check_row_order, with_columns
from nnkit.compiler.inputs import Inputs
from nnkit.errors import BadTypeError, BadValueError, listing, suggestion
from nnkit.generation.choosing import Text
from nnkit.graph.analysis import Graph


class Prompts(NamedTuple):
    rows: list[np.ndarray]
    form: str  # whether they came as "one" prompt, as a "table" or as a "list"

    @staticmethod
    def of(ids: object) -> "Prompts":
        if isinstance(ids, tuple | list) and any(np.ndim(row) for row in ids):
            rows, form = [np.asarray(as_array("ids", row)) for row in ids], "list"
        else:
            table = np.asarray(as_array("ids", ids))
            rows, form = (list(table), "table") if table.ndim > 1 else ([table], "one")
        if not rows or any(
            row.ndim != 1 or row.size == 0 or row.dtype.kind not in "iu" for row in rows
        ):
            raise BadValueError(
                "ids must be one prompt or several, each of at least one integer id."
            )
        return Prompts(rows, form)

    def in_their_form(self, text: Text) -> np.ndarray | list[np.ndarray]:
        """In a table, the last token of a row fills the rest of it."""
        rows = [np.array(row[:length]) for row, length in zip(*text, strict=True)]
        if self.form != "table":
            return rows if self.form == "list" else rows[0]
        width = max(map(len, rows))
        return np.stack([np.pad(row, (0, width - len(row)), "edge") for row in rows])


def given_inputs(specs: Inputs, inputs: object) -> dict[str, object]:
    if inputs is None:
        return {}
    if not isinstance(inputs, Mapping):
        raise BadTypeError(
            f'inputs must be a dict by name, such as {{"source": ...}}; got {type(inputs).__name__}.'
        )
    for name in inputs:
        if name not in specs.specs:
            raise BadValueError(f"Unknown input {name!r}. {suggestion(name, specs.specs)}")
    return {name: value for name, value in inputs.items() if value is not None}


def token_input(graph: Graph, specs: Inputs, given: Mapping[str, object]) -> str:
    """The name of the input that gets the ids: the one that is required and not given."""
    left = [name for name in specs.required if name not in given]
    if not left and given:
        raise BadValueError(
            f"inputs= holds all of {listing(specs.required)}. Leave out the one that is to be "
            "continued, and give that as the third argument of generate."
        )
    if len(left) != 1 or len(graph.outputs) != 1:
        raise BadValueError(
            "generate needs a model from ids to logits, whose other inputs are optional or given "
            f"in inputs=; this one has the inputs {listing(left)} and {len(graph.outputs)} outputs."
        )
    return left[0]


def other_inputs(
    specs: Inputs, given: Mapping[str, object], prompts: Prompts
) -> dict[str, AnyArray]:
    """As arrays with a row for each prompt. Beside one prompt, they too may lack the batch axis."""
    check_row_order(given)
    arrays = {}
    for name, value in given.items():
        spec = specs.specs[name]
        array = as_array(spec.label, with_columns(spec.label, value, spec.columns))
        if prompts.form == "one" and spec.shape and array.ndim == len(spec.shape) - 1:
            array = array[None]
        spec.check_shape(array.shape)
        if array.shape[:1] != (len(prompts.rows),):
            raise BadValueError(
                f"{spec.label} has shape {array.shape}, but needs a row for each of the "
                f"{len(prompts.rows)} prompts. To start all rows alike, repeat the prompt: "
                "[[start]] * rows."
            )
        arrays[name] = array
    specs.check_ids(arrays)
    return specs.narrowed(arrays)
