"""`SamplingParams`: the checked options that decide which tokens are chosen, and which end a row."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import jax
import numpy as np
from jax import Array

from nnkit import checks
from nnkit.compiler.keys import as_key
from nnkit.errors import BadValueError
from nnkit.generation.logits_processors import Process, check_process, penalized

NO_TOKEN = -2
EVERY_TOKEN = 2**31 - 1  # as a top_k
MOST_NEW_TOKENS = 1 << 20
MOST_BEAMS = 1 << 12


def limited(name: str, value: object, most: int, minimum: int = 1) -> int:
    """An integer option that sizes an array."""
    if (size := checks.integer(name, value, minimum)) > most:
        raise BadValueError(f"{name} can be at most {most:,}, got {size:,}. Give a smaller one.")
    return size


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SamplingParams:
    """Without a key, the likeliest token is taken, or with `beams` the likeliest sequence."""

    key: Array | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    stops: np.ndarray
    repetition_penalty: float | None
    process: Process | None
    length_penalty: float
    beams: int = field(metadata={"static": True})
    early_stopping: bool | str = field(metadata={"static": True})

    def with_key_folded(self, *numbers: int) -> "SamplingParams":
        """The same with other samples, which the numbers decide."""
        key = self.key
        for number in numbers:
            key = None if key is None else jax.random.fold_in(key, np.uint32(number))
        return replace(self, key=key)

    def edited(self, logits: Array, ids: Array, lengths: Array) -> Array:
        if self.repetition_penalty is not None:
            logits = penalized(logits, ids, lengths, self.repetition_penalty)
        return logits if self.process is None else self.process(logits, ids, lengths)

    def is_stop(self, tokens: Array) -> Array:
        return (tokens[..., None] == self.stops.reshape(*(1,) * tokens.ndim, -1)).any(-1)


def _stops(stop_token: int | Sequence[int] | None) -> np.ndarray:
    stops = () if stop_token is None else checks.integers("stop_token", stop_token, minimum=0)
    padded = np.array([*stops, *[NO_TOKEN] * (8 - len(stops) % 8)])  # so that few sizes compile
    return np.where(padded < 2**31, padded, NO_TOKEN).astype(np.int32)


def sampling_params(
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    key: Array | int | None = None,
    stop_token: int | Sequence[int] | None = None,
    beams: int = 1,
    length_penalty: float = 1.0,
    early_stopping: bool | str = False,
    repetition_penalty: float | None = None,
    process: Process | None = None,
) -> SamplingParams:
    """From the options of `generate`, and transformers' `early_stopping`."""
    stops = _stops(stop_token)
    heat = 1.0 if temperature is None else checks.number("temperature", temperature, 0, ends="[)")
    top_k = None if top_k is None else checks.integer("top_k", top_k)
    top_p = None if top_p is None else checks.number("top_p", top_p, 0, 1, "(]")
    min_p = None if min_p is None else checks.number("min_p", min_p, 0, 1, "[]")
    beams = limited("beams", beams, MOST_BEAMS)
    length_penalty = checks.number("length_penalty", length_penalty)
    if repetition_penalty is not None:
        repetition_penalty = checks.positive("repetition_penalty", repetition_penalty)
    check_process(process)

    sampling = heat > 0 and (temperature, top_k, top_p, min_p) != (None,) * 4
    if sampling and beams > 1:
        raise BadValueError(
            "Beam search does not sample. Leave out beams, or temperature, top_k, top_p and min_p."
        )
    if sampling and key is None:
        raise BadValueError("Sampling needs a key or a seed, such as key=0.")
    if key is not None and temperature is None and not sampling:
        raise BadValueError("key= has no effect on greedy decoding. To sample, give temperature=1.")
    if beams == 1 and length_penalty != 1:
        raise BadValueError(
            f"length_penalty={length_penalty:g} ranks the results of beam search, and there is one "
            "beam. Give beams=4, say, or leave it out."
        )
    return SamplingParams(
        key=as_key(key) if sampling else None,
        temperature=float(min(max(heat, 1e-30), 1e30)),  # within what float32 can divide by
        top_k=min(top_k or EVERY_TOKEN, EVERY_TOKEN),
        top_p=float(top_p or 1),
        min_p=float(min_p or 0),
        stops=stops,
        repetition_penalty=repetition_penalty,
        process=process,
        length_penalty=length_penalty,
        beams=beams,
        early_stopping=checks.choice("early_stopping", early_stopping, (False, True, "never")),
    )
