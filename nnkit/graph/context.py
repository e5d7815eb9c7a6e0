"""What a layer's forward function can ask of the compiler."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from nnkit.initializers import InitializerLike


class Context(Protocol):
    """The first argument of a forward function. Ask for the same leaves in both modes."""

    @property
    def training(self) -> bool:
        """Whether the model was built with `mode="train"`."""

    @property
    def frozen(self) -> bool:
        """Whether this layer's buffers are frozen or, if it has none, all its parameters."""

    @property
    def example_mask(self) -> Array | None:
        """Which rows are real, as `(batch,)` bools; None where all are and none could be padding."""

    def param(self, name: str, shape: Sequence[int], init: InitializerLike) -> Array:
        """A trainable weight, in the compute dtype."""

    def buffer(
        self, name: str, shape: Sequence[int], init: InitializerLike, dtype: DTypeLike | None = None
    ) -> Array:
        """A value that the state keeps and no optimizer sees, in its stored dtype."""

    def update(self, name: str, value: ArrayLike) -> None:
        """Set a buffer. In inference, or when the layer is frozen, it keeps its value."""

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
