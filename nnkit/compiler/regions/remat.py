"""`nk.remat`: a region that the backward pass computes again."""

import jax

from nnkit.compiler.frames import Frame, Results
from nnkit.compiler.planning import Region
from nnkit.compiler.regions.effects import (
    Buffers,
    Effects,
    absorb,
    apart,
    gather,
    live_buffers,
    run_apart,
)


def run_remat(frame: Frame, region: Region, results: Results) -> None:
    def body(sources: tuple[object, ...], buffers: Buffers) -> tuple[list[object], Effects]:
        known = dict(zip(region.sources, sources, strict=True))
        inner, effects = run_apart(apart(frame, buffers), region.body, known)
        return gather(region.results, inner), effects

    sources = gather(region.sources, results)
    values, effects = jax.checkpoint(body)(sources, live_buffers(frame, region))
    results.update(zip(region.results, values, strict=True))
    absorb(frame, effects)
