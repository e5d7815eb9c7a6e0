"""Padding a batch of sequences at the end, where that changes no result.

The inputs that one mask covers are a group, and are padded to one size. `source_mask` covers
`source`, and `mask` the rest. Targets for each token belong to that last group.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from nnkit.compiler import inputs
from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError, listing
from nnkit.training.data.batches import Batch, Examples
from nnkit.training.data.padding_checks import PaddingChecks, TrialSizes
from nnkit.training.data.ragged import Ragged, has_ragged

Inputs = Mapping[str, Any]  # arrays or `Ragged`s, by name
Sizes = dict[str, int]  # by the name of each group's mask


def _lengths(rows: Any) -> np.ndarray:
    return rows.lengths if isinstance(rows, Ragged) else np.full(len(rows), rows.shape[1])


def _padded(rows: Any, size: int) -> np.ndarray:
    if isinstance(rows, Ragged):
        return rows.padded(size)
    return np.pad(rows, [(0, 0), (0, size - rows.shape[1]), *[(0, 0)] * (rows.ndim - 2)])


def _check_alike(label: str, rows: Any, lengths: np.ndarray, of: str) -> None:
    if (odd := np.flatnonzero((own := _lengths(rows)) != lengths)).size:
        raise BadValueError(
            f"In row {odd[0]}, {label} has a length of {own[odd[0]]}, and {of} has "
            f"{lengths[odd[0]]}. What is given for each token must be as long as the input."
        )


class Padder:
    """Pads the batches of one run."""

    def __init__(self, model_inputs: inputs.Inputs, checks: PaddingChecks) -> None:
        self._inputs, self._specs = model_inputs, model_inputs.specs
        self._checks = checks
        self.mask = "attention_mask" if "attention_mask" in self._specs else "mask"
        # For each head, whether it has a value for each token. It is known once padding is allowed.
        self.per_token: list[bool] | None = None
        self._sequences: set[str] = set()  # the inputs that have come as rows of unequal length

    def groups(self, x: Inputs) -> dict[str, list[str]]:
        """The names of the inputs that have a time axis, by that of their mask."""
        groups: dict[str, list[str]] = {}
        self._sequences.update(name for name, rows in x.items() if isinstance(rows, Ragged))
        for name, rows in x.items():
            spec, is_mask = self._specs[name], name.endswith("mask")
            if spec.shape is None:
                is_alone = all(other == name or other.endswith("mask") for other in x)
                is_free = is_mask or is_alone or bool(spec.uses.tables)
            else:
                is_free = spec.shape[1:2] == (None,)
            if rows.ndim > 1 and (
                is_free or name in self._sequences or (is_mask and self._sequences)
            ):
                own = name if is_mask else f"{name}_mask"
                groups.setdefault(own if own in self._specs else self.mask, []).append(name)
        return groups

    def lengths(self, batch: Batch) -> dict[str, np.ndarray]:
        """Those of the rows, in each group. It raises where a row's parts differ in length."""
        x, lengths = batch.data.x, {}
        for mask, (first, *others) in self.groups(x).items():
            lengths[mask] = _lengths(x[first])
            for name in others:
                _check_alike(f"input {name!r}", x[name], lengths[mask], f"input {first!r}")
        for label, rows in Batch(batch.data._replace(x={})).named_arrays():
            if isinstance(rows, Ragged):
                if self.mask not in lengths:
                    raise BadValueError(f"{label} has rows of unequal length, and no input has.")
                _check_alike(label, rows, lengths[self.mask], "the input")
        return lengths

    def longest(self, batch: Batch) -> Sizes:
        return {mask: int(lengths.max()) for mask, lengths in self.lengths(batch).items()}

    def within_limits(self, x: Inputs, sizes: Sizes, longest: Sizes) -> Sizes:
        """The sizes, changed to what the inputs declare, and to what the layers have room for."""
        limits = [step.traits.max_length for step in self._checks.graph.steps]
        result = {}
        for mask, names in self.groups(x).items():
            declared = [(self._specs[name].shape or (None, None))[1] for name in names]
            room = [limit for limit in limits if limit and limit >= longest[mask]]
            result[mask] = next(filter(None, declared), min([sizes[mask], *room]))
            if longest[mask] > result[mask]:
                raise BadValueError(
                    f"Input {names[0]!r} is declared with a length of {result[mask]}, and has a "
                    f"row of {longest[mask]}. Cut the row, or declare that size as None."
                )
        return result

    def pad(self, batch: Batch, sizes: Sizes) -> Batch:
        """The batch at these sizes, with the masks that the model takes, and weights of 0."""
        lengths = self.lengths(batch)
        sizes = self.within_limits(batch.data.x, sizes, self.longest(batch))
        x, targets, weights = dict(batch.data.x), list(batch.data.targets), list(batch.data.weights)
        is_real = {mask: np.arange(sizes[mask]) < lengths[mask][:, None] for mask in sizes}
        for mask, names in self.groups(x).items():
            x |= {name: _padded(x[name], sizes[mask]) for name in names}
            if mask in self._specs:
                x.setdefault(mask, is_real[mask])

        def in_time(rows: Any) -> Any:
            is_long = rows.shape[1:2] == (lengths[self.mask].max(),)
            return _padded(rows, sizes[self.mask]) if is_long else rows

        for head, y in enumerate(targets):
            if has_ragged((y, weights[head])) or (self.per_token and self.per_token[head]):
                targets[head], given = jax.tree.map(in_time, (y, weights[head]))
                keep = is_real[self.mask].astype(np.float32)
                weights[head] = keep if given is None else given
                if given is not None and given.shape[1:] in ((), (1,)):
                    weights[head] = keep * given.reshape(-1, 1).astype(np.float32)
        return Batch(Examples(x, tuple(targets), tuple(weights)), batch.mask)

    # Whether padding changes a result

    def _stand_ins(self, x: Inputs) -> inputs.Shapes:
        arrays = {
            n: _padded(a[:1], a.shape[1]) if isinstance(a, Ragged) else a for n, a in x.items()
        }
        return self._inputs.stand_ins(arrays, 2)

    def outputs(self, x: Inputs) -> Any:
        """The shapes of each head's output, for some rows of this kind."""
        return self._checks.outputs(self._stand_ins(x))[0]

    def why_not_causal(self, x: Inputs) -> str:
        """Why the model does not stream over the group of `mask`, or ""."""
        if self.mask in self._specs and self._specs[self.mask].optional:
            x = {name: rows for name, rows in x.items() if name != self.mask}
        streamed = tuple(self.groups(x).get(self.mask, ()))
        return self._checks.why_not_causal(self._stand_ins(x), streamed)

    def refusal(self, state: ModelState, batch: Batch, training: bool) -> str:
        """Why batches like this one may not be padded, or "" once `per_token` is set.

        On the shapes of a state, it allows only what can be proved.
        """
        x, targets, _ = batch.data
        groups, shapes = self.groups(x), self._stand_ins(x)
        if not groups:
            return f"none of the inputs {listing(x)} has a free time axis."
        if training and (norm := self._checks.unmasked_norm(state, shapes)):
            return f"layer {norm} would count the padding in its statistics. Give it mask=."
        length = x[groups[self.mask][0]].shape[1] if self.mask in groups else None
        per_token = [
            length is not None and all(a.shape[1:2] == (length,) for a in jax.tree.leaves(y))
            for y in targets
        ]
        is_single, lacks_mask = set(groups) == {self.mask}, groups.keys() - self._specs.keys()
        if lacks_mask or (is_single and all(per_token)):
            cause = self.why_not_causal(x) if all(per_token) else "it has one target for a row."
            if cause and lacks_mask:
                return (
                    f'the model has no input "mask", and would see the padding: {cause} Add '
                    'nk.input("mask"), and give it to the layers that look along time.'
                )
            if not cause and is_single and not self._checks.outputs(shapes)[1]:
                self.per_token = per_token
                return ""
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(state)):
            return "only a trial could tell."
        return self._trial(state, x, per_token)

    def _trial(self, state: ModelState, x: Inputs, per_token: list[bool]) -> str:
        groups = self.groups(x)
        ones = dict.fromkeys(groups, 1)
        short, long = (self.within_limits(x, dict.fromkeys(groups, n), ones) for n in (17, 25))
        shapes, by_mask = self._stand_ins(x), {}
        sizes: dict[str, TrialSizes] = {}
        for mask, names in groups.items():
            real = short[mask] if short[mask] < long[mask] else -(-long[mask] // 2)
            by_mask[mask] = TrialSizes(real, short[mask], long[mask])
            sizes |= dict.fromkeys([*names, mask], by_mask[mask])
            if mask in self._specs:
                shapes[mask] = jax.ShapeDtypeStruct((2, 1), bool)
        main = by_mask.get(self.mask, next(iter(by_mask.values())))
        cause, per_token = self._checks.trial(state, shapes, sizes, main, per_token)
        self.per_token = self.per_token if cause else per_token
        return cause

    def require(self, state: ModelState, batch: Batch, training: bool) -> None:
        if cause := self.refusal(state, batch, training):
            raise BadValueError(f"The rows differ in length, and cannot be padded: {cause}")
