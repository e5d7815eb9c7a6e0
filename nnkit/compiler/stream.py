"""`nk.stream`: from a model to its `(init_cache, extend)` pair, with the checks of their arguments."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.compiler.caching import shared_jit
from nnkit.compiler.causality import CannotStreamError
from nnkit.compiler.chunks import where_rows
from nnkit.compiler.host import (
    AnyArray,
    as_array,
    check_row_order,
    is_readable,
    platform_of,
    select_columns,
)
from nnkit.compiler.initialization import device_memory
from nnkit.compiler.inputs import Inputs
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState, check_state
from nnkit.compiler.stream_program import Cache, Data, StreamProgram
from nnkit.errors import BadTypeError, BadValueError, OutOfMemoryError, listing, suggestion
from nnkit.functional.arrays import describe, is_floating
from nnkit.graph.graph import Graph
from nnkit.graph.nodes import Model


class InitCache(Protocol):
    def __call__(
        self,
        state: ModelState,
        batch_size: int,
        max_length: int | None = None,
        inputs: Mapping[str, object] | None = None,
    ) -> Cache: ...


class Extend(Protocol):
    def __call__(
        self, state: ModelState, cache: Cache, x: object, lengths: ArrayLike | None = None
    ) -> tuple[Any, Cache]: ...


class _Origin(NamedTuple):
    """What a cache was made for."""

    model: int  # a checksum of the layers, their wiring and the precision
    streamed: tuple[str, ...]
    given: tuple[str, ...]
    platform: str


def stream(model: Model, precision: str | None = None) -> tuple[InitCache, Extend]:
    """Compile a causal model to two pure functions that take a sequence chunk by chunk.

    `init_cache(state, batch_size, max_length=None, inputs=None)` starts a stream. `max_length` is
    needed where a layer keeps every position, as attention does in its KV cache. `inputs` holds
    the model's other inputs, such as an encoder's `source`; what depends only on them is computed now.

    `extend(state, cache, x, lengths=None)` takes the next `(batch, n, ...)` of each row, for any
    `n`, and returns `(y, cache)`. `y` is what `predict` gives for those positions of the whole
    sequence. `lengths` says how much of each row is real, from 0 to `n`; `y` is zero after that. A
    chunk past `max_length` raises or, under `jit`, gives NaN. If several inputs stream, `x` is a dict.

    The cache is a pytree of arrays with the batch first, so `jax.tree.map` picks, forks and joins
    rows. Both functions work under `jit` and `grad`, in inference mode. `precision` is as in `build`.

    >>> model = nk.input("x", (None, None, 3)) >> nk.gru(4)
    >>> init, predict = nk.build(model)
    >>> init_cache, extend = nk.stream(model)
    >>> state, x = init(0), np.ones((1, 5, 3))
    >>> _, cache = extend(state, init_cache(state, 1), x[:, :2])
    >>> y, cache = extend(state, cache, x[:, 2:])
    >>> bool(np.allclose(y, predict(state, x)[:, 2:], atol=1e-6))
    True
    """
    whole = Program(Graph(model), precision)
    specs = whole.inputs
    wiring = [(s.name, s.layer, [source.name for source in s.sources]) for s in whole.graph.steps]
    checksum = zlib.crc32(repr((wiring, whole.precision)).encode())

    @cache
    def compiled(origin: _Origin) -> tuple[Callable[..., Cache], Callable[..., tuple[Any, Cache]]]:
        program = StreamProgram(whole, origin.streamed, origin.given, origin.platform)
        jit = partial(shared_jit, whole.graph, (whole.precision, *origin))
        return jit(lambda *a: _init_cache(program, *a)), jit(lambda *a: _extend(program, *a))

    def init_cache(
        state: ModelState,
        batch_size: int,
        max_length: int | None = None,
        inputs: Mapping[str, object] | None = None,
    ) -> Cache:
        rows = checks.integer("batch_size", batch_size)
        limit = None if max_length is None else checks.integer("max_length", max_length)
        given = given_inputs(specs, inputs)
        names = streamed_inputs(specs, given), tuple(sorted(given))
        origin = _Origin(checksum, *names, platform_of(check_state(state)))
        empty = Cache(jnp.zeros(rows, jnp.int32), max_length=limit, origin=origin)
        try:
            return compiled(origin)[0](state, empty, input_rows(specs, given, rows))
        except CannotStreamError as error:
            if len(origin.streamed) == 1:
                raise
            raise CannotStreamError(
                f"{error.cause} The inputs {listing(origin.streamed)} all count as streams; give "
                "those that are not in inputs=."
            ) from None

    def extend(
        state: ModelState, cache: Cache, x: object, lengths: ArrayLike | None = None
    ) -> tuple[Any, Cache]:
        if not isinstance(cache, Cache):
            raise BadTypeError(
                f"cache must come from init_cache or extend, got {type(cache).__name__}. "
                "The arguments are (state, cache, x), and extend returns (y, cache)."
            )
        origin = cache.origin
        if not isinstance(origin, _Origin) or origin.model != checksum:
            raise BadValueError(
                "This cache is of another model, or of another precision. Make one with the "
                "init_cache that came with this extend."
            )
        data, counts = _checked_chunk(specs, origin.streamed, cache, x, lengths)
        y, cache = compiled(origin)[1](check_state(state), cache, data, counts)
        if cache.limit and is_readable(cache.position):
            _check_limit(cache)
        return y, cache

    return init_cache, extend


def _init_cache(program: StreamProgram, state: ModelState, cache: Cache, inputs: Data) -> Cache:
    store = program.store(state)
    cache = program.begin(store, cache, inputs)
    x = {}
    for name, spec in program.streamed.items():
        features = spec.shape[2:] if spec.shape else () if spec.uses.tables else (None,)
        if None in features:
            return cache  # only the first chunk will show the shapes of the layers' caches
        x[name] = jnp.zeros_like(
            spec.stand_in([len(cache.position), 1, *(size or 0 for size in features)])
        )
    cache = program.extend(store, cache, x, is_dry_run=True)[1]
    store.check_all_read()
    size = sum(array.nbytes for array in jax.tree.leaves(cache))
    if size > (memory := sum(map(device_memory, jax.devices(program.platform)))):
        raise OutOfMemoryError(
            f"The cache needs {size / 1e9:,.1f} GB, and the devices have {memory / 1e9:,.1f} GB. "
            "Give a lower max_length or batch_size."
        )
    return cache


def _extend(
    program: StreamProgram, state: ModelState, cache: Cache, x: Data, lengths: Array | None
) -> tuple[Any, Cache]:
    rows, length = next(iter(x.values())).shape[:2]
    if not length:
        x = {name: jnp.zeros_like(a, shape=(rows, 1, *a.shape[2:])) for name, a in x.items()}
        y, cache = _extend(program, state, cache, x, jnp.zeros(rows, jnp.int32))
        return jax.tree.map(lambda a: a[:, :0], y), cache
    times = jnp.arange(length, dtype=jnp.int32)[None]
    counts = jnp.full((rows, 1), length, jnp.int32) if lengths is None else lengths[:, None]
    is_real = times < counts
    if lengths is not None:
        x = where_rows(is_real, x, dict.fromkeys(x, 0))  # padding may hold anything
    y, after = program.extend(program.store(state), cache, x, lengths)

    # What raises outside `jit` gives NaN inside it.
    is_wrong = (counts < 0) | (counts > length)
    if after.limit:
        is_wrong |= is_real & (cache.position[:, None] + times >= after.limit)

    def finished(array: Array) -> Array:
        array = where_rows(is_real, array, 0)
        return where_rows(~is_wrong, array, jnp.nan) if is_floating(array.dtype) else array

    return jax.tree.map(finished, y), after


def _check_limit(cache: Cache) -> None:
    if (longest := int(np.max(cache.position))) > (cache.limit or longest):
        source = "max_length" if cache.limit == cache.max_length else "the model's own max_length"
        advice = " Pass a larger one to init_cache." if cache.limit == cache.max_length else ""
        raise BadValueError(
            f"This chunk takes a row to {longest} positions, but {source} is {cache.limit}.{advice}"
        )


def _checked_chunk(
    specs: Inputs, names: tuple[str, ...], cache: Cache, x: object, lengths: ArrayLike | None
) -> tuple[Data, AnyArray | None]:
    """The streamed inputs by name, and the lengths, in the dtypes that go to the device."""
    given = x if isinstance(x, Mapping) else {names[0]: x}
    if given.keys() != set(names):
        raise BadValueError(
            f"x must hold the next chunk of {listing(names)}. Inputs that are not part of the "
            "stream go to init_cache, as inputs=."
        )
    data = {name: as_array(specs.specs[name].label, value) for name, value in given.items()}
    size = data[names[0]].shape[:2]
    for name, array in data.items():
        spec = specs.specs[name]
        if array.ndim < 2 or array.shape[:2] != size:
            raise BadValueError(f"A chunk must be (batch, time, ...), got {describe(data)}.")
        if spec.shape:
            replace(spec, shape=(None, None, *spec.shape[2:])).check_shape(array.shape)
    if {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(cache)} != {size[:1]}:
        raise BadValueError(
            f"The chunk has a batch of {size[0]}, but the cache has {cache.position.size} rows. "
            f"Call init_cache with batch_size={size[0]}, or pick rows of the cache, as in "
            "jax.tree.map(lambda a: a[rows], cache)."
        )
    counts = None if lengths is None else _checked_lengths(lengths, *size)
    on_host = {name: a for name, a in data.items() if isinstance(a, np.ndarray)}
    if counts is not None and is_readable(counts):
        is_real = np.arange(size[1]) < np.asarray(counts)[:, None]
        for name, array in on_host.items():  # so that the checks of values skip the padding
            on_host[name] = np.zeros_like(array)
            on_host[name][is_real] = array[is_real]
    if counts is None or is_readable(counts):
        specs.check_id_ranges(on_host)
        # Hidden steps at the start of a later chunk are a gap, and no left padding.
        if specs.padding.masked and is_readable(cache.position) and not np.any(cache.position):
            specs.padding.check(on_host)
    return data | specs.narrowed(on_host), counts


def _checked_lengths(lengths: ArrayLike, rows: int, length: int) -> AnyArray:
    counts = as_array("lengths", lengths)
    if counts.shape != (rows,) or not jnp.issubdtype(counts.dtype, jnp.integer):
        raise BadValueError(f"lengths must be {rows} integers, one a row; got {describe(counts)}.")
    if is_readable(counts) and not 0 <= np.min(counts) <= np.max(counts) <= length:
        raise BadValueError(
            f"lengths counts the real positions of this chunk, so each must lie in 0 to {length}; "
            f"got {np.asarray(counts).tolist()}."
        )
    return counts.astype(np.int32)


def given_inputs(specs: Inputs, inputs: object) -> dict[str, object]:
    """The `inputs=` of a stream, without those that are None."""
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


def streamed_inputs(specs: Inputs, given: Mapping[str, object]) -> tuple[str, ...]:
    """The inputs that come in chunks: those that are required and not given."""
    needed = specs.required or list(specs.specs)
    if not (names := tuple(name for name in needed if name not in given)):
        raise BadValueError(
            f"inputs= holds all of {listing(needed)}. Leave out the one that is to be continued."
        )
    return names


def input_rows(
    specs: Inputs, given: Mapping[str, object], rows: int, one_example: bool = False
) -> dict[str, AnyArray]:
    """The given inputs as checked arrays of `rows` rows. `one_example` may lack the batch axis."""
    check_row_order(given)
    arrays = {}
    for name, value in given.items():
        spec = specs.specs[name]
        array = as_array(spec.label, select_columns(spec.label, value, spec.columns))
        if one_example and spec.shape and array.ndim == len(spec.shape) - 1:
            array = array[None]
        spec.check_shape(array.shape)
        if array.shape[:1] != (rows,):
            raise BadValueError(
                f"{spec.label} has shape {array.shape}, but needs a row for each of the "
                f"{rows} prompts or streams. To start all rows alike, repeat the prompt: "
                "[[start]] * rows."
            )
        arrays[name] = array
    specs.check_ids(arrays)
    return specs.narrowed(arrays)
