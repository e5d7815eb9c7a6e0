"""The layer protocol: what a forward function can ask of its `ctx`."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from nnkit.graph.weights import Weight
from nnkit.initializers import InitializerLike

T = TypeVar("T")


class Context(Protocol):
    """The first argument of a forward function. Ask for the same leaves in every mode."""

    @property
    def training(self) -> bool:
        """Whether the model was built with `mode="train"`."""

    @property
    def frozen(self) -> bool:
        """Whether this layer's buffers are frozen or, if it has none, all its parameters."""

    @property
    def dtype(self) -> DTypeLike:
        """The dtype in which the model computes."""

    @property
    def example_mask(self) -> Array | None:
        """Which rows are real, as `(batch,)` bools; None where all are and none could be padding."""

    @property
    def streaming(self) -> bool:
        """Whether this layer gets a chunk of a stream, and not a whole sequence."""

    @property
    def positions(self) -> Array:
        """`(batch, time)` integers, counted from the start of the stream or of the sequence."""

    @property
    def time_mask(self) -> Array | None:
        """Which positions of a chunk are real, as `(batch, time)` bools; None where all are.

        Padding is at the end of a row. A layer that keeps a cache and does not read this never sees
        padding: it gets a padded chunk one position at a time.
        """

    @property
    def max_length(self) -> int | None:
        """The `max_length` of the stream, or None. A layer that reads it promises to be causal."""

    def weight(
        self, name: str, shape: Sequence[int], init: InitializerLike, *, stacked: bool = False
    ) -> Weight:
        """A trainable matrix, or a convolution's kernel, that takes LoRA, quantization and norms.

        With `stacked=True`, the first axis counts separate matrices, as those of experts.
        """

    def param(
        self, name: str, shape: Sequence[int], init: InitializerLike, dtype: DTypeLike | None = None
    ) -> Array:
        """A trainable array, in the compute dtype or, at any precision, in `dtype`."""

    def buffer(
        self, name: str, shape: Sequence[int], init: InitializerLike, dtype: DTypeLike | None = None
    ) -> Array:
        """A value that the state keeps and no optimizer sees, in its stored dtype."""

    def cache(self, name: str, initial: T) -> T:
        """What the previous chunk left with `update`; `initial` at the start, and outside a stream.

        It is an array, or a pytree of arrays, with the batch first. A layer that asks for a cache
        promises to be causal. One that it never updates is computed once, in `init_cache`.
        """

    def update(self, name: str, value: Any, *, at: ArrayLike | None = None, axis: int = 1) -> Any:
        """Set a cache for the next chunk, or a buffer, and return the new value.

        In inference, or when the layer is frozen, a buffer keeps its value. With `at`, `(batch, n)`
        integers, `value` has `n` entries along `axis`, which go to those slots of the cache without
        a copy of the rest. An entry whose slot is past the end is dropped.
        """

    def reduce_cache(
        self, name: str, function: Callable[[T, Any, Array], T], initial: T, *, axis: int = 1
    ) -> T:
        """Fold `function(carry, block, positions)` over the filled blocks of a cache, as it is now.

        It is for a cache with an entry for each position along `axis`. `positions` are those of the
        block's entries, with -1 for any that an earlier block had. The layer promises that no entry
        after a query's own position has an effect, so the cache can be cut back or lengthened.
        """

    def key(self) -> Array:
        """A new random key."""

    def add_loss(self, name: str, value: ArrayLike) -> None:
        """Add to the training loss a scalar, or the mean of values with the batch first."""

    def call(
        self, fragment: Callable[..., object], *args: object, name: str, **named: object
    ) -> Any:
        """Run a layer or fragment on arrays. Calls with one `name` use one set of weights."""


Forward = Callable[..., Any]
"""What a layer's definition returns: a function `forward(ctx, *inputs, **named)` of arrays."""
