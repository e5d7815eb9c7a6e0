"""The layer that turns a number into sines and cosines."""

from nnkit import checks
from nnkit import functional as F
from nnkit.functional.arrays import wide
from nnkit.graph.context import Forward
from nnkit.graph.definitions import layer
from nnkit.graph.traits import Declared, Traits


@layer(rowwise=True)
def sinusoidal_embedding(
    features: int, *, base: float = 10_000.0, name: str | None = None
) -> Forward:
    """Waves of each number, such as a time step: `(batch,)` gives `(batch, features)`.

    Sines are on the even channels and cosines on the odd, with wavelengths from 2π to nearly
    `base` times that. So scale times in `[0, 1]` up, say by 1,000. An input that feeds this layer
    reaches it in float32, whatever the precision.
    """
    checks.integer("features", features)
    checks.positive("base", base)
    return Declared(
        lambda ctx, x: F.sinusoidal_embedding(wide(x), features, base=base).astype(ctx.dtype),
        Traits(wide=True),
    )
