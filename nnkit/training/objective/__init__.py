"""What a step minimizes. `base.py` says what an objective is, and there are two.

`supervised.py` is that of `loss=`, with `heads.py`. `custom.py` is that of `objective=`.
"""

from typing import Any

from nnkit.compiler.caching import cached
from nnkit.compiler.passes.remat import checked_remat
from nnkit.graph.graph import Graph
from nnkit.graph.nodes import Model
from nnkit.training.objective.base import Objective, ObjectiveOptions
from nnkit.training.objective.custom import CustomObjective
from nnkit.training.objective.supervised import SupervisedObjective


def make_objective(model: Model, options: ObjectiveOptions) -> Objective:
    """Equal models and options share one objective, and so its traces."""
    kind = SupervisedObjective if options.objective is None else CustomObjective
    graph = Graph(model)
    own = ObjectiveOptions(*map(_copied, options))
    own = own._replace(remat=checked_remat(graph, own.remat))
    return cached(graph, (Objective, own), lambda: kind(graph, own))


def _copied(option: Any) -> Any:
    """An option with lists and dicts of its own, which a user cannot change under the cache."""
    if isinstance(option, dict):
        return {key: _copied(value) for key, value in option.items()}
    return type(option)(map(_copied, option)) if type(option) in (list, tuple) else option
