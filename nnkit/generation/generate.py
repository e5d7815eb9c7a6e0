"""`generate`: from prompts to their continuations."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from nnkit.compiler.caching import cached
from nnkit.compiler.inputs import Inputs
from nnkit.compiler.passes import on_cpu
from nnkit.compiler.passes.norms import merge_norms
from nnkit.compiler.state import ModelState, check_state
from nnkit.errors import BadValueError, NonFiniteError
from nnkit.generation.choosing import NAN
from nnkit.generation.decoding import Decoder
from nnkit.generation.editing import Process
from nnkit.generation.requests import Prompts, given_inputs, other_inputs, token_input
from nnkit.generation.rules import MOST_NEW_TOKENS, Rules, checked_rules, limited
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model

Stream = Callable[[np.ndarray], object]

MOST_TOKENS = 64  # in one compiled call, so that Ctrl-C is heard


def continued(
    model: Model,
    state: ModelState,
    ids: object,
    max_new_tokens: int,
    rules: Rules,
    *,
    inputs: Mapping[str, object] | None = None,
    stream: Stream | None = None,
) -> Any:
    """`generate`, by rules that may be more than its options can say."""
    count = limited("max_new_tokens", max_new_tokens, MOST_NEW_TOKENS, minimum=0)
    if stream is not None and rules.beams > 1:
        raise BadValueError(
            "Beam search knows its tokens only at the end, so it cannot stream. "
            "Leave out beams or stream."
        )
    graph, state = merge_norms(Graph(model), check_state(state))
    specs = Inputs(graph)
    given = given_inputs(specs, inputs)
    names = token_input(graph, specs, given), tuple(sorted(given))
    decoder = cached(graph, (Decoder, on_cpu(), names), lambda: Decoder(graph, *names))
    prompts = Prompts.of(ids)
    others = other_inputs(specs, given, prompts)

    search, advance = decoder.started(jax.device_put(state), prompts.rows, others, count, rules)
    while search.goes_on():
        until = int(search.made) + (MOST_TOKENS if stream is None else 1)
        search = jax.device_get(advance(search, until))
        tokens = np.array(search.text.last())
        if NAN in tokens:
            cause = "" if rules.process is None else ", or process has ruled out every token"
            raise NonFiniteError(f"The logits for new token {search.made} hold a NaN{cause}.")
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
    stream: Stream | None = None,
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

    Attention, causal convolutions and recurrent layers keep a cache. If another layer mixes
    positions, a warning names it, and the model runs on the whole row again for each token.

    >>> model = nk.models.gpt2(vocab_size=9, width=8, depth=1, heads=2)
    >>> nk.models.generate(model, nk.build(model)[0](0), [1, 2, 3], max_new_tokens=4).shape
    (7,)
    """
    rules = checked_rules(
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
    return continued(model, state, ids, max_new_tokens, rules, inputs=inputs, stream=stream)
