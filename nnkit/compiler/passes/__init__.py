"""Every rewrite of a graph. None changes a result beyond rounding, or the inputs that are taken.

| pass             | when                    | does                                             |
| ---------------- | ----------------------- | ------------------------------------------------ |
| `with_logits`    | a loss is taken         | adds the logits behind each output as an output  |
| `defer_product`  | the same, to optimize   | leaves a large last product to the loss          |
| `with_remat`     | `remat=` is given       | puts blocks under `nk.remat`                     |
| `roll_repeats`   | to optimize, on CPU     | runs a long repeat as a loop                     |
| `merge_norms`    | `compile` and `export`  | works out weight and spectral norms              |
| `merge_adapters` | `compile` and `export`  | adds LoRA adapters to their weights              |
| `fold_affines`   | `compile` and `export`  | puts a batch norm into the kernel before it      |

The last three change the state with the graph, and hand neither to the user.
"""

import jax
import numpy as np

from nnkit.compiler.passes.folding import fold_affines, merge_adapters, merge_norms
from nnkit.compiler.passes.loops import roll_repeats
from nnkit.compiler.state import ModelState
from nnkit.graph.graph import Graph


def for_speed(graph: Graph, platform: str) -> Graph:
    return roll_repeats(graph) if platform == "cpu" else graph  # measured on CPU alone


def for_inference(
    graph: Graph, state: ModelState, precision: str | None
) -> tuple[Graph, ModelState]:
    dtypes = [precision or np.float32, *(leaf.dtype for leaf in jax.tree.leaves(state))]
    graph, state = merge_norms(graph, state)
    # In half precision, the sum would round a small update away.
    if not any(np.dtype(dtype).name in ("bfloat16", "float16") for dtype in dtypes):
        graph, state = merge_adapters(graph, state)
    return fold_affines(graph, state)
