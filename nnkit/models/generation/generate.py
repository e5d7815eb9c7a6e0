"""`generate`: from prompts to their continuations."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from nnkit import checks
from nnkit.compiler.caching import cached
from nnkit.compiler.host import as_array
from nnkit.compiler.keys import as_key
from nnkit.compiler.passes import on_cpu
from nnkit.compiler.passes.norms import merge_norms
from nnkit.compiler.state import ModelState, check_state
from nnkit.errors import BadValueError, NonFiniteError
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model
from nnkit.models.generation.choosing import MOST_TOKENS, NAN, NO_TOKEN, Progress, Rules
from nnkit.models.generation.decoding import Continuation, Decoder

Stream = Callable[[np.ndarray], object]


def _prompts(ids: object) -> tuple[list[np.ndarray], str]:
    """The rows, and whether they came as "one" prompt, as a "table" or as a "list"."""
    if isinstance(ids, tuple | list) and any(np.ndim(row) for row in ids):
        rows, form = [np.asarray(as_array("ids", row)) for row in ids], "list"
    else:
        table = np.asarray(as_array("ids", ids))
        rows, form = (list(table), "table") if table.ndim > 1 else ([table], "one")
    if not rows or any(
        row.ndim != 1 or row.size == 0 or row.dtype.kind not in "iu" for row in rows
    ):
        raise BadValueError("ids must be one prompt or several, each of at least one integer id.")
    return rows, form


def _decoded(
    advance: Continuation, prompts: list[np.ndarray], count: int, stream: Stream | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's new tokens, and how many of them it has."""
    progress = Progress.at_start(prompts, count)
    new = np.zeros((len(prompts), count), np.int32)
    while progress.goes_on():
        before = int(progress.made)
        progress = jax.device_get(
            advance(progress, before + (MOST_TOKENS if stream is None else 1))
        )
        places = np.arange(before, progress.made)
        new[:, places] = progress.recent[places % MOST_TOKENS].T
        if NAN in progress.tokens:
            raise NonFiniteError(f"The logits for new token {progress.made} hold a NaN.")
        if stream is not None:
            stream(progress.tokens.copy())
    return new, np.asarray(progress.ends)


def generate(
    model: Model,
    state: ModelState,
    ids: object,
    max_new_tokens: int = 20,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    key: Array | int | None = None,
    stop_token: int | Sequence[int] | None = None,
    stream: Stream | None = None,
) -> Any:
    """The prompt `ids` followed by new ones, from any model that gives logits for each position.

    `ids` is one prompt, an array of equal ones, or a list of prompts of any lengths, without
    padding. The result is NumPy arrays in the same form. A row ends with a `stop_token`; in an
    array, that token fills the rest of its row. `stream` gets each step's tokens as they come.

    Decoding is greedy, unless `temperature` (above 0), `top_k` or `top_p` asks for sampling,
    which needs a `key` or integer seed.

    Causal attention, causal convolutions and recurrent layers keep a cache. If another layer mixes
    positions, a warning names it, and the whole model runs again for each token.

    >>> model = nk.models.gpt2(vocab_size=9, width=8, depth=1, heads=2)
    >>> nk.models.generate(model, nk.build(model)[0](0), [1, 2, 3], max_new_tokens=4).shape
    (7,)
    """
    count = checks.integer("max_new_tokens", max_new_tokens, minimum=0)
    stops = () if stop_token is None else checks.integers("stop_token", stop_token, minimum=0)
    heat = 1.0 if temperature is None else checks.number("temperature", temperature, 0, ends="[)")
    top_k = None if top_k is None else checks.integer("top_k", top_k)
    top_p = None if top_p is None else checks.number("top_p", top_p, 0, 1, "(]")
    sampling = heat > 0 and (temperature, top_k, top_p) != (None,) * 3
    if sampling and key is None:
        raise BadValueError("Sampling needs a key or a seed, such as key=0.")
    if key is not None and temperature is None and not sampling:
        raise BadValueError("key= has no effect on greedy decoding. To sample, give temperature=1.")
    key = as_key(key) if sampling else None
    heat = min(max(heat, 1e-30), 1e30)  # within what float32 can divide by
    padded = np.array([*stops, *[NO_TOKEN] * (8 - len(stops) % 8)])  # so that few sizes compile
    padded = np.where(padded < 2**31, padded, NO_TOKEN).astype(np.int32)
    rules = Rules(key, heat, top_p if sampling else None, padded, top_k if sampling else None)

    graph, state = merge_norms(Graph(model), check_state(state))
    decoder = cached(graph, (Decoder, on_cpu()), lambda: Decoder(graph))
    prompts, form = _prompts(ids)
    advance = decoder.continuation(jax.device_put(state), prompts, count, rules)
    new, ends = _decoded(advance, prompts, count, stream)
    ends = ends if form == "list" else np.full_like(ends, ends.max())
    rows = [
        np.concatenate([row.astype(np.int32), more[:end]])
        for row, more, end in zip(prompts, new, ends, strict=True)
    ]
    return {"one": rows[0], "list": rows}[form] if form != "table" else np.stack(rows)
