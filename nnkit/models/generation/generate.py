"""`generate`: from prompts to their continuations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit import checks
from nnkit import functional as F
from nnkit.compiler.caching import cached
from nnkit.compiler.host import as_array
from nnkit.compiler.keys import as_key
from nnkit.compiler.state import ModelState, check_state
from nnkit.errors import BadValueError, NonFiniteError
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model
from nnkit.models.generation.decoding import Decoder


@partial(jax.jit, static_argnames="top_k")
def _choose(
    logits: Array,
    key: Array | None,
    count: int,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
) -> Array:
    """Each row's next token, or -1 where its logits hold a NaN."""
    ids = logits.argmax(-1)
    if key is not None:
        best, ids = jax.lax.top_k(logits, min(top_k or logits.shape[1], logits.shape[1]))
        # Measured from the best, so that no temperature can make that one overflow.
        scores = jnp.where(best == best[:, :1], 0, (best - best[:, :1]) / temperature)
        if top_p is not None:
            shares = F.softmax(scores)
            scores = jnp.where(jnp.cumsum(shares, -1) - shares < top_p, scores, -jnp.inf)
        choices = jax.random.categorical(jax.random.fold_in(key, count), scores)
        ids = ids[jnp.arange(len(ids)), choices]
    return jnp.where(jnp.isnan(logits).any(-1), -1, ids)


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
    stream: Callable[[np.ndarray], object] | None = None,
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

    graph = Graph(model)
    decoder = cached(graph, (Decoder,), lambda: Decoder(graph))
    prompts, form = _prompts(ids)
    advance = decoder.continuation(jax.device_put(check_state(state)), prompts, count)
    tokens = np.array([prompt[-1] for prompt in prompts], np.int32)
    new = np.zeros((len(prompts), count), np.int32)
    ends = np.full(len(prompts), count)
    for index in range(count):
        chosen = np.asarray(_choose(advance(tokens), key, index, heat, top_k, top_p), np.int32)
        tokens = new[:, index] = np.where(ends > index, chosen, tokens)
        if (tokens < 0).any():
            raise NonFiniteError(f"The logits for new token {index + 1} hold a NaN.")
        if stream is not None:
            stream(tokens.copy())
        ends = np.where(np.isin(tokens, stops), np.minimum(ends, index + 1), ends)
        if ends.max() == index + 1:
            break
    ends = ends if form == "list" else np.full_like(ends, ends.max())
    rows = [
        np.concatenate([row.astype(np.int32), more[:end]])
        for row, more, end in zip(prompts, new, ends, strict=True)
    ]
    return {"one": rows[0], "list": rows}[form] if form != "table" else np.stack(rows)
