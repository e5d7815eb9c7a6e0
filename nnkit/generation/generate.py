"""`generate`: from prompts to their continuations."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax import Array

from nnkit.compiler.host import as_array
from nnkit.compiler.state import ModelState
from nnkit.compiler.stream import given_inputs, input_rows
from nnkit.errors import BadValueError
from nnkit.generation.decoding import decoder_of
from nnkit.generation.logits_processors import Process
from nnkit.generation.params import MOST_NEW_TOKENS, SamplingParams, limited, sampling_params
from nnkit.generation.sampling import NAN, Sequences, no_token_error
from nnkit.graph.nodes import Model

OnTokens = Callable[[np.ndarray], object]

MOST_TOKENS = 64  # in one compiled call, so that Ctrl-C is heard


class _Prompts(NamedTuple):
    rows: list[np.ndarray]
    form: Literal["one", "table", "list"]  # as the user gave them

    @staticmethod
    def of(ids: object) -> "_Prompts":
        if isinstance(ids, tuple | list) and any(np.ndim(row) for row in ids):
            prompts = _Prompts([np.asarray(as_array("ids", row)) for row in ids], "list")
        else:
            table = np.asarray(as_array("ids", ids))
            prompts = _Prompts(list(table), "table") if table.ndim > 1 else _Prompts([table], "one")
        if not prompts.rows or any(
            row.ndim != 1 or row.size == 0 or row.dtype.kind not in "iu" for row in prompts.rows
        ):
            raise BadValueError(
                "ids must be one prompt or several, each of at least one integer id."
            )
        return prompts

    def in_their_form(self, tokens: Sequences) -> np.ndarray | list[np.ndarray]:
        """In a table, the last token of a row fills the rest of it."""
        rows = [np.array(row[:length]) for row, length in zip(*tokens, strict=True)]
        if self.form != "table":
            return rows if self.form == "list" else rows[0]
        width = max(map(len, rows))
        return np.stack([np.pad(row, (0, width - len(row)), "edge") for row in rows])


def continued(
    model: Model,
    state: ModelState,
    ids: object,
    max_new_tokens: int,
    params: SamplingParams,
    *,
    inputs: Mapping[str, object] | None = None,
    stream: OnTokens | None = None,
) -> Any:
    """`generate` for checked `params`, which pipelines fill in beyond its options."""
    count = limited("max_new_tokens", max_new_tokens, MOST_NEW_TOKENS, minimum=0)
    if stream is not None and params.beams > 1:
        raise BadValueError(
            "Beam search knows its tokens only at the end, so it cannot stream. "
            "Leave out beams or stream."
        )
    decoder, state = decoder_of(model, state, inputs)
    specs = decoder.stream.program.inputs
    given = given_inputs(specs, inputs)
    prompts = _Prompts.of(ids)
    arrays = input_rows(specs, given, len(prompts.rows), one_example=prompts.form == "one")

    search, decode = decoder.start(state, prompts.rows, arrays, count, params)
    while search.goes_on():
        until = int(search.generated) + (MOST_TOKENS if stream is None else 1)
        search = jax.device_get(decode(search, until))
        tokens = np.array(search.sequences.last())
        if NAN in tokens:
            raise no_token_error(int(search.generated), params.process is not None)
        if stream is not None:
            stream(tokens)
    return prompts.in_their_form(search.result())


def generate(
    model: Model,
    state: ModelState,
    ids: object,
    max_new_tokens: int = 20,
    *,
    inputs: Mapping[str, object] | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    key: Array | int | None = None,
    beams: int = 1,
    length_penalty: float = 1.0,
    repetition_penalty: float | None = None,
    process: Process | None = None,
    stop_token: int | Sequence[int] | None = None,
    stream: OnTokens | None = None,
) -> Any:
    """The prompt `ids` followed by new ones, from any model that gives logits for each position.

    `ids` is one prompt, an array of equal ones, or a list of prompts of any lengths, without
    padding. The result is NumPy arrays in the same form. A row ends with a `stop_token`; in an
    array, that token fills the rest of its row. `stream` gets each step's tokens as they come.
    `inputs` holds the model's other inputs, such as an encoder's `source`, with a row for each
    prompt. What depends only on them is computed once.

    Decoding is greedy, unless `temperature` (above 0), `top_k`, `top_p` or `min_p` asks for
    sampling, which needs a `key` or integer seed. `beams` above 1 asks for beam search, which
    ranks rows by their log-probability over `new tokens ** length_penalty`.

    `repetition_penalty` divides the positive logits, and multiplies the negative ones, of the
    tokens that a row holds. Then `process(logits, ids, lengths)` may edit each step's logits,
    `(rows, vocabulary)`. It is traced, so `ids` has a fixed width: row `i` holds its prompt and
    new tokens in `ids[i, :lengths[i]]`. With beams, both edit log-probabilities, and each prompt
    has `beams` adjacent rows.

    It runs on `nk.stream`, and so with a KV cache. If the model cannot stream, a warning names
    the layer, and the model runs on the whole row again for each token.

    >>> model = nk.models.gpt2(vocab_size=9, width=8, depth=1, heads=2)
    >>> nk.models.generate(model, nk.build(model)[0](0), [1, 2, 3], max_new_tokens=4).shape
    (7,)
    """
    params = sampling_params(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        key=key,
        stop_token=stop_token,
        beams=beams,
        length_penalty=length_penalty,
        repetition_penalty=repetition_penalty,
        process=process,
    )
    return continued(model, state, ids, max_new_tokens, params, inputs=inputs, stream=stream)
